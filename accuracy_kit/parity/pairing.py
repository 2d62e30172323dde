"""Find the outputs of two taps that stand for the same thing, by their content and their order.

Each search looks at a bounded neighbourhood, so the time is linear in the tensors.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import product
from operator import attrgetter

import numpy as np

from accuracy_kit.errors import IncomparableError
from accuracy_kit.parity import views
from accuracy_kit.parity.sides import Side, Tensor
from accuracy_kit.parity.views import NEAR, Fit, Views

REORDERED = 4
"""How far the order of two implementations may differ, as it does among query, key and value."""
_NEIGHBOURS, _WINDOW, _MOST_FAILURES, _CORRELATED, _ALIKE = 12, 48, 16, 0.7, 0.02
PLACE = attrgetter("place")
Ends = tuple[Tensor, Tensor]


class Ground(Enum):
    """Why two tensors are partners."""

    CONTENT = auto()
    PLACE = auto()
    NAME = auto()
    DEMANDED = auto()


@dataclass(frozen=True)
class Pair:
    ours: Tensor
    theirs: Tensor
    views: Views
    ground: Ground = Ground.CONTENT
    is_near: bool = True

    @property
    def ends(self) -> Ends:
        return self.ours, self.theirs

    @property
    def is_partial(self) -> bool:
        return any(view.part for view in self.views)

    @property
    def is_transposed(self) -> bool:
        return not all(view.keeps_order(it.shape) for view, it in zip(self.views, self.ends, strict=True))

    @property
    def joins_results(self) -> bool:
        return self.ours.is_result and self.theirs.is_result


class Order:
    """Where one side's tensors stand among the other's, by the pairs that are known."""

    def __init__(self, pairs: Iterable[Ends]) -> None:
        self._pairs = sorted((one.place, other.place) for one, other in pairs)

    def _around(self, one: Tensor, reach: int) -> list[tuple[int, int]]:
        at = bisect_left(self._pairs, (one.place, -1))
        return self._pairs[max(at - reach, 0) : at + reach]

    def crossed(self, one: Tensor, other: Tensor) -> int:
        return sum((ours - one.place) * (theirs - other.place) < 0 for ours, theirs in self._around(one, _NEIGHBOURS))

    def candidates(self, one: Tensor, others: list[Tensor], count: int) -> list[Tensor]:
        """From the earliest place of a partner on."""
        earlier = [theirs for ours, theirs in self._around(one, REORDERED) if ours < one.place]
        start = bisect_left(others, min(earlier) if len(earlier) == REORDERED else 0, key=PLACE)
        return others[start : start + count]

    def expected(self, one: Tensor) -> float:
        near = self._around(one, 1)
        if len(near) == 2 and near[0][0] < near[1][0]:
            return float(np.interp(one.place, [it[0] for it in near], [it[1] for it in near]))
        return near[0][1] + one.place - near[0][0] if near else one.place


def pairs_of(ours: Side, theirs: Side, demanded: Sequence[Pair]) -> list[Pair]:
    """In the order of our tensors. One tensor may have several partners, as a fused projection does."""
    free, named = without(demanded, ours.outputs, theirs.outputs), list(namesakes(ours.outputs, theirs.outputs))
    # With the same names, shapes and weights, content has no say in who is whose partner.
    if len(named) == len(ours.outputs) == len(theirs.outputs) and all(have_like_weights(*both) for both in named):
        found = [whole(*both, Ground.NAME) for both in namesakes(*free)]
    else:
        found = _by_likeness(ours, theirs, *free)
        if ours.lanes == theirs.lanes:  # a shard may have another tensor's size
            anchors = [pair for pair in (*found, *demanded) if pair.is_near]
            places = twins(anchors, *without(found, *free)) if anchors else ()
            found += [whole(*both, Ground.PLACE) for both in places]
    found += demanded
    found = [*(pair for pair in found if not pair.joins_results), *_of_results(ours, theirs, found)]
    return _in_one_layout(sorted(found, key=lambda pair: pair.ends))


def ends_of(pairs: Iterable[Pair]) -> set[Tensor]:
    return {tensor for pair in pairs for tensor in pair.ends}


def without(pairs: Iterable[Pair], *sides: Iterable[Tensor]) -> list[list[Tensor]]:
    taken = ends_of(pairs)
    return [[it for it in side if it not in taken] for side in sides]


def not_whole(pairs: Iterable[Pair], *sides: Iterable[Tensor]) -> list[list[Tensor]]:
    """Those that no pair takes all of."""
    taken = {it for pair in pairs for it, view in zip(pair.ends, pair.views, strict=True) if not view.part}
    return [[it for it in side if it not in taken] for side in sides]


def whole(one: Tensor, other: Tensor, ground: Ground) -> Pair:
    """Tensors with the same axes are held index against index, also if their values agree in some other way."""
    fit = nearest_views(one, other)
    assert fit
    kept = nearest_views(one, other, keeps_axes=True) if sorted(one.shape) == sorted(other.shape) else None
    return Pair(one, other, (kept or fit)[1], ground, fit[0] < NEAR)


def nearest_views(one: Tensor, other: Tensor, keeps_axes: bool = False) -> Fit | None:
    return views.nearest_whole_views((one.samples, other.samples), (one.shape, other.shape), keeps_axes)


def have_like_weights(one: Tensor, other: Tensor, factor: float = 1.0) -> bool:
    """Also if that is not known."""
    if not one.weights or len(one.weights) != len(other.weights):
        return True
    return views.sampled_distance(np.array(one.weights), factor * np.array(other.weights)) < _ALIKE


def namesakes(own: list[Tensor], others: list[Tensor]) -> Iterator[Ends]:
    waiting = defaultdict(list)
    for other in reversed(others):
        waiting[other.kind, other.name, other.read_by, *other.shape].append(other)
    for one in own:
        if found := waiting[one.kind, one.name, one.read_by, *one.shape]:
            yield one, found.pop()


def _by_likeness(ours: Side, theirs: Side, own: list[Tensor], others: list[Tensor]) -> list[Pair]:
    found = by_content(own, others)
    near = [pair for pair in found if pair.is_near]
    near += by_parts(near, *without(near, own, others))
    # A projection may have met its equal where the other model cuts a fused one up. It is a part of that one too.
    of_weights = [it for it in near if it.ours.leaves_weights and it.theirs.leaves_weights]
    landmarks = sorted({*own} & {*ours.landmarks}), sorted({*others} & {*theirs.landmarks})
    unsettled, known = not_whole(of_weights, *landmarks), {pair.ends for pair in near}
    if unsettled != without(near, *unsettled):
        near += [it for it in by_parts(near, *unsettled) if it.ends not in known and it.ours.size != it.theirs.size]
    order, taken = Order(it.ends for it in near), ends_of(near)
    return near + [pair for pair in found if taken.isdisjoint(pair.ends) and order.crossed(*pair.ends) <= REORDERED]


def by_content(*sides: list[Tensor]) -> list[Pair]:
    by_size: dict[tuple[int, bool], tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for place, side in enumerate(sides):
        for tensor in filter(Tensor.has_content, side):
            by_size[tensor.size, tensor.is_float][place].append(tensor)
    found = []
    for both in filter(all, by_size.values()):
        for one, other, distance in _nearest(*both):
            if not one.is_float:
                is_partner = distance < 1e-6  # positions or indices that are near are other ones
            else:
                is_partner = distance < NEAR or _are_correlated(one.samples, other.samples)
            found += [whole(one, other, Ground.CONTENT)] if is_partner else []
    return found


def _nearest(own: list[Tensor], others: list[Tensor]) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Each tensor's nearest on the other side, within a window that follows the best matches."""
    best: dict[Tensor, tuple[float, Tensor]] = {}
    pace, drift = len(others) / len(own), 0.0
    for start in range(0, len(own), _WINDOW):
        first = min(max(round(start * pace + drift) - _WINDOW, 0), max(len(others) - _WINDOW, 0))
        rows, columns = own[start : start + _WINDOW], others[first : first + round(_WINDOW * (pace + 2))]
        sampled = [it.samples for it in rows], [it.samples for it in columns]
        distances = views.apart(*map(np.concatenate, sampled))
        for axis, side in enumerate(sampled):
            distances = np.minimum.reduceat(distances, np.cumsum([0, *map(len, side[:-1])]), axis)
        # Distances below the samples' own accuracy count as equal, so that the earlier tensor wins.
        distances = np.maximum(distances, 1e-7)
        for table, tensors, partners in ((distances, rows, columns), (distances.T, columns, rows)):
            for tensor, line in zip(tensors, table, strict=True):
                offer = float(line.min()), partners[line.argmin()]
                best[tensor] = min(best.get(tensor, offer), offer)
        if len(near := np.flatnonzero(distances.min(1) < NEAR)):
            drift = float(np.median(first + distances.argmin(1)[near] - (start + near) * pace))
    offers = {(one, best[one][1], best[one][0]) for one in own}
    offers |= {(best[other][1], other, best[other][0]) for other in others if other in best}
    # Not only the very nearest: one side may have a tensor twice, in two layouts.
    return (it for it in sorted(offers) if it[2] <= 1.5 * min(best[it[0]][0], best[it[1]][0]))


@np.errstate(all="ignore")
def _are_correlated(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape[1] >= 32 and np.corrcoef(ours, theirs)[: len(ours), len(ours) :].max() > _CORRELATED


def by_parts(anchors: Sequence[Pair], *sides: list[Tensor]) -> list[Pair]:
    own, others = ([it for it in side if it.is_float and it.has_content()] for side in sides)
    forth = _parts_within(Order(it.ends for it in anchors), own, others, 0)
    back = _parts_within(Order(it.ends[::-1] for it in anchors), others, own, 1)
    return [*forth, *(Pair(it.theirs, it.ours, it.views[::-1]) for it in back)]


def _parts_within(order: Order, own: list[Tensor], others: list[Tensor], margin: int) -> Iterator[Pair]:
    failures = Counter[tuple[object, ...]]()
    for one in own:
        # After a bug nothing fits any more, in any layer.
        if failures[role := (re.sub(r"\d+", "", f"{one.name} {one.read_by}"), *one.shape)] >= _MOST_FAILURES:
            continue
        expected, values = order.expected(one), one.values()
        middle = bisect_left(others, expected, key=PLACE)
        larger = [it for it in others[max(middle - _WINDOW, 0) : middle + _WINDOW] if it.size >= one.size + margin]
        fits = []
        for wide in sorted(larger, key=lambda it: abs(it.place - expected))[:_NEIGHBOURS]:
            if not one.is_gradient and (one.place >= one.side.end or wide.place >= wide.side.end):
                fit = views.nearest_cut(values, wide.values())
            else:  # the shard of a fused projection has some columns of each of several tensors
                are_of_weights = one.is_gradient or (one.leaves_weights and wide.leaves_weights)
                may_overlap = are_of_weights and one.side.lanes != wide.side.lanes
                fit = views.nearest_parts(values, wide.values(), one.is_gradient, may_overlap)
            if fit and fit[0] < NEAR:
                fits.append((fit[0], wide, fit[1]))
        failures[role] = 0 if fits else failures[role] + 1
        entire = sorted((fit for fit in fits if not fit[2][0].part), key=lambda fit: fit[:2])
        yield from (Pair(one, wide, both) for _, wide, both in entire[:1] or fits)


def twins(anchors: Sequence[Pair], own: list[Tensor], others: list[Tensor]) -> Iterator[Ends]:
    """A bug may leave nothing of the content. A tensor is still known by its place, its size and its role."""
    order, by_size = Order(it.ends for it in anchors), defaultdict(list)
    is_one_plan = own and others and own[0].side.plan == others[0].side.plan
    for other in others:
        by_size[other.size, other.is_float].append(other)
    for one in own:
        free = by_size[one.size, one.is_float]
        fitting = [
            (order.crossed(one, other), other)
            for other in order.candidates(one, free, _NEIGHBOURS)
            if (is_one_plan and one.place == other.place) or are_of_one_sort(one, other)
        ]
        if fitting and (nearest := min(fitting))[0] <= REORDERED // 2:
            del free[bisect_left(free, nearest[1])]
            yield one, nearest[1]


def are_of_one_sort(one: Tensor, other: Tensor) -> bool:
    if have_one_role(one, other) and (one.is_float or (one, other) == (one.side.tokens, other.side.tokens)):
        return True
    if (one.kind, one.module) != (other.kind, other.module):
        return False
    module = one.module or ""
    is_torchs = one.kind == "output" and module.startswith("torch.nn.") and ".container." not in module
    return is_torchs or (one.name, one.read_by) == (other.name, other.read_by)


def have_one_role(one: Tensor, other: Tensor) -> bool:
    return (one.leaves_weights and other.leaves_weights) or (one.enters_weights and other.enters_weights)


def _of_results(ours: Side, theirs: Side, pairs: Sequence[Pair]) -> Iterator[Pair]:
    """What the two models return must agree, whatever its content, and with each element at its own index."""
    keys = [{key: it for it in side.results for key in it.returned_as} for side in (ours, theirs)]
    given = {(keys[0][key], keys[1][key]) for key in keys[0]} if keys[0].keys() == keys[1].keys() else set()
    if any(one.size != other.size for one, other in given):
        given = set()
    known, likely = ends_of(it for it in pairs if it.is_near), [it for it in pairs if it.is_near and it.joins_results]
    own, others = without(likely, ours.results, theirs.results)
    rest = product(own[-_WINDOW:], others[-_WINDOW:])
    last = product(ours.results[-REORDERED:], theirs.results[-REORDERED:])
    offers = []
    for one, other in given or {*(it.ends for it in likely), *rest, *last}:
        if not (is_cut := one.size != other.size):
            fit = nearest_views(one, other, keeps_axes=True)
        elif min(one.size, other.size) > 1:  # a loss is no part of the logits
            fit = views.either_within(views.nearest_cut, one.values(), other.values())
        else:
            continue
        if fit and (not is_cut or fit[0] < NEAR or known.isdisjoint((one, other))):
            offers.append((fit[0] >= NEAR, is_cut, fit[0], one, other, fit[1]))
    taken = set[Tensor]()
    for is_far, _, _, one, other, both in sorted(offers, key=lambda offer: offer[:5]):
        if given or taken.isdisjoint((one, other)):
            taken |= {one, other}
            yield Pair(one, other, both, Ground.DEMANDED, not is_far)


def _in_one_layout(pairs: list[Pair]) -> list[Pair]:
    """Where two axes have one length, no shape shows that they were exchanged. Another layout shows in more tensors."""
    turned = [pair.is_transposed for pair in pairs]
    for place, pair in enumerate(pairs):
        shapes, is_known = (pair.ours.shape, pair.theirs.shape), pair.ground in (Ground.NAME, Ground.DEMANDED)
        if is_known and turned[place] and shapes[0] == shapes[1] and sum(turned[max(place - 1, 0) : place + 2]) == 1:
            pairs[place] = Pair(*pair.ends, views.plain_views(*shapes), pair.ground, is_near=False)
    return pairs


def mapped(ours: Side, theirs: Side, pattern: str, replacement: str) -> Iterator[Pair]:
    taken = set[Tensor]()
    for one in ours.wanted:
        for name in one.names:
            try:
                match = re.fullmatch(pattern, name)
                others = theirs.by_name.get(match.expand(replacement), []) if match else []
            except (re.error, IndexError) as error:
                raise IncomparableError(f"--map {pattern}={replacement} is no valid pattern: {error}.") from None
            for other in others:
                if one.is_gradient == other.is_gradient and other not in taken and one.size == other.size:
                    taken.add(other)
                    yield whole(one, other, Ground.DEMANDED)
                    break
