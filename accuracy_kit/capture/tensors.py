"""Digest tensors where they are."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit.capture import dtensors
from accuracy_kit.errors import RecordError
from accuracy_kit.records import digests
from accuracy_kit_kernels.digest import Shard, lane_count, summarize
from accuracy_kit_kernels.dispatch import is_in_memory, unintercepted


def digest(tensor: torch.Tensor) -> str:
    """A hex string that is the same for the same dtype, shape and bits, on any device, strides or sharding.

    For a DTensor, every rank of its mesh must make the call.
    """
    if dtensors.is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is None:
        raise RecordError("this rank is outside the DTensor's mesh. Take the digest on the mesh's ranks.")
    lanes = _lanes(
        shards_of(tensor), dtensors.sharding_groups(tensor) if dtensors.is_dtensor(tensor) else (), tensor.device
    )
    return digests.of_lanes(dtype_name(tensor.dtype), tensor.shape, lanes[: lane_count(tensor.dtype)])


@unintercepted
def _lanes(shards: list[Shard], groups: Sequence[dist.ProcessGroup], device: torch.device) -> list[int]:
    lanes = summarize(shards, statistics=False).lanes
    if len(shards) != 1:
        lanes = lanes.sum(0, keepdim=True).to(device)
    for group in groups:
        dist.all_reduce(lanes, group=group)
    return lanes.tolist()[0]


def shards_of(tensor: torch.Tensor) -> list[Shard]:
    """The boxes of the logical tensor that this rank holds."""
    if not isinstance(tensor, torch.Tensor):
        raise RecordError(f"a {type(tensor).__name__} has no digest. Pass a tensor.")
    if dtensors.is_dtensor(tensor):
        return dtensors.shards_of(tensor)
    if not is_in_memory(tensor) or tensor.is_quantized or is_freed(tensor):
        raise RecordError(
            f"this {type(tensor).__name__} on {tensor.device} does not hold its elements in plain memory, "
            "so it has no digest. Pass a dense tensor or a DTensor."
        )
    return [Shard.whole(tensor if tensor.layout == torch.strided else tensor.to_dense())]


def are_dense(tensors: Sequence[Any]) -> bool:
    """Whether all are ordinary tensors in plain memory. It costs far less for each than `shards_of`."""
    if not set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}:
        return False
    forms = set(map(attrgetter("layout", "is_meta", "is_nested", "is_quantized"), tensors))
    return forms == {(torch.strided, False, False, False)}


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP frees a parameter's storage and keeps its shape."""
    return tensor.layout == torch.strided and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
