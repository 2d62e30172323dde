"""Pair the gradients of two taps whose outputs agree.

A gradient's own content cannot say whose it is, or how it is arranged: that is what is in question. The modules'
outputs say whose it is, and the weights how it is arranged.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from accuracy_kit.parity import pairing, views
from accuracy_kit.parity.pairing import Ground, Pair, without
from accuracy_kit.parity.sides import Side
from accuracy_kit.parity.views import NEAR, Fit

_Module = tuple[int, str]
_SAME_WEIGHTS, _MOST_TRIED = 0.1, 8


def pairs_of(ours: Side, theirs: Side, outputs: Sequence[Pair], demanded: Sequence[Pair]) -> list[Pair]:
    """`outputs` are the pairs that agree."""
    fitter, found = _Fitter(ours, theirs), list[Pair]()
    is_cut_alike = list(ours.cuts.values()) == list(theirs.cuts.values())
    comparable = [[at for at in it.gradients if is_cut_alike or at not in it.between_stages] for it in (ours, theirs)]

    def free() -> tuple[list[int], list[int]]:
        return without(found, *comparable)

    found += filter(None, (fitter.by_weights(*it.ends) or fitter.plainly(*it.ends) for it in demanded))
    found += _of_modules(fitter, outputs, *free())
    # What is left belongs to no module with a partner, as the weights of torch's MultiheadAttention do.
    guesses = [pair for pair in pairing.by_content(ours, theirs, *free()) if pair.is_near]
    found += filter(None, map(fitter.confirmed, guesses))
    if any(free()):
        known, unfinished = {it.ends for it in found}, pairing.not_whole(found, *comparable)
        guesses = [it for it in pairing.by_parts(ours, theirs, found, *unfinished) if it.ends not in known]
        found += filter(None, map(fitter.confirmed, guesses))
    found += filter(None, (fitter.plainly(*both) for both in pairing.namesakes(ours, theirs, *free())))
    return sorted(found, key=lambda pair: pair.ends)


class _Fitter:
    def __init__(self, ours: Side, theirs: Side) -> None:
        self.ours, self.theirs = ours, theirs

    def _weights(self, one: int, other: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Constants show no arrangement, and taps of format 1 have no weights."""
        ours, theirs = self.ours.weight(one), self.theirs.weight(other)
        return None if ours is None or theirs is None or not (np.ptp(ours) and np.ptp(theirs)) else (ours, theirs)

    def by_weights(self, one: int, other: int, like: Pair | None = None) -> Pair | None:
        """`like` is the pair of the two modules' outputs."""
        if not (weights := self._weights(one, other)):
            return None
        for fit in self._fits(weights, like):
            if fit and fit[0] < _SAME_WEIGHTS:
                return Pair(one, other, fit[1], Ground.DEMANDED)
        return None

    def _fits(self, tensors: tuple[np.ndarray, np.ndarray], like: Pair | None) -> Iterator[Fit | None]:
        ours, theirs = tensors
        if like and like.is_partial:
            yield self._same_columns(tensors, like)
        if ours.shape == theirs.shape and np.array_equal(ours, theirs):
            yield 0.0, views.plain_views(ours.shape, theirs.shape)
        if ours.size == theirs.size:
            yield views.nearest_whole_views([views.samples(side) for side in tensors], (ours.shape, theirs.shape))
        yield views.either_within(views.nearest_parts, ours, theirs, True, self.ours.lanes != self.theirs.lanes)

    def _same_columns(self, tensors: Sequence[np.ndarray], like: Pair) -> Fit | None:
        widths = self.ours.entries[like.ours].shape[-1], self.theirs.entries[like.theirs].shape[-1]
        return views.same_columns(tensors, widths, like.views)

    def plainly(self, one: int, other: int, like: Pair | None = None) -> Pair | None:
        """In the arrangement that the shapes show. There is none if they leave a transposition open."""
        ours, theirs = self.ours.entries[one], self.theirs.entries[other]
        if like and like.is_partial:
            fit = self._same_columns((self.ours.values(one), self.theirs.values(other)), like)
            return fit and Pair(one, other, fit[1], Ground.DEMANDED)
        if self.ours.size(one) != self.theirs.size(other):
            return None
        fit = pairing.nearest_views(self.ours, self.theirs, one, other, keeps_axes=True)
        pair = fit and Pair(one, other, fit[1], Ground.DEMANDED)
        if not (fit and pair) or ours.shape != theirs.shape or not pairing.is_transposed(self.ours, self.theirs, pair):
            return pair
        if fit[0] < NEAR and not (ours.module and ours.module == theirs.module):
            return None
        return Pair(one, other, views.plain_views(ours.shape, theirs.shape), Ground.DEMANDED)

    def confirmed(self, guess: Pair) -> Pair | None:
        """A pair by the gradients' content stands unless the weights speak against it."""
        if weights := self._weights(*guess.ends):
            distance = views.sampled_distance(guess.views[0].of(weights[0]), guess.views[1].of(weights[1]))
            return guess if distance < _SAME_WEIGHTS else self.by_weights(*guess.ends)
        if not guess.is_partial:
            return self.plainly(*guess.ends)
        return guess if self.ours.size(guess.ours) != self.theirs.size(guess.theirs) else None


def _of_modules(fitter: _Fitter, outputs: Sequence[Pair], own: list[int], others: list[int]) -> Iterator[Pair]:
    """Where two modules give the same output, their gradients belong together, however far apart they are."""
    ours, theirs = fitter.ours, fitter.theirs
    held = defaultdict[_Module, list[int]](list), defaultdict[_Module, list[int]](list)
    for side, free, by_module in zip((ours, theirs), (own, others), held, strict=True):
        for index in set(free) - side.between_stages:
            by_module[side.module_of(index)].append(index)
    modules: dict[tuple[_Module, _Module], Pair | None] = {}
    for pair in outputs:
        if ours.entries[pair.ours].kind == theirs.entries[pair.theirs].kind == "output":
            modules.setdefault((ours.module_of(pair.ours), theirs.module_of(pair.theirs)), pair)
    for name in ("input", ""):
        modules[(ours.rank_of(0), name), (theirs.rank_of(0), name)] = None
    for (module, other_module), like in modules.items():
        own, others = sorted(held[0][module]), sorted(held[1][other_module])
        for by_weights in (True, False):
            for one in list(own):
                last = ours.entries[one].name.rpartition(".")[2]
                # Of a module's few parameters the namesake comes first, and then the nearest in content.
                for other in sorted(others, key=lambda at: _unlikeness(fitter, one, at, last))[:_MOST_TRIED]:
                    if found := (fitter.by_weights if by_weights else fitter.plainly)(one, other, like):
                        own.remove(one)
                        others.remove(other)
                        yield found
                        break


def _unlikeness(fitter: _Fitter, one: int, other: int, last: str) -> tuple[bool, float]:
    if fitter.theirs.entries[other].name.rpartition(".")[2] == last:
        return False, 0.0
    if fitter.ours.size(one) != fitter.theirs.size(other):
        return True, 2.0 + (len(fitter.ours.entries[one].shape) != len(fitter.theirs.entries[other].shape))
    return True, float(views.apart(fitter.ours.samples(one), fitter.theirs.samples(other)).min())
