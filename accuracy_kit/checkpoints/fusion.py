"""Recognise a tensor that is others joined, such as a fused QKV or a stack of experts. Every row is checked."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from accuracy_kit.checkpoints.stored import Stored, bits_of
from accuracy_kit.errors import listed

_BLOCK = 1 << 19


class Rows:
    """A tensor as the vectors along its last dimension. A vector's rows are its elements."""

    def __init__(self, stored: Stored, is_transposed: bool) -> None:
        last = len(stored.shape) - 1
        self._stored = stored.permuted([*range(last - 1), last, last - 1]) if is_transposed else stored
        self.width = self._stored.shape[-1] if last > 0 else 1
        self.count = stored.size // self.width

    @cached_property
    def first(self) -> int:
        shape = self._stored.shape
        return int(self._hashes((*[slice(0, 1)] * (len(shape) - 1), slice(0, self.width)))[0])

    @cached_property
    def hashes(self) -> np.ndarray:
        *outer, rows = self._stored.shape[:-1] or self._stored.shape
        stride, tail = max(_BLOCK // self.width, 1), [slice(0, self.width)] * (len(self._stored.shape) > 1)
        return np.concatenate([
            self._hashes((*(slice(at, at + 1) for at in place), slice(start, min(start + stride, rows)), *tail))
            for place in np.ndindex(*outer)
            for start in range(0, rows, stride)
        ])  # fmt: skip

    def _hashes(self, box: tuple[slice, ...]) -> np.ndarray:
        words = bits_of(self._stored.read(box)).astype(np.uint64).reshape(-1, self.width)
        keys = np.random.default_rng(0).integers(2**63, size=self.width, dtype=np.uint64) * 2 + 1
        return (words ^ words >> np.uint64(31)) @ keys


def joining(whole: Sequence[Rows], parts: Mapping[str, Sequence[Rows]]) -> str | None:
    """Each tensor is given as it is and, unless it is a vector, transposed."""
    for (turned, rows), side in itertools.product(enumerate(whole), range(len(whole))):
        fitting = {
            name: own[side]
            for name, own in parts.items()
            if len(own) == len(whole) and own[side].width == rows.width and own[side].count < rows.count
        }
        if len(fitting) > 1 and (how := _how(rows, fitting, "columns" if turned else "rows")):
            return how + (", each transposed" if turned != side else "")
    return None


def _how(whole: Rows, candidates: Mapping[str, Rows], unit: str) -> str | None:
    known, starts = np.unique(whole.hashes, return_index=True)
    if len(known) < whole.count // 8 or len(known) < 2:  # constants would join in any way
        return None
    places = dict(zip(known.tolist(), starts.tolist(), strict=True))
    within = [name for name, rows in candidates.items() if rows.first in places and np.isin(rows.hashes, known).all()]
    names = sorted(within, key=lambda name: places[candidates[name].first])
    parts = [candidates[name].hashes for name in names]
    if len(parts) < 2 or sum(map(len, parts)) != whole.count:
        return None
    common = math.gcd(*map(len, parts))
    for groups in (number for number in range(1, common + 1) if common % number == 0):
        if np.array_equal(np.hstack([part.reshape(groups, -1) for part in parts]).ravel(), whole.hashes):
            if groups == 1:
                return f"{listed(names)}, stacked by {unit}"
            sizes = " + ".join(str(len(part) // groups) for part in parts[:8])
            return f"{listed(names)}, interleaved in {groups} heads or groups of {sizes} {unit}"
    is_permuted = np.array_equal(np.sort(np.concatenate(parts)), np.sort(whole.hashes))
    return f"{listed(names)}, joined with their {unit} in another order" if is_permuted else None
