"""Where a DTensor's local elements lie in the logical tensor."""

import itertools
import math
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch

from accuracy_kit.errors import RecordError
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import is_in_memory

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Box = tuple[tuple[slice, ...], tuple[int, ...]]
"""A part of the local tensor, and its logical offset."""


class _Cut(NamedTuple):
    """Of one dimension, along one axis of the mesh."""

    ranks: int
    place: int
    pieces: int
    """A strided placement takes its slice from each of so many pieces."""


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
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def sharding_groups(tensor: "DTensor") -> tuple[torch.distributed.ProcessGroup, ...]:
    """The process groups across which the ranks hold different elements."""
    mesh = tensor.device_mesh
    cutting = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(mesh.get_group(axis) for axis in cutting if mesh.size(axis) > 1)


def has_two_layouts(tensor: "DTensor") -> bool:
    """Whether a strided placement cuts a dimension unevenly, which FSDP2 and `distribute_tensor` each do their way."""
    sizes: list[tuple[Any, int]] = list(zip(tensor.placements, tensor.device_mesh.shape, strict=True))
    return any(
        tensor.shape[strided.dim] % math.prod(ranks for other, ranks in sizes if _cuts(other, strided.dim, tensor.ndim))
        for strided, _ in sizes
        if _split_factor(strided) > 1
    )


def is_cut_as_by_fsdp(tensor: "DTensor") -> bool:
    """As far as this rank can tell. If all ranks' sizes fit both layouts, the two are the same."""
    local, (sizes, boxes) = local_of(tensor), _layout(tensor, as_by_fsdp=True)
    return local.shape == sizes or not (local.numel() or boxes)


def shards_of(tensor: "DTensor", as_by_fsdp: bool = True, local: torch.Tensor | None = None) -> list[Shard]:
    """`local` is laid out like the DTensor's local tensor, and stands in for it."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise RecordError(
            f"a DTensor placed as {tensor.placements} still awaits a reduction, so it has no digest. "
            "Redistribute it to Replicate or Shard first."
        )
    if tensor.device_mesh.get_coordinate() is None:
        return []
    shape, local = tuple(tensor.shape), (local_of(tensor) if local is None else local).detach()
    sizes, boxes = _layout(tensor, as_by_fsdp)
    if not is_in_memory(local):
        raise RecordError(
            f"this DTensor holds a {type(local).__name__} on {local.device}, whose elements are not in plain memory, "
            "so it has no digest. Pass the tensors within it."
        )
    if local.shape != sizes and not is_cut_as_by_fsdp(tensor):
        sizes, boxes = _layout(tensor, as_by_fsdp=False)
    if local.shape != sizes and (local.numel() or boxes):
        raise RecordError(
            f"a DTensor of shape {shape} placed as {tensor.placements} should hold {sizes} elements on this rank, "
            f"but holds {tuple(local.shape)}. Give `from_local` the logical shape and stride."
        )
    return [Shard(local if len(boxes) == 1 else local[box], shape, offset) for box, offset in boxes]


def _layout(tensor: "DTensor", as_by_fsdp: bool) -> tuple[tuple[int, ...], list[Box]]:
    mesh = tensor.device_mesh
    coordinate = tuple(mesh.get_coordinate() or ())
    return _boxes(tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), coordinate, as_by_fsdp)


def _cuts(placement: Any, dim: int, ndim: int) -> bool:
    return not placement.is_replicate() and placement.dim % ndim == dim % ndim


def _split_factor(placement: Any) -> int:
    return int(getattr(placement, "split_factor", 1))


def _as_fsdp_cuts(cuts: list[_Cut]) -> list[_Cut]:
    """FSDP2 cuts what TP has left on the rank, although its axis comes first in the mesh."""
    if not cuts:
        return []
    first, later = cuts[0], _as_fsdp_cuts(cuts[1:])
    if first.pieces > 1 and first.pieces == math.prod(cut.ranks for cut in later):
        return [*later, first._replace(pieces=1)]
    return [first, *later]


@lru_cache(maxsize=4096)
def _boxes(
    shape: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh: tuple[int, ...],
    coordinate: tuple[int, ...],
    as_by_fsdp: bool,
) -> tuple[tuple[int, ...], list[Box]]:
    held = []
    for dim, size in enumerate(shape):
        axes = zip(placements, mesh, coordinate, strict=True)
        cuts = [_Cut(ranks, place, _split_factor(way)) for way, ranks, place in axes if _cuts(way, dim, len(shape))]
        runs = [range(size)]
        for ranks, place, pieces in _as_fsdp_cuts(cuts) if as_by_fsdp else cuts:
            runs = [run for piece in range(pieces) for run in _chunk(_chunk(runs, pieces, piece), ranks, place)]
        held.append(runs)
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
