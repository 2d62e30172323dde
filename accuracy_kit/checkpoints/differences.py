"""How two stored tensors differ, and what was done to one. Each test for that covers every element."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from accuracy_kit.capture.tensors import dtype_name
from accuracy_kit.checkpoints import fusion
from accuracy_kit.checkpoints.elements import Elements
from accuracy_kit.checkpoints.stored import Box, Stored, bits_of, ordinals_of, values_of
from accuracy_kit.compare.scope import Tolerance
from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.digest import summarize

_MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class HeldTensor:
    stored: Stored
    _scans: dict[int, list[Box]] = field(default_factory=dict)

    def _changed(self, reference: "HeldTensor") -> list[Box]:
        """The boxes that may differ. Comparing bits is far quicker than all that follows."""
        ours, theirs = self.stored, reference.stored
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return list(ours.boxes())
        if id(theirs) not in self._scans:
            self._scans[id(theirs)] = [
                box for box in ours.boxes() if not np.array_equal(bits_of(ours.read(box)), bits_of(theirs.read(box)))
            ]
        return self._scans[id(theirs)]

    @np.errstate(all="ignore")
    def transformation(self, reference: "HeldTensor") -> tuple[str, str] | None:
        ours, theirs, changed = self.stored, reference.stored, self._changed(reference)
        if ours.size != theirs.size or not ours.size:
            return None
        is_alike = ours.shape == theirs.shape
        if ours.dtype != theirs.dtype:
            return _cast(ours, theirs) if is_alike else None
        if is_alike and (found := _zeroed(ours, theirs, changed) or _scaled(ours, theirs)):
            return found
        hashes = {_multiset(side, changed if is_alike else side.boxes()) for side in (ours, theirs)}
        return _moved(ours, theirs) if len(hashes) == 1 else None

    @cached_property
    def _rows(self) -> list[fusion.Rows]:
        has_rows = self.stored.size and self.stored.shape and not self.stored.dtype.is_complex
        return [fusion.Rows(self.stored, turn) for turn in (False, True)[: len(self.stored.shape)] if has_rows]

    def joining(self, parts: Mapping[str, "HeldTensor"]) -> str | None:
        alike = {name: part._rows for name, part in parts.items() if part.stored.dtype == self.stored.dtype}
        return fusion.joining(self._rows, alike)

    @np.errstate(all="ignore")
    def elements(self, reference: "HeldTensor", tolerance: Tolerance | None) -> Elements | None:
        ours, theirs = self.stored, reference.stored
        if ours.shape != theirs.shape or ours.dtype.is_complex != theirs.dtype.is_complex:
            return None
        is_alike = ours.dtype == theirs.dtype
        first, differing, beyond, ulps, absolute, relative = None, 0, 0, 0, np.nan, np.nan
        for box in self._changed(reference):
            slabs = ours.read(box).reshape(-1), theirs.read(box).reshape(-1)
            places = _differing(*slabs)
            if not len(places):
                continue
            after, before = (values_of(slab)[places] for slab in slabs)
            within = np.unravel_index(places[0], [part.stop - part.start for part in box])
            index = [part.start + int(place) for part, place in zip(box, within, strict=True)]
            first = first or (index, _number(slabs[1], places[0]), _number(slabs[0], places[0]))
            distances = np.abs(after - before)
            if is_alike and not ours.dtype.is_complex:
                low, high = np.sort([ordinals_of(slab)[places] for slab in slabs], axis=0)
                steps = (high - low).view(np.uint64)
                ulps = max(ulps, int(steps.max(initial=0, where=~np.isnan(distances))))
                # Integers beyond 2^53 may differ where their floats do not.
                distances = distances if ours.dtype.is_floating_point else steps.astype(np.float64)
            if tolerance:
                is_float = ours.dtype.is_floating_point or ours.dtype.is_complex
                origin = 0 if is_float else np.abs(before) * tolerance.rtol + tolerance.atol
                beyond += int(np.sum(~tolerance.admits(after, before) if is_float else distances > origin))
            differing += len(places)
            absolute = np.fmax(absolute, np.fmax.reduce(distances))
            relative = np.fmax(relative, np.fmax.reduce(np.where(distances == 0, 0, distances / np.abs(before))))
        if first is None:
            return None
        distances = (ulps or None, float(absolute), float(relative))
        return Elements(differing, ours.size, *first, *distances, beyond if tolerance else None)


def _number(slab: torch.Tensor, place: int) -> float | str:
    value = values_of(slab)[place].item() if slab.dtype.itemsize == 1 else slab[place].item()
    return str(value) if isinstance(value, complex) else value


def _differing(ours: torch.Tensor, theirs: torch.Tensor) -> np.ndarray:
    """By their bits, or across dtypes by their values."""
    if ours.dtype == theirs.dtype:
        return np.flatnonzero((bits_of(ours) != bits_of(theirs)).reshape(len(ours), -1).any(1))
    after, before = values_of(ours), values_of(theirs)
    return np.flatnonzero((after != before) & ~(np.isnan(after) & np.isnan(before)))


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
        shapes = f"{list(ours.shape)}, not {list(theirs.shape)}"
        return "reshaped", f"has the reference's elements in their order, as {shapes}"
    return "permuted", "has the reference's elements, permuted into another order"


def _lanes(tensor: Stored) -> list[int]:
    return summarize(tensor.shards, statistics=False).lanes.sum(0).tolist()


def _multiset(tensor: Stored, boxes: Iterable[Box]) -> int:
    """A hash that ignores the elements' order."""
    slabs = (torch.from_numpy(bits_of(tensor.read(box)).astype(np.int64)) for box in boxes)
    return sum(int(splitmix.outputs(0, slab).sum()) for slab in slabs) % 2**64
