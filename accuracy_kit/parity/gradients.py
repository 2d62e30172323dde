"""Pair the gradients of two taps whose outputs agree.

A gradient's own content cannot say whose it is, or how it is arranged: that is what is in question. The modules'
outputs say whose it is, and the weights how it is arranged.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from accuracy_kit.parity import pairing, views
from accuracy_kit.parity.pairing import Ground, Pair, without
from accuracy_kit.parity.sides import Side, Tensor
from accuracy_kit.parity.views import NEAR, Fit

_Module = tuple[int, str]
_SAME_WEIGHTS, _MOST_TRIED = 0.1, 8


def pairs_of(ours: Side, theirs: Side, outputs: Sequence[Pair], demanded: Sequence[Pair]) -> list[Pair]:
    """`outputs` are the pairs that agree."""
    is_cut_alike = ours.cuts == theirs.cuts
    both = [[it for it in side.gradients if is_cut_alike or it not in side.between_stages] for side in (ours, theirs)]
    found = [pair for it in demanded if (pair := _by_weights(*it.ends) or _plainly(*it.ends))]
    found += _of_modules(ours, theirs, outputs, without(found, *both))
    # What is left belongs to no module with a partner, as the weights of torch's MultiheadAttention do.
    guesses = [pair for pair in pairing.by_content(*without(found, *both)) if pair.is_near]
    found += filter(None, map(_confirmed, guesses))
    if any(without(found, *both)):
        known = {it.ends for it in found}
        guesses = [it for it in pairing.by_parts(found, *pairing.not_whole(found, *both)) if it.ends not in known]
        found += filter(None, map(_confirmed, guesses))
    found += filter(None, (_plainly(*ends) for ends in pairing.namesakes(*without(found, *both))))
    return sorted(found, key=lambda pair: pair.ends)


def _weights(one: Tensor, other: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """Constants show no arrangement, and taps of format 1 have no weights."""
    ours, theirs = one.weight(), other.weight()
    return None if ours is None or theirs is None or not (np.ptp(ours) and np.ptp(theirs)) else (ours, theirs)


def _by_weights(one: Tensor, other: Tensor, like: Pair | None = None) -> Pair | None:
    """`like` is the pair of the two modules' outputs."""
    if weights := _weights(one, other):
        for fit in _fits(weights, like, one.side.lanes != other.side.lanes):
            if fit and fit[0] < _SAME_WEIGHTS:
                return Pair(one, other, fit[1], Ground.DEMANDED)
    return None


def _fits(tensors: tuple[np.ndarray, np.ndarray], like: Pair | None, may_overlap: bool) -> Iterator[Fit | None]:
    ours, theirs = tensors
    if like and like.is_partial:
        yield _same_columns(tensors, like)
    if np.array_equal(ours, theirs):
        yield 0.0, views.plain_views(ours.shape, theirs.shape)
    if ours.size == theirs.size:
        yield views.nearest_whole_views([views.samples(side) for side in tensors], (ours.shape, theirs.shape))
    yield views.either_within(views.nearest_parts, ours, theirs, True, may_overlap)


def _same_columns(tensors: Sequence[np.ndarray], like: Pair) -> Fit | None:
    return views.same_columns(tensors, [it.shape[-1] for it in like.ends], like.views)


def _plainly(one: Tensor, other: Tensor, like: Pair | None = None) -> Pair | None:
    """In the arrangement that the shapes show. There is none if they leave a transposition open."""
    if like and like.is_partial:
        fit = _same_columns((one.values(), other.values()), like)
        return fit and Pair(one, other, fit[1], Ground.DEMANDED)
    if one.size != other.size or not (fit := pairing.nearest_views(one, other, keeps_axes=True)):
        return None
    pair = Pair(one, other, fit[1], Ground.DEMANDED)
    if one.shape != other.shape or not pair.is_transposed:
        return pair
    if fit[0] < NEAR and not (one.module and one.module == other.module):
        return None
    return Pair(one, other, views.plain_views(one.shape, other.shape), Ground.DEMANDED)


def _confirmed(guess: Pair) -> Pair | None:
    """A pair by the gradients' content stands unless the weights speak against it."""
    if weights := _weights(*guess.ends):
        distance = views.sampled_distance(guess.views[0].of(weights[0]), guess.views[1].of(weights[1]))
        return guess if distance < _SAME_WEIGHTS else _by_weights(*guess.ends)
    if not guess.is_partial:
        return _plainly(*guess.ends)
    return guess if guess.ours.size != guess.theirs.size else None


def _of_modules(ours: Side, theirs: Side, outputs: Sequence[Pair], free: list[list[Tensor]]) -> Iterator[Pair]:
    """Where two modules give the same output, their gradients belong together, however far apart they are."""
    held = defaultdict[tuple[Side, _Module], list[Tensor]](list)
    for tensor in (*free[0], *free[1]):
        if tensor not in tensor.side.between_stages:
            held[tensor.side, tensor.owner].append(tensor)
    modules: dict[tuple[_Module, _Module], Pair | None] = {}
    for pair in outputs:
        if pair.ours.kind == pair.theirs.kind == "output":
            modules.setdefault((pair.ours.owner, pair.theirs.owner), pair)
    for name in ("input", ""):
        modules[(ours.rank, name), (theirs.rank, name)] = None
    for (module, other_module), like in modules.items():
        own, others = held[ours, module].copy(), held[theirs, other_module].copy()
        for fitted in (_by_weights, _plainly):
            for one in list(own):
                for other in sorted(others, key=lambda it: _unlikeness(one, it))[:_MOST_TRIED]:
                    if found := fitted(one, other, like):
                        own.remove(one)
                        others.remove(other)
                        yield found
                        break


def _unlikeness(one: Tensor, other: Tensor) -> tuple[bool, float]:
    """Of a module's few parameters the namesake comes first, and then the nearest in content."""
    if one.name.rpartition(".")[2] == other.name.rpartition(".")[2]:
        return False, 0.0
    if one.size != other.size:
        return True, 2.0 + (len(one.shape) != len(other.shape))
    return True, float(views.apart(one.samples, other.samples).min())
