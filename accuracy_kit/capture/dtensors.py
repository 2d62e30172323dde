"""Where a DTensor's local elements lie in the logical tensor."""

import itertools
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from accuracy_kit.errors import RecordError
from accuracy_kit_kernels.digest import Shard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Box = tuple[tuple[slice, ...], tuple[int, ...]]
"""A part of the local tensor, and its logical offset."""


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    # The module takes a second to import, and without it there are no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: "DTensor") -> torch.Tensor:
    return awaited(tensor._local_tensor)


def local_or_itself(item: Any) -> Any:
    return local_of(item) if is_dtensor(item) else item


def awaited(tensor: Any) -> torch.Tensor:
    """The result of a pending collective is a wrapper without memory of its own."""
    return tensor if type(tensor) is torch.Tensor or not hasattr(tensor, "wait") else tensor.wait()


def sharding_groups(tensor: "DTensor") -> tuple[torch.distributed.ProcessGroup, ...]:
    """The process groups across which the ranks hold different elements."""
    mesh = tensor.device_mesh
    cutting = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(mesh.get_group(axis) for axis in cutting if mesh.size(axis) > 1)


def shards_of(tensor: "DTensor") -> list[Shard]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise RecordError(
            f"a DTensor placed as {tensor.placements} still awaits a reduction, so it has no digest. "
            "Redistribute it to Replicate or Shard first."
        )
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    shape, local = tuple(tensor.shape), local_of(tensor).detach()
    sizes, boxes = _boxes(shape, tuple(tensor.placements), tuple(tensor.device_mesh.shape), tuple(coordinate))
    if local.shape != sizes and (local.numel() or boxes):
        raise RecordError(
            f"a DTensor of shape {shape} placed as {tensor.placements} should hold {sizes} elements on this rank, "
            f"but holds {tuple(local.shape)}. Give `from_local` the logical shape and stride."
        )
    return [Shard(local if len(boxes) == 1 else local[box], shape, offset) for box, offset in boxes]


@lru_cache(maxsize=4096)
def _boxes(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> tuple[tuple[int, ...], list[Box]]:
    held = [[range(size)] for size in shape]
    for placement, ranks, index in zip(placements, mesh, coordinate, strict=True):
        if not placement.is_replicate():
            # FSDP2 over TP takes its slice from each of the pieces that TP will cut afterwards.
            pieces = int(getattr(placement, "split_factor", 1))
            runs = held[placement.dim]
            held[placement.dim] = [
                run for piece in range(pieces) for run in _chunk(_chunk(runs, pieces, piece), ranks, index)
            ]
    sides = [
        [
            (slice(end - len(run), end), run.start)
            for run, end in zip(runs, itertools.accumulate(map(len, runs)), strict=True)
            if run
        ]
        for runs in held
    ]
    boxes = [(tuple(side[0] for side in box), tuple(side[1] for side in box)) for box in itertools.product(*sides)]
    return tuple(sum(map(len, runs)) for runs in held), boxes


def _chunk(runs: list[range], chunks: int, index: int) -> list[range]:
    """What `torch.chunk` gives at `index`, on runs of indices laid end to end."""
    size = -(-sum(map(len, runs)) // chunks)
    start, result = index * size, []
    for run in runs:
        result.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in result if run]
