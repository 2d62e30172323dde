"""Tensors go to a device that their group serves, all ranks take one back end, and every group has the timeout."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from accuracy_kit import clip_grad_norm_, digest
from accuracy_kit.capture.groups import carrying_device
from accuracy_kit.parallel.collectives import World
from accuracy_kit.parallel.grid import Grid
from accuracy_kit.reference import processes
from ranks import on_ranks

CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)
TIMEOUT = timedelta(seconds=77)


def look_at_groups():
    carriers = {}
    for backend in ("gloo", "cpu:gloo", "cuda:gloo"):  # the last serves the devices that "cuda:nccl" does
        group = dist.new_group(backend=backend)
        carriers[backend] = [str(carrying_device(group, device)) for device in (CPU, GPU)]
    # As with NCCL, the data then goes through groups of another back end than the default one.
    world = World(timeout=TIMEOUT, backend="cpu:gloo")
    groups = [world.everyone, world.group(Grid(tp=2, dp=2), "tp")]
    sums = [group.sum(torch.ones(()), "ones").item() for group in groups]
    timeouts = [group._process_group._get_backend(CPU).options._timeout for group in groups]
    return carriers, sums, timeouts, processes.common_backend(CPU)


def test_groups_carry_tensors_where_they_can_and_wait_no_longer_than_told():
    carriers = {"gloo": ["cpu", "cuda:1"], "cpu:gloo": ["cpu", "cpu"], "cuda:gloo": ["cuda", "cuda:1"]}
    assert on_ranks(4, look_at_groups) == [(carriers, [4, 2], [TIMEOUT] * 2, "gloo")] * 4


@pytest.mark.parametrize(
    ("gpus", "backend"),
    [(["a", "b", "c"], "nccl"), (["a", "b", "c", "c"], "gloo"), (["a", None], "gloo"), ([None], "gloo")],
)
def test_one_host_without_enough_gpus_puts_all_on_gloo(gpus, backend):
    assert processes.backend_for(gpus) == backend


def clip_on_the_cpu(backend):
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([3.0, 4.0])
    return clip_grad_norm_([weight], 1.0, group=dist.new_group(backend=backend)).item()


def use_nccl_alone():
    device = torch.device("cuda", 0)
    world = World(timeout=TIMEOUT, backend=processes.common_backend(device))
    carried = world.everyone._all_to_all(torch.ones(1, 2), [1], [1])
    return world.on_host, carried.tolist(), clip_on_the_cpu("cuda:nccl")


@pytest.mark.gpu
def test_cpu_tensors_do_not_reach_nccl():
    assert on_ranks(1, use_nccl_alone) == [(False, [[1, 1]], 5)]


def digest_offloaded_shards():
    from torch.distributed.tensor import DTensor, Shard

    whole = torch.arange(8.0)
    mesh = dist.DeviceMesh.from_group(dist.new_group(backend="cuda:gloo"), "cuda")
    sharded = DTensor.from_local(whole.chunk(2)[dist.get_rank()].cuda(), mesh, [Shard(0)]).cpu()
    return digest(sharded) == digest(whole), processes.common_backend(torch.device("cuda", 0))


@pytest.mark.gpu
def test_an_offloaded_dtensor_has_a_digest_and_ranks_that_share_a_gpu_take_gloo():
    assert on_ranks(2, digest_offloaded_shards) == [(True, "gloo")] * 2
