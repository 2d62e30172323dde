"""Walk through the pairs of two taps, and find the first whose error rounding cannot explain."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accuracy_kit.parity import gradients, pairing, views
from accuracy_kit.parity.pairing import PLACE, REORDERED, Ground, Pair
from accuracy_kit.parity.sides import Side, Tensor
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
    def is_gradient(self) -> bool:
        return self.pair.ours.is_gradient

    @property
    def is_beyond(self) -> bool:
        return self.distance.error > self.limit

    @property
    def is_scaled(self) -> bool:
        return self.is_beyond and self.distance.rest <= self.limit and abs(self.distance.factor - 1) > 0.05


class Walk:
    """One pass against another."""

    def __init__(self, ours: Side, theirs: Side, demanded: Sequence[Pair], precision: Precision) -> None:
        self.sides, self._precision = (ours, theirs), precision
        self.judged: list[Judged] = []
        self.healed: list[Judged] = []
        """Those that differ, although what follows them agrees."""
        self.spared: list[Pair] = []
        """Those of which the user left one out."""
        self.excused: list[Pair] = []
        """Those that differ for a known reason."""
        self.first: Judged | None = None
        self._before, self._tipped, self._reached = 0.0, 0.0, (-1, -1)
        self._distances: dict[int, views.Distance] = {}
        self._walk(pairing.pairs_of(ours, theirs, [pair for pair in demanded if not pair.ours.is_gradient]))
        if not self.first:
            self._precision = coarsest(precision, *(it.precision for it in (*ours.tensors, *theirs.tensors)))
            self._walk(gradients.pairs_of(ours, theirs, self.pairs, [it for it in demanded if it.ours.is_gradient]))

    @property
    def pairs(self) -> list[Pair]:
        return [item.pair for item in self.judged] + self.spared + self.excused

    @cached_property
    def unmatched(self) -> list[list[Tensor]]:
        """Without the gradients if the outputs differ, since those were not looked at."""
        is_cut_short = self.first and not self.first.is_gradient
        sides = ([it for it in side.wanted if not (is_cut_short and it.is_gradient)] for side in self.sides)
        return pairing.without(self.pairs, *sides)

    @property
    def up_to_first(self) -> list[Judged]:
        return self.judged[: self.judged.index(self.first) + 1] if self.first else self.judged

    @property
    def rounding(self) -> float:
        """The largest error that it explains at the end."""
        own, gain = _ROUNDING[self._precision]
        return own + gain * self._before

    def _walk(self, pairs: Sequence[Pair]) -> None:
        is_spared = [pair.ours.is_ignored or pair.theirs.is_ignored for pair in pairs]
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
            self._reached = pair.ours.place, max(self._reached[1], pair.theirs.place)
            if pair.ours.is_float:
                self._before = max(self._before, item.distance.error)
                self._tipped = max(self._tipped, item.distance.tipped * (not item.is_gradient))

    def _distance(self, pair: Pair) -> views.Distance:
        if id(pair) not in self._distances:
            self._distances[id(pair)] = views.distance(*_values(pair), _sizes(pair)[1])
        return self._distances[id(pair)]

    def _judge(self, pair: Pair) -> Judged:
        distance, is_gradient = self._distance(pair), pair.ours.is_gradient
        sides = list(zip(self.sides, self._reached, map(PLACE, pair.ends), strict=True))
        since = (side.tensors[at] for side, start, end in sides for at in (*range(start + 1, end), end))
        precision = self._precision if is_gradient else coarsest(self._precision, *(it.precision for it in since))
        own, gain = _ROUNDING[precision]
        # Modules that found no partner have rounded too.
        skipped = (
            bisect_left(it.landmarks, end, key=PLACE) - bisect_right(it.landmarks, start, key=PLACE)
            for it, start, end in sides
        )
        limit = own * math.sqrt(1 + max(0, *skipped)) + gain * max(self._before, math.sqrt(self._tipped) * is_gradient)
        if not (pair.ours.is_float or pair.theirs.is_float):
            limit = 0.0
        is_reordered = False
        if distance.error > limit and not self.first:
            # Rounding passes through a sort far weaker than it is, and so does a small bug.
            ours, theirs = (np.sort(side, axis=None) for side in _values(pair))
            is_reordered = views.distance(ours, theirs).error <= min(limit, distance.error / 50)
        size, of_module = _sizes(pair)
        slack = max(of_module / size, 1.0) if size > limit * of_module else 1.0
        return Judged(pair, distance, self._before, limit, precision, is_reordered, limit * slack)

    def _heals(self, item: Judged, following: Sequence[Pair]) -> bool:
        """Two implementations cut their work differently: one scales in a module, and the other after it."""
        is_guess = item.pair.ground == Ground.PLACE
        if item.pair.ground == Ground.DEMANDED or item.is_gradient:
            return False
        if _is_firm(item.pair) and not (is_guess or item.is_scaled or item.is_reordered):
            return False
        later = [it for it in following if _is_firm(it) and it.ground != Ground.PLACE]
        # The very next may lie on another branch.
        is_twin = is_guess or pairing.are_of_one_sort(*item.pair.ends)
        later = later[: REORDERED if is_twin or item.pair.ground == Ground.NAME else 1]
        limit = item.limit or self.rounding
        return bool(later) and all(self._distance(it).error <= 2 * limit for it in later)


def _values(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    return pair.views[0].of(pair.ours.values()), pair.views[1].of(pair.theirs.values())


def _sizes(pair: Pair) -> tuple[float, float]:
    return pair.theirs.side.gradient_sizes[pair.theirs] if pair.theirs.is_gradient else (0, 0)


def _is_firm(pair: Pair) -> bool:
    return pair.ground == Ground.DEMANDED or (pairing.have_one_role(*pair.ends) and pair.ours.is_float)
