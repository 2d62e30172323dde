"""Recognise what was done to a tensor. Each test covers every element."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from accuracy_kit.capture.tensors import dtype_name
from accuracy_kit.checkpoints.stored import Box, Stored, bits_of, values_of
from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.digest import summarize

_MOST_DIMENSIONS = 4


@np.errstate(all="ignore")
def recognise(ours: Stored, theirs: Stored, changed: Sequence[Box]) -> tuple[str, str] | None:
    """Where shapes and dtypes agree, the bits differ only within the `changed` boxes."""
    if ours.size != theirs.size or not ours.size:
        return None
    if ours.dtype != theirs.dtype:
        return _cast(ours, theirs) if ours.shape == theirs.shape else None
    is_alike = ours.shape == theirs.shape
    if is_alike and (found := _zeroed(ours, theirs, changed) or _scaled(ours, theirs)):
        return found
    hashes = {_multiset(side, changed if is_alike else side.boxes()) for side in (ours, theirs)}
    return _moved(ours, theirs) if len(hashes) == 1 else None


def _slabs(ours: Stored, theirs: Stored) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return ((ours.read(box), theirs.read(box)) for box in ours.boxes())


def _cast(ours: Stored, theirs: Stored) -> tuple[str, str] | None:
    def gives(source: Stored, target: Stored) -> bool:
        try:
            pairs = ((values_of(a.to(target.dtype)), values_of(b)) for a, b in _slabs(source, target))
            return all(np.array_equal(cast, actual, equal_nan=True) for cast, actual in pairs)
        except RuntimeError:  # torch has no such cast
            return False

    if ours.dtype.is_complex or theirs.dtype.is_complex:
        return None
    if gives(theirs, ours):
        return "cast", f"is the reference's, cast from {dtype_name(theirs.dtype)} to {dtype_name(ours.dtype)}"
    if gives(ours, theirs):
        return "cast", f"is {dtype_name(ours.dtype)}, and the reference's is that, cast to {dtype_name(theirs.dtype)}"
    return None


def _zeroed(ours: Stored, theirs: Stored, changed: Sequence[Box]) -> tuple[str, str] | None:
    for side, zeros, other in (("", ours, theirs), (" in the reference", theirs, ours)):
        lost = 0
        for after, before in ((values_of(zeros.read(box)), values_of(other.read(box))) for box in changed):
            if np.any((after != before) & (after != 0)):
                break
            lost += int(np.sum(after != before))
        else:
            if lost and not any(values_of(zeros.read(box)).any() for box in zeros.boxes()):
                return "zeroed", f"is all zeros{side}"
            if lost > 1:
                return "zeroed", f"has {lost:,} elements set to zero{side}, and the others unchanged"
    return None


def _scaled(ours: Stored, theirs: Stored) -> tuple[str, str] | None:
    if not ours.dtype.is_floating_point or ours.dtype.itemsize == 1:
        return None
    limits, factor, witnesses = torch.finfo(ours.dtype), None, 0
    for after, before in (map(values_of, slabs) for slabs in _slabs(ours, theirs)):
        if factor is None and np.any(before):
            largest = np.abs(before).argmax()
            factor = after[largest] / before[largest]
            if not 2 * limits.eps < abs(factor - 1) < math.inf:
                return None
        # Two roundings: this element's, and that of the element which gave the factor.
        if not np.allclose(after, before * (factor or 0), 2 * limits.eps, limits.tiny * limits.eps):
            return None
        witnesses += int(np.count_nonzero(before))
    digits = min(round(-math.log10(limits.eps)), 12)
    return ("scaled", f"is the reference's times {factor:.{digits + 1}g}") if factor and witnesses > 1 else None


def _moved(ours: Stored, theirs: Stored) -> tuple[str, str] | None:
    lanes, dims = _lanes(ours), range(len(theirs.shape))
    for order in itertools.islice(itertools.permutations(dims), 1, None) if len(dims) <= _MOST_DIMENSIONS else ():
        if tuple(theirs.shape[dim] for dim in order) == ours.shape and _lanes(theirs.permuted(order)) == lanes:
            how = "" if len(order) == 2 else f", with its dimensions in the order {list(order)}"
            return "transposed", f"is the reference's, transposed{how}"
    if _lanes(theirs) == lanes:
        return (
            "reshaped",
            f"has the reference's elements in their order, as {list(ours.shape)}, not {list(theirs.shape)}",
        )
    return "permuted", "has the reference's elements, permuted into another order"


def _lanes(tensor: Stored) -> list[int]:
    return summarize(tensor.shards, statistics=False).lanes.sum(0).tolist()


def _multiset(tensor: Stored, boxes: Iterable[Box]) -> int:
    """A hash that ignores the elements' order."""
    total = 0
    for box in boxes:
        total += int(splitmix.outputs(0, torch.from_numpy(bits_of(tensor.read(box)).astype(np.int64))).sum())
    return total % 2**64
