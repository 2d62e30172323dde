"""Find the tensors of two taps that stand for the same thing, by their content and their order."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from accuracy_kit.compare.parity import views
from accuracy_kit.compare.parity.views import NEAR, Views
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.taps import Entry, Tap

REORDERED = 4
"""How far the order of two implementations may differ, as it does among query, key and value."""
_NEIGHBOURS, _LEAST_SIZE, _CORRELATED = 12, 4, 0.7


class Ground(Enum):
    """Why two tensors are partners."""

    CONTENT = auto()
    PLACE = auto()
    DEMANDED = auto()


@dataclass(frozen=True)
class Pair:
    ours: int
    theirs: int
    views: Views
    ground: Ground = Ground.CONTENT
    is_near: bool = True

    @property
    def is_partial(self) -> bool:
        return any(view.part for view in self.views)


class Side:
    """The floating-point tensors of a tap that are to be compared."""

    def __init__(self, tap: Tap, ignore: Sequence[str]) -> None:
        self.tap, self.entries = tap, tap.entries
        floats = [at for at, entry in enumerate(self.entries) if "float" in entry.dtype or "complex" in entry.dtype]
        self.ignored = [at for at in floats if any(fnmatch.fnmatchcase(tap.name_of(at), glob) for glob in ignore)]
        self.kept = [at for at in floats if at not in self.ignored and self.size(at)]
        self.outputs = [at for at in self.kept if self.entries[at].kind != "grad"]
        self.gradients = [at for at in self.kept if self.entries[at].kind == "grad"]
        self.samples = {at: views.samples(tap.values(at)) for at in self.kept}
        self.results = [at for at in self.outputs if self.entries[at].is_result]
        self.landmarks = [at for at in self.outputs if self.entries[at].leaves_weights] or self.results
        self.end = self.landmarks[-1] if self.landmarks else len(self.entries)
        """Where the outputs begin that no later weight could show to be out of order."""

    def size(self, index: int) -> int:
        return int(np.prod(self.entries[index].shape))

    def has_content(self, index: int) -> bool:
        """A constant is near any other of its value."""
        return self.size(index) >= _LEAST_SIZE and bool(np.ptp(self.samples[index]))


def pairs_of(ours: Side, theirs: Side, mapping: Sequence[tuple[str, str]]) -> list[Pair]:
    """In the order of our tensors. One tensor may have several partners, as a fused projection does."""
    demanded = list(_mapped(ours, theirs, mapping))
    found: list[Pair] = []
    for indices in ((ours.outputs, theirs.outputs), (ours.gradients, theirs.gradients)):
        free = _without(demanded, *indices)
        whole = _by_content(ours, theirs, *free)
        near = [pair for pair in whole if pair.is_near]
        near += _by_parts(ours, theirs, near, *_without(near, *free))
        far = [pair for pair in whole if not pair.is_near and _fits_among(pair.ours, pair.theirs, near)]
        taken = {pair.ours for pair in near}, {pair.theirs for pair in near}
        found += near + [pair for pair in far if pair.ours not in taken[0] and pair.theirs not in taken[1]]
    found += demanded
    if max(side.tap.contents.ranks for side in (ours, theirs)) == 1:  # a shard may have another tensor's size
        found += _by_place(ours, theirs, found)
    found = [pair for pair in found if not _is_shuffled_gradient(ours, theirs, pair, found)]
    found += _of_the_same_weights(ours, theirs, found)
    # By content alone, a gradient whose rows are in a wrong order would pass for other columns of the fused one.
    fused = _of_fused_weights(ours, theirs, [it for it in found if not (it.is_partial and it.ours in ours.gradients)])
    found = _replaced(found, fused)
    return sorted(_replaced(found, list(_of_results(ours, theirs))), key=lambda pair: (pair.ours, pair.theirs))


def _replaced(pairs: Sequence[Pair], better: list[Pair]) -> list[Pair]:
    taken = {(pair.ours, pair.theirs) for pair in better}
    return [pair for pair in pairs if (pair.ours, pair.theirs) not in taken] + better


def _without(pairs: Sequence[Pair], ours: Sequence[int], theirs: Sequence[int]) -> tuple[list[int], list[int]]:
    return sorted(set(ours) - {pair.ours for pair in pairs}), sorted(set(theirs) - {pair.theirs for pair in pairs})


def _whole(ours: Side, theirs: Side, one: int, other: int, ground: Ground, is_near: bool = False) -> Pair:
    return Pair(one, other, views.nearest_whole_views(ours.tap.values(one), theirs.tap.values(other)), ground, is_near)


def _by_content(ours: Side, theirs: Side, own: Sequence[int], others: Sequence[int]) -> list[Pair]:
    by_size: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for place, (side, indices) in enumerate(((ours, own), (theirs, others))):
        for index in filter(side.has_content, indices):
            by_size[side.size(index)][place].append(index)
    found = []
    for one, other in filter(all, by_size.values()):
        distances = _nearest_views([ours.samples[at] for at in one], [theirs.samples[at] for at in other])
        best = {(row, int(column)) for row, column in enumerate(distances.argmin(1))}
        best |= {(int(row), column) for column, row in enumerate(distances.argmin(0))}
        for row, column in best:
            # Not only the very nearest: one side may have a tensor twice, in two layouts.
            if distances[row, column] <= 1.5 * min(distances[row].min(), distances[:, column].min()):
                is_near = distances[row, column] < NEAR
                if is_near or _are_correlated(ours.samples[one[row]], theirs.samples[other[column]]):
                    found.append(_whole(ours, theirs, one[row], other[column], Ground.CONTENT, is_near))
    return found


def _nearest_views(ours: list[np.ndarray], theirs: list[np.ndarray]) -> np.ndarray:
    """Distances below the samples' own accuracy count as equal, so that the earlier tensor wins."""
    all_theirs, starts = np.concatenate(theirs), np.cumsum([0, *map(len, theirs[:-1])])
    nearest = [np.minimum.reduceat(views.apart(one, all_theirs).min(0), starts) for one in ours]
    return np.maximum(np.stack(nearest), 1e-7)


@np.errstate(all="ignore")
def _are_correlated(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape[1] >= 32 and np.corrcoef(ours, theirs)[: len(ours), len(ours) :].max() > _CORRELATED


def _fits_among(one: int, other: int, anchors: Sequence[Pair]) -> bool:
    return sum((pair.ours - one) * (pair.theirs - other) < 0 for pair in anchors) <= REORDERED


def _by_parts(ours: Side, theirs: Side, anchors: Sequence[Pair], own: list[int], others: list[int]) -> list[Pair]:
    own, others = list(filter(ours.has_content, own)), list(filter(theirs.has_content, others))
    found = []
    directions = (True, ours, theirs, own, others), (False, theirs, ours, others, own)
    for is_ours, narrow, wide, indices, candidates in directions:
        places = sorted((pair.ours, pair.theirs) if is_ours else (pair.theirs, pair.ours) for pair in anchors)
        xs, ys = zip((-1, -1), *places, (len(narrow.entries), len(wide.entries)), strict=True)
        for index in indices:
            expected = np.interp(index, xs, ys)
            larger = [at for at in candidates if wide.size(at) >= narrow.size(index) + (not is_ours)]
            is_gradient, fits = narrow.entries[index].kind == "grad", []
            for at in sorted(larger, key=lambda at: abs(at - expected))[:_NEIGHBOURS]:
                is_cut = not is_gradient and (index >= narrow.end or at >= wide.end)
                if fit := views.nearest_parts(narrow.tap.values(index), wide.tap.values(at), is_gradient, is_cut):
                    fits.append((fit[0], at, fit[1]))
            if fits:
                _, at, both = min(fits, key=lambda fit: fit[:2])
                found.append(Pair(index, at, both) if is_ours else Pair(at, index, (both[1], both[0])))
    return found


def _by_place(ours: Side, theirs: Side, pairs: Sequence[Pair]) -> list[Pair]:
    """A bug may leave nothing of the content. What enters or leaves weights is still known by its place and size."""
    anchors = [pair for pair in pairs if pair.is_near and ours.entries[pair.ours].kind != "grad"]
    own, others = _without(pairs, ours.outputs, theirs.outputs)
    found = []
    for one in own if anchors else ():
        fitting = [
            (sum((pair.ours - one) * (pair.theirs - other) < 0 for pair in anchors), other)
            for other in others
            if ours.size(one) == theirs.size(other) and have_one_role(ours.entries[one], theirs.entries[other])
        ]
        crossed, other = min(fitting, default=(REORDERED + 1, 0))
        if crossed <= REORDERED // 2:
            others.remove(other)
            found.append(_whole(ours, theirs, one, other, Ground.PLACE))
    return found


def have_one_role(one: Entry, other: Entry) -> bool:
    return (one.leaves_weights and other.leaves_weights) or (one.enters_weights and other.enters_weights)


def _of_the_same_weights(ours: Side, theirs: Side, pairs: Sequence[Pair]) -> Iterator[Pair]:
    """Where two modules give the same output, their gradients belong together, however far apart they are."""
    own, others = (defaultdict[str, list[int]](list) for _ in range(2))
    unpaired = _without(pairs, ours.gradients, theirs.gradients)
    for side, free, by_module in zip((ours, theirs), unpaired, (own, others), strict=True):
        for index in free:
            by_module[owner_of(side.entries[index])].append(index)
    modules = [
        (ours.entries[pair.ours].name, theirs.entries[pair.theirs].name)
        for pair in pairs
        if pair.ground != Ground.PLACE and not pair.is_partial and ours.entries[pair.ours].kind == "output"
    ]
    for name, other_name in dict.fromkeys([*modules, ("input", "input"), ("", "")]):
        for one in own.pop(name, []):
            fitting = [other for other in others[other_name] if theirs.size(other) == ours.size(one)]
            if fitting:
                last = ours.entries[one].name.rpartition(".")[2]
                other = next((at for at in fitting if theirs.entries[at].name.endswith(last)), fitting[0])
                others[other_name].remove(other)
                yield _whole(ours, theirs, one, other, Ground.DEMANDED)


def _reads_a_part(ours: Side, output: int, pairs: Sequence[Pair]) -> bool:
    return any(
        pair.is_partial and ours.entries[pair.ours].enters_weights and 0 < output - pair.ours <= REORDERED
        for pair in pairs
    )


def _is_shuffled_gradient(ours: Side, theirs: Side, pair: Pair, pairs: Sequence[Pair]) -> bool:
    """Only a module whose input or output is in another order may have its gradient so."""
    entry = ours.entries[pair.ours]
    if entry.kind != "grad" or not pair.is_partial or ours.size(pair.ours) != theirs.size(pair.theirs):
        return False
    own = [it for it in pairs if ours.entries[it.ours].name == owner_of(entry)]
    return bool(own) and not any(it.is_partial or _reads_a_part(ours, it.ours, pairs) for it in own)


def _of_fused_weights(ours: Side, theirs: Side, pairs: Sequence[Pair]) -> list[Pair]:
    """A module that gives some columns of another's output has the same columns of its gradients."""
    found, sides, unpaired = [], (ours, theirs), _without(pairs, ours.gradients, theirs.gradients)
    for pair in pairs:
        if not pair.is_partial or _reads_a_part(ours, pair.ours, pairs):
            continue
        wide = int(bool(pair.views[1].part))
        whole, part = (sides[at].entries[(pair.ours, pair.theirs)[at]] for at in (wide, 1 - wide))
        if not (whole.kind == part.kind == "output"):
            continue
        for one in (at for at in unpaired[1 - wide] if owner_of(sides[1 - wide].entries[at]) == part.name):
            for other in (at for at in sides[wide].gradients if owner_of(sides[wide].entries[at]) == whole.name):
                tensors = sides[1 - wide].tap.values(one), sides[wide].tap.values(other)
                if both := views.same_columns(*tensors, whole.shape[-1], pair.views[wide].part[-1]):
                    places = (one, other, both) if wide else (other, one, (both[1], both[0]))
                    found.append(Pair(*places, Ground.DEMANDED))
    return found


def owner_of(gradient: Entry) -> str:
    return gradient.name.rpartition(".")[0]


def _of_results(ours: Side, theirs: Side) -> Iterator[Pair]:
    """What the two models return must agree, whatever its content."""
    fitting = {
        (one, other): views.apart(ours.samples[one], theirs.samples[other]).min()
        for one in ours.results
        for other in theirs.results
        if ours.size(one) == theirs.size(other)
    }
    taken = set[int](), set[int]()
    for one, other in sorted(fitting, key=fitting.__getitem__):
        if one not in taken[0] and other not in taken[1]:
            taken[0].add(one)
            taken[1].add(other)
            yield _whole(ours, theirs, one, other, Ground.DEMANDED, fitting[one, other] < NEAR)


def _mapped(ours: Side, theirs: Side, mapping: Sequence[tuple[str, str]]) -> Iterator[Pair]:
    by_name = defaultdict(list)
    for other in theirs.kept:
        for name in _names(theirs.entries[other]):
            by_name[name].append(other)
    for pattern, replacement in mapping:
        found: list[Pair] = []
        for one in ours.kept:
            for name in _names(ours.entries[one]):
                try:
                    match = re.fullmatch(pattern, name)
                    others = by_name.get(match.expand(replacement), []) if match else []
                except (re.error, IndexError) as error:
                    raise IncomparableError(f"--map {pattern}={replacement} is no valid pattern: {error}.") from None
                taken = {pair.theirs for pair in found}
                fitting = (other for other in others if other not in taken and theirs.size(other) == ours.size(one))
                if (other := next(fitting, -1)) >= 0:
                    found.append(_whole(ours, theirs, one, other, Ground.DEMANDED))
        if not found:
            raise IncomparableError(
                f"--map {pattern}={replacement} gives no two tensors of one size. Check both names in the taps' "
                "tap.json files. Fused projections pair without a map."
            )
        yield from found


def _names(entry: Entry) -> list[str]:
    return entry.also if entry.kind == "input" else [entry.name, *entry.also]
