"""Checkpoints that the real Megatron-Core saved, after a real step."""

import argparse
import io
import pickle
import random
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from accuracy_kit.checkpoints.formats import megatron
from accuracy_kit.checkpoints.stored import Stored
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from accuracy_kit_kernels.digest import Shard
from program import ROOT, judge, kit, report, variant
from ranks import on_ranks

EXAMPLE = ROOT / "examples" / "megatron"
FORMATS = ["torch_dist", "fsdp_dtensor", "torch"]
TRACKER, ITERATION = "latest_checkpointed_iteration.txt", "iter_0000001"
WEIGHT = "decoder.layers.2.mlp.linear_fc2.weight"


def example():
    sys.path.insert(0, str(EXAMPLE))
    import train

    return train


def save(root, form, chunk, optimizer):
    """Arrange the state as Megatron-LM's save_checkpoint does, which is no part of this release's wheel."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    folder = root / ITERATION
    folder.mkdir(parents=True, exist_ok=True)
    arguments = argparse.Namespace(save=str(root), port=len(str(root)), consumed_train_samples=8)
    arguments.tensor_model_parallel_size = 1
    generators = [{"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}]
    state = {"args": arguments, "checkpoint_version": 3.0, "iteration": 1, "rng_state": generators}
    if form == "torch_dist":
        state["model"] = chunk.sharded_state_dict()
        kind = {"distrib_optim_sharding_type": "dp_reshardable"}
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=kind)
        state["rng_state"] = ShardedObject("rng_state", generators, (1,), (0,), replica_id=dist.get_rank())
        # Whatever memory the padding gets, it must not be the same by chance.
        for piece in paddings_in(state["optimizer"]):
            piece.data.fill_(float("nan") if root.name == "b" else len(root.name))
        dist_checkpointing.save(state, folder)
    elif form == "fsdp_dtensor":
        dcp.save(state | {"model": chunk.state_dict()}, checkpoint_id=folder)
    else:
        (folder / "mp_rank_00").mkdir(exist_ok=True)
        optimizer.chained_optimizers[0].save_parameter_state(folder / "mp_rank_00" / "distrib_optim.pt")
        state |= {"model": chunk.state_dict(), "optimizer": optimizer.state_dict()}
        if dist.get_rank() == 0:
            torch.save(state, folder / "mp_rank_00" / "model_optim_rng.pt")
    (root / TRACKER).write_text("1")


def paddings_in(state):
    """Megatron marks them in memory, and saves no such mark."""
    if isinstance(state, dict) and "padding" in state:
        yield from (state[key] for key in ("param", "exp_avg", "exp_avg_sq") if state["padding"].unwrap())
    elif isinstance(state, dict | list):
        for item in state.values() if isinstance(state, dict) else state:
            yield from paddings_in(item)


def toggle_last_bit(tensor):
    tensor.detach().view(-1).view(torch.int16 if tensor.itemsize == 2 else torch.int32)[-1] ^= 1


def save_all(folder):
    train = example()
    from megatron.core import dist_checkpointing, parallel_state

    random.seed(0)
    np.random.seed(0)
    options = train.parse(["--distributed-optimizer"])
    (chunk,) = chunks = train.build_chunks(options)
    models, optimizer = train.build_optimizer(chunks, options)
    train.train_step(models, optimizer, 1)
    # The smallest parameter is the one most like padding.
    moment = min((state["exp_avg"] for state in optimizer.optimizer.state.values()), key=torch.numel)
    changes = {"a": [], "b": [], "weight": [chunk.get_parameter(WEIGHT)], "moment": [moment]}
    for name, tensors in changes.items():
        for tensor in tensors:
            toggle_last_bit(tensor)
        for form in FORMATS:
            save(folder / form / name, form, chunk, optimizer)
        for tensor in tensors:
            toggle_last_bit(tensor)
    train.save(chunks, folder / "tp1")
    parallel_state.destroy_model_parallel()
    (chunk,) = train.build_chunks(train.parse(["--tp", "2", "--load", str(folder / "tp1")]))
    (folder / "tp2").mkdir(exist_ok=True)
    dist_checkpointing.save(chunk.bfloat16().sharded_state_dict(), folder / "tp2")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    on_ranks(2, save_all, folder)
    return folder


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda form: shutil.copytree(saved / form / "a", tmp_path / form)


@pytest.mark.parametrize("form", FORMATS)
def test_equal_states_are_identical_wherever_they_were_saved(saved, form):
    result = judge(saved / form / "b", saved / form / "a" / ITERATION)
    assert (result["verdict"], result["findings"]) == ("identical", [])
    assert any("padding" in note for note in result["notes"]) == (form == "torch_dist")
    assert "args.save" in result["notes"][0]
    names = " ".join(open_one(saved / form / "a").rows["name"].to_pylist())
    assert all(name in names for name in ("iteration", "args.consumed_train_samples", "rng_state"))


@pytest.mark.parametrize(
    ("form", "change", "name"),
    [
        *((form, "weight", WEIGHT) for form in FORMATS),
        ("torch_dist", "moment", ".exp_avg"),
        ("torch", "moment", ".exp_avg"),
    ],
)
def test_one_ulp_is_found_by_name(saved, form, change, name):
    result = judge(saved / form / change, saved / form / "a")
    assert (result["verdict"], result["differing"]["records"]) == ("diverged", 1)
    assert result["first"]["name"].endswith(name)
    assert result["tensors"][0]["max_ulps"] == 1


def test_the_weights_have_one_digest_whatever_the_tp_size_and_whether_layers_are_stacked(saved):
    rows = [open_one(saved / name).tensor_rows for name in ("tp1", "tp2", "torch_dist/a")]
    whole, cut, with_state = (
        dict(zip(*table.select(["name", "digest"]).to_pydict().values(), strict=True)) for table in rows
    )
    assert WEIGHT in whole
    assert whole == cut
    assert whole.items() < with_state.items()


@pytest.mark.parametrize(
    ("pieces", "cleared"),
    [
        ([(32, "a"), (32, "a"), (64, "a")], 32),
        ([(16, "a"), (16, "a"), (32, "b"), (64, "b")], 48),  # padding on two ranks
        ([(32, "a"), (32, "b"), (64, "b")], 0),  # perhaps one parameter on two ranks
        ([(32, "a"), (32, "a"), (8, "a"), (64, "a")], 0),  # parameters that are not aligned
        ([(16, "a"), (16, "a"), (32, "a")], 0),
    ],
)
def test_only_what_must_be_padding_is_cleared(pieces, cleared):
    *starts, total = np.cumsum([0, *(size for size, _ in pieces)]).tolist()
    shards = [Shard(torch.ones(size), (total,), (start,)) for start, (size, _) in zip(starts, pieces, strict=True)]
    writers = {start: writer for start, (_, writer) in zip(starts, pieces, strict=True)}
    bucket, count = megatron._without_padding(Stored(torch.float32, (total,), shards), writers)
    assert count == cleared == total - bucket.read((slice(0, total),)).sum()


def test_flat_blocks_of_older_releases_are_put_back_in_shape():
    whole = torch.arange(24.0).view(4, 6)
    shards = [
        Shard(block.flatten()[start:end].view(1, 1, -1), (1, 2, 12), (0, index, start))
        for index, block in enumerate(whole.chunk(2, 1))
        for start, end in ((0, 5), (5, 12))
    ]
    tensor = megatron._unflattened(Stored(torch.float32, (1, 2, 12), shards), (4, 6))
    assert tensor.read((slice(0, 4), slice(0, 6))).equal(whole)


def test_the_sizes_of_pieces_may_be_tuples_as_megatron_fsdp_gives_them(saved, copy_of):
    folder = copy_of("fsdp_dtensor") / ITERATION
    metadata = dcp.FileSystemReader(folder).read_metadata()
    for chunk in metadata.state_dict_metadata[f"model.{WEIGHT}"].chunks:
        chunk.sizes, chunk.offsets = tuple(chunk.sizes), tuple(chunk.offsets)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert judge(folder, saved / "fsdp_dtensor" / "a")["verdict"] == "identical"


def test_the_root_gives_the_iteration_that_its_tracker_names(saved, copy_of):
    root = copy_of("torch_dist")
    shutil.copytree(saved / "torch_dist" / "weight" / ITERATION, root / "release")
    torch.save({"step": torch.tensor(1)}, root / "latest_train_state.pt")
    result = judge(root, saved / "torch_dist" / "a")
    assert result["first"]["name"].startswith("../")
    assert judge(root, saved / "torch_dist" / "a" / ITERATION)["verdict"] == "identical"
    other = shutil.copytree(saved / "torch_dist" / "b", root.with_name("other"))
    shutil.copytree(saved / "torch_dist" / "b" / ITERATION, other / "release")
    result = judge(root, other, ignore=["../latest_train_state.pt:*"])
    assert (result["first"]["name"], result["differing"]["records"]) == (f"../release/.metadata:{WEIGHT}", 1)
    (root / TRACKER).write_text("release\r\n")
    assert judge(root, saved / "torch_dist" / "a" / ITERATION)["first"]["name"] == WEIGHT


@pytest.mark.parametrize("form", FORMATS)
def test_other_tensors_in_the_iteration_count(saved, copy_of, form):
    root = copy_of(form)
    (root / ITERATION / "more").mkdir()
    torch.save(torch.ones(2), root / ITERATION / "more" / "average.pt")
    assert judge(root, saved / form / "a")["verdict"] == "diverged"


def with_two_ranks(root):
    file = root / ITERATION / "mp_rank_00" / "model_optim_rng.pt"
    torch.save({"args": argparse.Namespace(tensor_model_parallel_size=2), "model": torch.ones(1)}, file)


@pytest.mark.parametrize(
    ("form", "damage", "cause"),
    [
        ("torch_dist", lambda root: (root / TRACKER).write_text("2"), "iter_0000002, which is missing"),
        ("torch_dist", lambda root: (root / TRACKER).write_text(""), "neither an iteration"),
        ("torch_dist", lambda root: (root / ITERATION / ".metadata").unlink(), "no .metadata"),
        ("torch_dist", lambda root: (root / ITERATION / "__1_0.distcp").unlink(), "lacks __1_0.distcp"),
        ("torch_dist", lambda root: (root / ITERATION / "common.pt").write_bytes(b""), "damaged"),
        (
            "torch_dist",
            lambda root: (root / ITERATION / "metadata.json").write_text('{"sharded_backend": "zarr"}'),
            "zarr",
        ),
        ("torch", lambda root: (root / ITERATION / "mp_rank_01").mkdir(), "has no model_optim_rng.pt"),
        ("torch", lambda root: shutil.rmtree(root / ITERATION / "mp_rank_00"), "nor mp_rank folders"),
        ("torch", with_two_ranks, "ask for at least 2"),
    ],
)
def test_an_incomplete_checkpoint_is_refused(copy_of, form, damage, cause):
    root = copy_of(form)
    damage(root)
    with pytest.raises(AccuracyKitError, match=cause):
        open_one(root)


def test_reading_does_not_import_megatron(saved, tmp_path):
    (tmp_path / "megatron.py").write_text("raise SystemExit('Megatron was imported')")
    root = saved / "torch_dist"
    kit("compare", root / "a", root / "b", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})


def test_an_entry_that_names_a_function_does_not_run_it(tmp_path):
    class Touching:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    stream = io.BytesIO()
    torch.save([{"object": Touching(), "tensor": torch.ones(1)}], stream)
    assert "state/shard_0_1.tensor" in dict(megatron.unpack("state/shard_0_1", stream.getvalue()))
    assert not (tmp_path / "ran").exists()


def test_a_profile_records_it_and_it_holds_the_final_weights_of_its_run(saved, tmp_path):
    script = [sys.executable, str(EXAMPLE / "train.py"), "--steps", "1", "--save", f"root/{ITERATION}"]
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / TRACKER).write_text("1")
    (tmp_path / "gpt.toml").write_text(f'command = {script}\ncheckpoint = "root"\n')
    one_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    kit("run", "gpt.toml", "--out", "run", cwd=tmp_path, env=one_rank)
    assert report("compare", "run", "root", cwd=tmp_path)["verdict"] == "identical"

    run = open_one(tmp_path / "run")
    assert WEIGHT in run.of_kind("checkpoint")["name"].to_pylist()
    unsaved = variant(run, tmp_path / "unsaved", lambda rows: [row for row in rows if row["kind"] != "checkpoint"])
    assert judge(unsaved.path, tmp_path / "root")["verdict"] == "identical"
    other = judge(unsaved.path, saved / "torch_dist" / "a")
    # Another number of ranks gave other bits. Its optimizer and generators are no part of the model.
    assert other["verdict"] == "diverged"
    assert other["differing"]["only_in_run"] == other["differing"]["only_in_reference"] == 0
    with pytest.raises(AccuracyKitError, match="under the names"):
        judge(unsaved.path, saved / "torch" / "a")
