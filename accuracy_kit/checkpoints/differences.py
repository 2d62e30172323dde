"""How two stored tensors differ, element by element."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from accuracy_kit.checkpoints import fusion, transformations
from accuracy_kit.checkpoints.elements import Elements
from accuracy_kit.checkpoints.stored import Box, Stored, bits_of, ordinals_of, values_of
from accuracy_kit.compare.scope import Tolerance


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

    def transformation(self, reference: "HeldTensor") -> tuple[str, str] | None:
        return transformations.recognise(self.stored, reference.stored, self._changed(reference))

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
