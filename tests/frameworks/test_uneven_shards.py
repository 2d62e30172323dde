"""FSDP2 over tensor parallelism, on a vocabulary that neither axis divides."""

import torch
import torch.distributed as dist
from torch import nn

from accuracy_kit import Recorder, digest
from accuracy_kit.checks import findings_of
from accuracy_kit.readers.registry import open_one
from ranks import on_ranks

VOCABULARY = 50_257


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY))


def gathered(tensor):
    """Cut by TP first and by FSDP2 second, as FSDP2 gathers it. `full_tensor` takes the other order."""
    pieces = [None] * 8
    dist.all_gather_object(pieces, tensor.to_local().detach())
    return torch.cat([pieces[2 * data + tp] for tp in range(2) for data in range(4)])


def train(out):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, network = dist.init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp")), model()
    plan = {
        "0": parallel.RowwiseParallel(input_layouts=Replicate()),
        "1": parallel.ColwiseParallel(use_local_output=False),
    }
    fully_shard(parallel.parallelize_module(network, mesh["tp"], plan), mesh=mesh["dp"])
    found = {"start": digest(network[0].weight)}
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    with Recorder(network, optimizer, out):
        network(torch.arange(VOCABULARY - 8, VOCABULARY)).to_local().square().mean().backward()
        optimizer.step()
    found["grad"] = {name: digest(gathered(item.grad)) for name, item in network.named_parameters()}
    found["weight"] = {name: digest(gathered(item)) for name, item in network.named_parameters()}

    # With these sizes some ranks hold as many elements in either order, and not the same ones.
    wide, placements = dist.init_device_mesh("cpu", (2, 4)), [_StridedShard(0, split_factor=4), Shard(0)]
    wholes = [torch.arange(float(size)) for size in (9, 13, 17)]
    cut = [distribute_tensor(whole, wide, placements, src_data_rank=None) for whole in wholes]
    found["distributed"] = [digest(one) == digest(whole) for one, whole in zip(cut, wholes, strict=True)]
    return found


def test_every_row_has_the_digest_of_the_whole_tensor(tmp_path):
    results = on_ranks(8, train, tmp_path)
    record, start = open_one(tmp_path), {name: digest(item) for name, item in model().named_parameters()}

    def digests(kind, step):
        return {row["name"]: row["digest"] for row in record.of_kind(kind).to_pylist() if row["step"] == step}

    assert (digests("weight", 0), findings_of(record)) == (start, [])
    for found in results:
        assert (digests("grad", 1), digests("weight", 1)) == (found["grad"], found["weight"])
        assert (found["start"], found["distributed"]) == (start["0.weight"], [True] * 3)
