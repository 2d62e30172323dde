"""The Recorder under torch's own kinds of parallelism."""

import pytest
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile

import loops
from accuracy_kit.checks import findings_of
from accuracy_kit.readers.runs import open_record
from ranks import on_ranks

KINDS = {3: ["ddp", "fsdp2"], 4: ["hsdp", "tp", "fsdp2 over tp"]}


def spread(how):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = loops.network()
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = (
        init_device_mesh("cpu", (3,))
        if how == "fsdp2"
        else init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    )
    if "tp" in how:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if how != "tp":
        fully_shard(model, mesh=mesh["dp"] if "tp" in how else mesh)
    return model


def _train(folder):
    results = {}
    for how in KINDS[dist.get_world_size()]:
        data = {"tp": 0, "fsdp2 over tp": dist.get_rank() // 2}.get(how, dist.get_rank())
        for out in (None, folder / how):
            model = spread(how)
            with profile(activities=[ProfilerActivity.CPU]) as trace:
                weights = loops.plain(out, model, data=data, clip=None if "tp" in how else 0.1)
            results[how, out is not None] = (weights, sum(event.name.startswith("c10d::") for event in trace.events()))
    normalized = loops.network()
    normalized[3] = nn.BatchNorm1d(7)
    loops.plain(folder / "batch norm", nn.parallel.DistributedDataParallel(normalized), data=dist.get_rank())
    loops.plain(folder / "no all-reduce", data=dist.get_rank())
    loops.plain(folder / "own weights", data=dist.get_rank(), clip=None, per_rank=["*"])
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {ranks: tmp_path_factory.mktemp("ranks") for ranks in KINDS}
    return {ranks: (folder, on_ranks(ranks, _train, folder)[0]) for ranks, folder in folders.items()}


@pytest.mark.parametrize(("ranks", "how"), [(ranks, how) for ranks in KINDS for how in KINDS[ranks]])
def test_no_bit_and_no_collective_is_added_and_shards_make_whole_digests(runs, ranks, how):
    folder, results = runs[ranks]
    assert results[how, True] == results[how, False]
    assert results[how, True][1] > 0
    record = open_record(folder / how)
    assert (record.metadata.finished, findings_of(record)) == (True, [])
    weights = record.of_kind("weight").to_pandas()
    assert weights[weights.step == 0].name.tolist() == [name for name, _ in loops.network().named_parameters()]
    assert weights[weights.step == 0].digest.tolist() == loops.weights_of(loops.network())
    assert weights[weights.step == 3].digest.tolist() == results[how, True][0]
    assert record.of_kind("loss")["rank"].to_pylist() == list(range(ranks)) * 3


@pytest.mark.parametrize(
    ("name", "codes"), [("batch norm", []), ("no all-reduce", ["replicas-differ"]), ("own weights", [])]
)
def test_only_true_replicas_must_agree(runs, name, codes):
    assert [finding.code for finding in findings_of(open_record(runs[3][0] / name))] == codes
