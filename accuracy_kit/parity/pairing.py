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

import numpy as np

from accuracy_kit.errors import IncomparableError
from accuracy_kit.parity import views
from accuracy_kit.parity.sides import Side
from accuracy_kit.parity.taps import Entry
from accuracy_kit.parity.views import NEAR, Fit, Views

REORDERED = 4
"""How far the order of two implementations may differ, as it does among query, key and value."""
_NEIGHBOURS, _WINDOW, _MOST_FAILURES, _CORRELATED, _ALIKE = 12, 48, 16, 0.7, 0.02


class Ground(Enum):
    """Why two tensors are partners."""

    CONTENT = auto()
    PLACE = auto()
    NAME = auto()
    DEMANDED = auto()


@dataclass(frozen=True)
class Pair:
    ours: int
    theirs: int
    views: Views
    ground: Ground = Ground.CONTENT
    is_near: bool = True

    @property
    def ends(self) -> tuple[int, int]:
        return self.ours, self.theirs

    def entries(self, ours: Side, theirs: Side) -> tuple[Entry, Entry]:
        return ours.entries[self.ours], theirs.entries[self.theirs]

    @property
    def is_partial(self) -> bool:
        return any(view.part for view in self.views)


class Order:
    """Where one side's tensors stand among the other's, by the pairs that are known."""

    def __init__(self, pairs: Iterable[tuple[int, int]]) -> None:
        self._pairs = sorted(pairs)

    def _around(self, one: int, reach: int) -> list[tuple[int, int]]:
        at = bisect_left(self._pairs, (one, -1))
        return self._pairs[max(at - reach, 0) : at + reach]

    def crossed(self, one: int, other: int) -> int:
        return sum((ours - one) * (theirs - other) < 0 for ours, theirs in self._around(one, _NEIGHBOURS))

    def start(self, one: int) -> int:
        """The earliest place of a partner."""
        earlier = [theirs for ours, theirs in self._around(one, REORDERED) if ours < one]
        return min(earlier) if len(earlier) == REORDERED else 0

    def expected(self, one: int) -> float:
        near = self._around(one, 1)
        if len(near) == 2 and near[0][0] < near[1][0]:
            return float(np.interp(one, [it[0] for it in near], [it[1] for it in near]))
        return near[0][1] + one - near[0][0] if near else one


def pairs_of(ours: Side, theirs: Side, demanded: Sequence[Pair]) -> list[Pair]:
    """In the order of our tensors. One tensor may have several partners, as a fused projection does."""
    free = without(demanded, ours.outputs, theirs.outputs)
    named = list(namesakes(ours, theirs, ours.outputs, theirs.outputs))
    are_alike = (have_like_weights(ours.entries[one], theirs.entries[other]) for one, other in named)
    # With the same names, shapes and weights, content has no say in who is whose partner.
    if len(named) == len(ours.outputs) == len(theirs.outputs) and all(are_alike):
        found = [whole(ours, theirs, *both, Ground.NAME) for both in namesakes(ours, theirs, *free)]
    else:
        found = _by_likeness(ours, theirs, *free)
        if ours.lanes == theirs.lanes:  # a shard may have another tensor's size
            anchors = [pair for pair in (*found, *demanded) if pair.is_near]
            places = twins(ours, theirs, anchors, *without(found, *free)) if anchors else ()
            found += [whole(ours, theirs, *both, Ground.PLACE) for both in places]
    found += demanded
    results = list(_of_results(ours, theirs, found))
    found = [it for it in found if not all(entry.is_result for entry in it.entries(ours, theirs))]
    return _in_one_layout(ours, theirs, sorted(found + results, key=lambda pair: pair.ends))


def without(pairs: Sequence[Pair], ours: Iterable[int], theirs: Iterable[int]) -> tuple[list[int], list[int]]:
    return sorted(set(ours) - {pair.ours for pair in pairs}), sorted(set(theirs) - {pair.theirs for pair in pairs})


def not_whole(pairs: Sequence[Pair], ours: Iterable[int], theirs: Iterable[int]) -> tuple[list[int], list[int]]:
    """Those that no pair takes all of."""
    taken = {it.ours for it in pairs if not it.views[0].part}, {it.theirs for it in pairs if not it.views[1].part}
    return sorted(set(ours) - taken[0]), sorted(set(theirs) - taken[1])


def whole(ours: Side, theirs: Side, one: int, other: int, ground: Ground) -> Pair:
    """Tensors with the same axes are held index against index, also if their values agree in some other way."""
    fit = nearest_views(ours, theirs, one, other)
    assert fit
    has_same_axes = sorted(ours.entries[one].shape) == sorted(theirs.entries[other].shape)
    kept = nearest_views(ours, theirs, one, other, keeps_axes=True) if has_same_axes else None
    return Pair(one, other, (kept or fit)[1], ground, fit[0] < NEAR)


def nearest_views(ours: Side, theirs: Side, one: int, other: int, keeps_axes: bool = False) -> Fit | None:
    shapes = ours.entries[one].shape, theirs.entries[other].shape
    return views.nearest_whole_views((ours.samples(one), theirs.samples(other)), shapes, keeps_axes)


def have_like_weights(one: Entry, other: Entry, factor: float = 1.0) -> bool:
    """Also if that is not known."""
    if not one.weights or len(one.weights) != len(other.weights):
        return True
    return views.sampled_distance(np.array(one.weights), factor * np.array(other.weights)) < _ALIKE


def namesakes(ours: Side, theirs: Side, own: Sequence[int], others: Sequence[int]) -> Iterator[tuple[int, int]]:
    def key(entry: Entry) -> tuple[object, ...]:
        return entry.kind, entry.name, entry.read_by, *entry.shape

    waiting = defaultdict(list)
    for other in reversed(others):
        waiting[key(theirs.entries[other])].append(other)
    for one in own:
        if found := waiting[key(ours.entries[one])]:
            yield one, found.pop()


def _by_likeness(ours: Side, theirs: Side, own: list[int], others: list[int]) -> list[Pair]:
    found = by_content(ours, theirs, own, others)
    near = [pair for pair in found if pair.is_near]
    near += by_parts(ours, theirs, near, *without(near, own, others))
    # A projection may have met its equal where the other model cuts a fused one up. It is a part of that one too.
    of_weights = [it for it in near if all(entry.leaves_weights for entry in it.entries(ours, theirs))]
    unsettled = not_whole(of_weights, set(own).intersection(ours.landmarks), set(others).intersection(theirs.landmarks))
    known = {pair.ends for pair in near}
    if unsettled != without(near, *unsettled):
        more = by_parts(ours, theirs, near, *unsettled)
        near += [it for it in more if it.ends not in known and ours.size(it.ours) != theirs.size(it.theirs)]
    order, taken = Order(it.ends for it in near), ({pair.ours for pair in near}, {pair.theirs for pair in near})
    far = [pair for pair in found if pair.ours not in taken[0] and pair.theirs not in taken[1]]
    return near + [pair for pair in far if order.crossed(*pair.ends) <= REORDERED]


def by_content(ours: Side, theirs: Side, own: Sequence[int], others: Sequence[int]) -> list[Pair]:
    by_size: dict[tuple[int, bool], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for place, (side, indices) in enumerate(((ours, own), (theirs, others))):
        for index in filter(side.has_content, indices):
            by_size[side.size(index), side.is_float(index)][place].append(index)
    found = []
    for both in filter(all, by_size.values()):
        for one, other, distance in _nearest(ours, theirs, *both):
            if not ours.is_float(one):
                is_partner = distance < 1e-6  # positions or indices that are near are other ones
            else:
                is_partner = distance < NEAR or _are_correlated(ours.samples(one), theirs.samples(other))
            found += [whole(ours, theirs, one, other, Ground.CONTENT)] if is_partner else []
    return found


def _nearest(ours: Side, theirs: Side, own: list[int], others: list[int]) -> Iterator[tuple[int, int, float]]:
    """Each tensor's nearest on the other side, within a window that follows the best matches."""
    best: tuple[dict[int, tuple[float, int]], ...] = {}, {}
    pace, drift = len(others) / len(own), 0.0
    for start in range(0, len(own), _WINDOW):
        first = min(max(round(start * pace + drift) - _WINDOW, 0), max(len(others) - _WINDOW, 0))
        rows, columns = own[start : start + _WINDOW], others[first : first + round(_WINDOW * (pace + 2))]
        sampled = [ours.samples(at) for at in rows], [theirs.samples(at) for at in columns]
        distances = views.apart(*map(np.concatenate, sampled))
        for axis, side in enumerate(sampled):
            distances = np.minimum.reduceat(distances, np.cumsum([0, *map(len, side[:-1])]), axis)
        # Distances below the samples' own accuracy count as equal, so that the earlier tensor wins.
        distances = np.maximum(distances, 1e-7)
        tables = (distances, rows, columns), (distances.T, columns, rows)
        for known, (table, indices, partners) in zip(best, tables, strict=True):
            for index, line in zip(indices, table, strict=True):
                offer = float(line.min()), partners[line.argmin()]
                known[index] = min(known.get(index, offer), offer)
        if len(near := np.flatnonzero(distances.min(1) < NEAR)):
            drift = float(np.median(first + distances.argmin(1)[near] - (start + near) * pace))
    offers = {(one, other, distance) for one, (distance, other) in best[0].items()}
    offers |= {(one, other, distance) for other, (distance, one) in best[1].items()}
    # Not only the very nearest: one side may have a tensor twice, in two layouts.
    return (it for it in sorted(offers) if it[2] <= 1.5 * min(best[0][it[0]][0], best[1][it[1]][0]))


@np.errstate(all="ignore")
def _are_correlated(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape[1] >= 32 and np.corrcoef(ours, theirs)[: len(ours), len(ours) :].max() > _CORRELATED


def by_parts(ours: Side, theirs: Side, anchors: Sequence[Pair], own: list[int], others: list[int]) -> list[Pair]:
    own, others = (
        [at for at in free if side.is_float(at) and side.has_content(at)]
        for side, free in ((ours, own), (theirs, others))
    )
    forth = _parts_within(ours, theirs, Order(it.ends for it in anchors), own, others, 0)
    back = _parts_within(theirs, ours, Order(it.ends[::-1] for it in anchors), others, own, 1)
    return [Pair(*it) for it in forth] + [Pair(one, other, both[::-1]) for other, one, both in back]


def _parts_within(
    narrow: Side, wide: Side, order: Order, own: list[int], others: list[int], margin: int
) -> Iterator[tuple[int, int, Views]]:
    failures = Counter[tuple[object, ...]]()
    for index in own:
        # After a bug nothing fits any more, in any layer.
        entry = narrow.entries[index]
        if failures[role := (re.sub(r"\d+", "", f"{entry.name} {entry.read_by}"), *entry.shape)] >= _MOST_FAILURES:
            continue
        expected, values, is_gradient = order.expected(index), narrow.values(index), entry.kind == "grad"
        middle = bisect_left(others, expected)
        around = others[max(middle - _WINDOW, 0) : middle + _WINDOW]
        larger = [at for at in around if wide.size(at) >= values.size + margin]
        fits = []
        for at in sorted(larger, key=lambda at: abs(at - expected))[:_NEIGHBOURS]:
            if not is_gradient and (index >= narrow.end or at >= wide.end):
                fit = views.nearest_cut(values, wide.values(at))
            else:  # the shard of a fused projection has some columns of each of several tensors
                are_of_weights = is_gradient or (entry.leaves_weights and wide.entries[at].leaves_weights)
                may_overlap = are_of_weights and narrow.lanes != wide.lanes
                fit = views.nearest_parts(values, wide.values(at), is_gradient, may_overlap)
            if fit and fit[0] < NEAR:
                fits.append((fit[0], at, fit[1]))
        failures[role] = 0 if fits else failures[role] + 1
        entire = sorted((fit for fit in fits if not fit[2][0].part), key=lambda fit: fit[:2])
        yield from ((index, at, both) for _, at, both in entire[:1] or fits)


def twins(
    ours: Side, theirs: Side, anchors: Sequence[Pair], own: Sequence[int], others: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """A bug may leave nothing of the content. A tensor is still known by its place, its size and its role."""
    order, by_size, is_one_plan = Order(it.ends for it in anchors), defaultdict(list), ours.plan == theirs.plan
    for other in others:
        by_size[theirs.size(other), theirs.is_float(other)].append(other)
    for one in own:
        free = by_size[ours.size(one), ours.is_float(one)]
        start = bisect_left(free, order.start(one))
        fitting = [
            (order.crossed(one, other), other)
            for other in free[start : start + _NEIGHBOURS]
            if (is_one_plan and one == other) or are_of_one_sort(ours, theirs, one, other)
        ]
        crossed, other = min(fitting, default=(REORDERED, 0))
        if crossed <= REORDERED // 2:
            del free[bisect_left(free, other)]
            yield one, other


def are_of_one_sort(ours: Side, theirs: Side, at: int, other_at: int) -> bool:
    one, other = ours.entries[at], theirs.entries[other_at]
    if have_one_role(one, other) and (ours.is_float(at) or (at, other_at) == (ours.tokens, theirs.tokens)):
        return True
    if (one.kind, one.module) != (other.kind, other.module):
        return False
    module = one.module or ""
    is_torchs = one.kind == "output" and module.startswith("torch.nn.") and ".container." not in module
    return is_torchs or (one.name, one.read_by) == (other.name, other.read_by)


def have_one_role(one: Entry, other: Entry) -> bool:
    return (one.leaves_weights and other.leaves_weights) or (one.enters_weights and other.enters_weights)


def _of_results(ours: Side, theirs: Side, pairs: Sequence[Pair]) -> Iterator[Pair]:
    """What the two models return must agree, whatever its content, and with each element at its own index."""
    keys = [{key: at for at in side.results for key in side.entries[at].returned_as} for side in (ours, theirs)]
    given = {(keys[0][key], keys[1][key]) for key in keys[0]} if keys[0].keys() == keys[1].keys() else set()
    if any(ours.size(one) != theirs.size(other) for one, other in given):
        given = set()
    likely = {it.ends for it in pairs if it.is_near}
    known = {one for one, _ in likely}, {other for _, other in likely}
    results = set(ours.results), set(theirs.results)
    likely = {(one, other) for one, other in likely if one in results[0] and other in results[1]}
    rest = sorted(results[0] - {it[0] for it in likely}), sorted(results[1] - {it[1] for it in likely})
    offers = []
    last = product(ours.results[-REORDERED:], theirs.results[-REORDERED:])
    for one, other in given or likely.union(product(rest[0][-_WINDOW:], rest[1][-_WINDOW:]), last):
        if not (is_cut := ours.size(one) != theirs.size(other)):
            fit = nearest_views(ours, theirs, one, other, keeps_axes=True)
        elif min(ours.size(one), theirs.size(other)) > 1:  # a loss is no part of the logits
            fit = views.either_within(views.nearest_cut, ours.values(one), theirs.values(other))
        else:
            continue
        if fit and (not is_cut or fit[0] < NEAR or not (one in known[0] or other in known[1])):
            offers.append((fit[0] >= NEAR, is_cut, fit[0], one, other, fit[1]))
    taken = set[int](), set[int]()
    for is_far, _, _, one, other, both in sorted(offers, key=lambda offer: offer[:5]):
        if given or (one not in taken[0] and other not in taken[1]):
            taken[0].add(one)
            taken[1].add(other)
            yield Pair(one, other, both, Ground.DEMANDED, not is_far)


def is_transposed(ours: Side, theirs: Side, pair: Pair) -> bool:
    shapes = [entry.shape for entry in pair.entries(ours, theirs)]
    return not all(view.keeps_order(shape) for view, shape in zip(pair.views, shapes, strict=True))


def _in_one_layout(ours: Side, theirs: Side, pairs: list[Pair]) -> list[Pair]:
    """Where two axes have one length, no shape shows that they were exchanged. Another layout shows in more tensors."""
    turned = [is_transposed(ours, theirs, pair) for pair in pairs]
    for place, pair in enumerate(pairs):
        shapes = [entry.shape for entry in pair.entries(ours, theirs)]
        is_known = pair.ground in (Ground.NAME, Ground.DEMANDED)
        if is_known and turned[place] and shapes[0] == shapes[1] and sum(turned[max(place - 1, 0) : place + 2]) == 1:
            pairs[place] = Pair(pair.ours, pair.theirs, views.plain_views(*shapes), pair.ground, is_near=False)
    return pairs


def mapped(ours: Side, theirs: Side, pattern: str, replacement: str) -> Iterator[Pair]:
    taken = set[int]()
    for name, one in ours.names():
        try:
            match = re.fullmatch(pattern, name)
            others = theirs.by_name.get(match.expand(replacement), []) if match else []
        except (re.error, IndexError) as error:
            raise IncomparableError(f"--map {pattern}={replacement} is no valid pattern: {error}.") from None
        for other in others:
            is_alike = ours.is_gradient(one) == theirs.is_gradient(other)
            if is_alike and other not in taken and theirs.size(other) == ours.size(one):
                taken.add(other)
                yield whole(ours, theirs, one, other, Ground.DEMANDED)
                break
