"""Walk through the pairs of two taps, and find the first whose error rounding cannot explain."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accuracy_kit.parity import gradients, pairing, views
from accuracy_kit.parity.pairing import REORDERED, Ground, Pair
from accuracy_kit.parity.sides import Side
from accuracy_kit.parity.taps import Precision, coarsest

_ROUNDING: dict[Precision, tuple[float, float]] = {
    "float64": (2.0**-48, 8),
    "float32": (2.0**-19, 8),
    "tf32": (2.0**-9, 3),
    "float16": (2.0**-9, 3),
    "bfloat16": (2.0**-7, 3),
}
"""The error that one module may add, and by how much it may multiply the error that it was given."""
_LOOKAHEAD = 64


@dataclass(frozen=True, eq=False)
class Judged:
    pair: Pair
    distance: views.Distance
    before: float
    """The largest error of the pairs that came earlier."""
    limit: float
    precision: Precision
    is_reordered: bool
    """Whether it has the reference's values in another order."""
    sight: float
    """The smallest error that would have shown in it. It may be held against a larger norm than its own."""

    @property
    def is_beyond(self) -> bool:
        return self.distance.error > self.limit

    @property
    def is_scaled(self) -> bool:
        return self.is_beyond and self.distance.rest <= self.limit and abs(self.distance.factor - 1) > 0.05


class Walk:
    """One pass against another."""

    def __init__(self, ours: Side, theirs: Side, demanded: Sequence[Pair], precision: Precision) -> None:
        self.ours, self.theirs, self._precision = ours, theirs, precision
        self.sides = ours, theirs
        self.judged: list[Judged] = []
        self.healed: list[Judged] = []
        """Those that differ, although what follows them agrees."""
        self.spared: list[Pair] = []
        """Those of which the user left one out."""
        self.first: Judged | None = None
        self._before, self._tipped, self._reached = 0.0, 0.0, (-1, -1)
        self._distances: dict[int, views.Distance] = {}
        of_outputs = [pair for pair in demanded if not ours.is_gradient(pair.ours)]
        self._walk(pairing.pairs_of(ours, theirs, of_outputs))
        if not self.first:
            self._precision = coarsest(precision, *(entry.precision for entry in (*ours.entries, *theirs.entries)))
            of_gradients = [pair for pair in demanded if ours.is_gradient(pair.ours)]
            self._walk(gradients.pairs_of(ours, theirs, self.pairs, of_gradients))

    @property
    def pairs(self) -> list[Pair]:
        return [item.pair for item in self.judged] + self.spared

    @cached_property
    def unmatched(self) -> tuple[list[int], list[int]]:
        """Without the gradients if the outputs differ, since those were not looked at."""
        is_cut_short = self.first and not self.is_gradient(self.first)
        ours, theirs = (set(side.outputs if is_cut_short else side.kept) - side.ignored for side in self.sides)
        return pairing.without(self.pairs, ours, theirs)

    @property
    def up_to_first(self) -> list[Judged]:
        return self.judged[: self.judged.index(self.first) + 1] if self.first else self.judged

    @property
    def rounding(self) -> float:
        """The largest error that it explains at the end."""
        own, gain = _ROUNDING[self._precision]
        return own + gain * self._before

    def is_gradient(self, item: Judged) -> bool:
        return self.ours.is_gradient(item.pair.ours)

    def _walk(self, pairs: Sequence[Pair]) -> None:
        is_spared = [pair.ours in self.ours.ignored or pair.theirs in self.theirs.ignored for pair in pairs]
        self.spared += itertools.compress(pairs, is_spared)
        pairs = [pair for pair, spared in zip(pairs, is_spared, strict=True) if not spared]
        self._distances.clear()
        for place, pair in enumerate(pairs):
            item = self._judge(pair)
            if item.is_beyond and not self.first:
                if self._heals(item, pairs[place + 1 : place + _LOOKAHEAD]):
                    self.healed.append(item)
                    continue
                self.first = item
            self.judged.append(item)
            self._reached = pair.ours, max(self._reached[1], pair.theirs)
            if self.ours.is_float(pair.ours):
                self._before = max(self._before, item.distance.error)
                self._tipped = max(self._tipped, item.distance.tipped * (not self.is_gradient(item)))

    def _values(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        one, other = pair.views
        return one.of(self.ours.values(pair.ours)), other.of(self.theirs.values(pair.theirs))

    def _sizes(self, pair: Pair) -> tuple[float, float]:
        return self.theirs.gradient_sizes[pair.theirs] if self.theirs.is_gradient(pair.theirs) else (0, 0)

    def _distance(self, pair: Pair) -> views.Distance:
        if id(pair) not in self._distances:
            self._distances[id(pair)] = views.distance(*self._values(pair), self._sizes(pair)[1])
        return self._distances[id(pair)]

    def _judge(self, pair: Pair) -> Judged:
        distance, is_gradient = self._distance(pair), self.ours.is_gradient(pair.ours)
        sides = list(zip(self.sides, self._reached, pair.ends, strict=True))
        since = (side.entries[at] for side, start, end in sides for at in (*range(start + 1, end), end))
        precision = self._precision if is_gradient else coarsest(self._precision, *(it.precision for it in since))
        own, gain = _ROUNDING[precision]
        # Modules that found no partner have rounded too.
        skipped = (bisect_left(it.landmarks, end) - bisect_right(it.landmarks, start) for it, start, end in sides)
        limit = own * math.sqrt(1 + max(0, *skipped)) + gain * max(self._before, math.sqrt(self._tipped) * is_gradient)
        if not (self.ours.is_float(pair.ours) or self.theirs.is_float(pair.theirs)):
            limit = 0.0
        is_reordered = False
        if distance.error > limit and not self.first:
            # Rounding passes through a sort far weaker than it is, and so does a small bug.
            ours, theirs = (np.sort(side, axis=None) for side in self._values(pair))
            is_reordered = views.distance(ours, theirs).error <= min(limit, distance.error / 50)
        size, of_module = self._sizes(pair)
        slack = max(of_module / size, 1.0) if size > limit * of_module else 1.0
        return Judged(pair, distance, self._before, limit, precision, is_reordered, limit * slack)

    def _is_firm(self, pair: Pair) -> bool:
        has_one_role = pairing.have_one_role(*pair.entries(*self.sides))
        return pair.ground == Ground.DEMANDED or (has_one_role and self.ours.is_float(pair.ours))

    def _heals(self, item: Judged, following: Sequence[Pair]) -> bool:
        """Two implementations cut their work differently: one scales in a module, and the other after it."""
        is_guess = item.pair.ground == Ground.PLACE
        if item.pair.ground == Ground.DEMANDED or self.is_gradient(item):
            return False
        if self._is_firm(item.pair) and not (is_guess or item.is_scaled or item.is_reordered):
            return False
        later = [it for it in following if self._is_firm(it) and it.ground != Ground.PLACE]
        # The very next may lie on another branch.
        is_twin = is_guess or pairing.are_of_one_sort(self.ours, self.theirs, *item.pair.ends)
        later = later[: REORDERED if is_twin or item.pair.ground == Ground.NAME else 1]
        limit = item.limit or self.rounding
        return bool(later) and all(self._distance(it).error <= 2 * limit for it in later)
