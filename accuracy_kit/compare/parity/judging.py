"""Walk through the pairs of two taps, and find the first whose error rounding cannot explain."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from accuracy_kit.compare.parity import views
from accuracy_kit.compare.parity.pairing import REORDERED, Ground, Pair, Side, have_one_role, owner_of, pairs_of
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.records.taps import Precision, Tap, coarsest


class Rounding(NamedTuple):
    own: float
    """The error that one module may add."""
    gain: float
    """By how much it may multiply the error that it was given."""


_ROUNDING: dict[Precision, Rounding] = {
    "float64": Rounding(2.0**-48, 8),
    "float32": Rounding(2.0**-19, 8),
    "tf32": Rounding(2.0**-9, 3),
    "float16": Rounding(2.0**-9, 3),
    "bfloat16": Rounding(2.0**-7, 3),
}
_WIDEST = 0.5
_MOST_HEADS = 2
"""How many modules with weights one model may have after the other's end."""


@dataclass(frozen=True, eq=False)
class Judged:
    pair: Pair
    distance: views.Distance
    before: float
    """The largest error of the pairs that came earlier."""
    limit: float
    precision: Precision
    is_reordered: bool = False
    """Whether it has the reference's values in another order."""

    @property
    def is_beyond(self) -> bool:
        return self.distance.error > self.limit

    @property
    def is_scaled(self) -> bool:
        return self.is_beyond and self.distance.rest <= self.limit and abs(self.distance.factor - 1) > 0.05


@dataclass(frozen=True)
class Parity:
    ours: Side
    theirs: Side
    judged: list[Judged]
    healed: list[Judged]
    """Those that differ, although what follows them agrees. They are taken for different things."""
    first: Judged | None

    @property
    def unmatched(self) -> tuple[list[int], list[int]]:
        ours, theirs = {item.pair.ours for item in self.judged}, {item.pair.theirs for item in self.judged}
        return [at for at in self.ours.kept if at not in ours], [at for at in self.theirs.kept if at not in theirs]

    @property
    def up_to_first(self) -> list[Judged]:
        return self.judged[: self.judged.index(self.first) + 1] if self.first else self.judged

    @property
    def verdict(self) -> str:
        if self.first:
            return "diverged"
        return "within_noise" if any(self.unmatched) or any(it.distance.error for it in self.judged) else "identical"

    def is_gradient(self, item: Judged) -> bool:
        return self.ours.entries[item.pair.ours].kind == "grad"


def parity(
    run: Tap,
    reference: Tap,
    mapping: Sequence[tuple[str, str]] = (),
    ignore: Sequence[str] = (),
    precision: Precision = "float64",
) -> Parity:
    """Raises IncomparableError when there can be no verdict."""
    ours, theirs = Side(run, ignore), Side(reference, ignore)
    pairs = pairs_of(ours, theirs, mapping)
    walk = _Walk(ours, theirs, pairs, precision)
    healed = []
    while True:
        judged = list(walk.judged())
        place = next((place for place, item in enumerate(judged) if item.is_beyond), None)
        if place is None or not _heals(ours, theirs, judged, place):
            break
        healed.append(judged[place])
        del walk.pairs[place]
    result = Parity(ours, theirs, judged, healed, None if place is None else judged[place])
    _require_enough(result)
    return result


class _Walk:
    def __init__(self, ours: Side, theirs: Side, pairs: list[Pair], precision: Precision) -> None:
        self._ours, self._theirs, self._precision = ours, theirs, precision
        # A bias may have a gradient that is nothing but rounding. Its module's weight says how large that can be.
        self._sizes = defaultdict[str, float](float)
        for index in theirs.gradients:
            owner, size = owner_of(theirs.entries[index]), views.root_mean_square(theirs.tap.values(index))
            self._sizes[owner] = max(self._sizes[owner], size if owner and math.isfinite(size) else 0)
        self.pairs = [(pair, self._distance(pair)) for pair in pairs]
        self._sorted: dict[tuple[int, int], float] = {}

    def _values(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        one, other = pair.views
        return one.of(self._ours.tap.values(pair.ours)), other.of(self._theirs.tap.values(pair.theirs))

    def _distance(self, pair: Pair) -> views.Distance:
        entry = self._theirs.entries[pair.theirs]
        return views.distance(*self._values(pair), self._sizes[owner_of(entry)] if entry.kind == "grad" else 0)

    def _error_when_sorted(self, pair: Pair) -> float:
        if (pair.ours, pair.theirs) not in self._sorted:
            ours, theirs = (np.sort(side, axis=None) for side in self._values(pair))
            self._sorted[pair.ours, pair.theirs] = views.distance(ours, theirs).error
        return self._sorted[pair.ours, pair.theirs]

    def judged(self) -> Iterator[Judged]:
        before, tipped, is_sound, reached = 0.0, 0.0, True, (-1, -1)
        for pair, distance in self.pairs:
            sides = (self._ours, reached[0], pair.ours), (self._theirs, reached[1], pair.theirs)
            since = [side.entries[at] for side, start, end in sides for at in (*range(start + 1, end), end)]
            is_gradient = self._ours.entries[pair.ours].kind == "grad"
            since += [*self._ours.entries, *self._theirs.entries] if is_gradient else []
            precision = coarsest(self._precision, *(entry.precision for entry in since))
            own, gain = _ROUNDING[precision]
            # Modules that found no partner have rounded too.
            skipped = max(sum(start < at < end for at in side.landmarks) for side, start, end in sides)
            limit = own * math.sqrt(1 + skipped) + gain * max(before, math.sqrt(tipped) * is_gradient)
            is_first = is_sound and distance.error > limit
            # Rounding passes through a sort far weaker than it is, and so does a small bug.
            is_reordered = is_first and self._error_when_sorted(pair) <= min(limit, distance.error / 50)
            yield Judged(pair, distance, before, limit, precision, is_reordered)
            is_sound &= not is_first
            before, reached = max(before, distance.error), (pair.ours, max(reached[1], pair.theirs))
            tipped = max(tipped, distance.tipped * (not is_gradient))


def _heals(ours: Side, theirs: Side, judged: Sequence[Judged], place: int) -> bool:
    """Two implementations cut their work differently: one scales in a module, and the other after it."""

    def is_firm(item: Judged) -> bool:
        return item.pair.ground == Ground.DEMANDED or have_one_role(
            ours.entries[item.pair.ours], theirs.entries[item.pair.theirs]
        )

    item = judged[place]
    is_guess = item.pair.ground == Ground.PLACE
    if item.pair.ground == Ground.DEMANDED or ours.entries[item.pair.ours].kind == "grad":
        return False
    if is_firm(item) and not (is_guess or item.is_scaled or item.is_reordered):
        return False
    later = [it for it in judged[place + 1 :] if is_firm(it) and it.pair.ground != Ground.PLACE]
    later = [it for it in later if ours.entries[it.pair.ours].kind != "grad"][: REORDERED if is_guess else 1]
    return bool(later) and all(it.distance.error <= 2 * item.limit for it in later)


def _require_enough(result: Parity) -> None:
    sides, first = (result.ours, result.theirs), result.first
    sound = result.up_to_first
    if first and len(sound) == 1 and not first.pair.is_near and first.pair.ground != Ground.CONTENT:
        sound = []
    paired = {item.pair.ours for item in sound}, {item.pair.theirs for item in sound}
    if first or not sound:
        _require_same_inputs(*sides)
    ends = (first.pair.ours, first.pair.theirs) if first else (math.inf, math.inf)
    wanted = [[at for at in side.landmarks if at <= end] for side, end in zip(sides, ends, strict=True)]
    counts = [(len(found.intersection(own)), len(own)) for found, own in zip(paired, wanted, strict=True)]
    shares = sorted((found + 1) / (total + 1) if first else found / max(total, 1) for found, total in counts)
    if not sound or shares[1] < 1 / 2 or shares[0] < 1 / 8:
        told = " and ".join(
            f"{len(found.intersection(side.landmarks))} of {len(side.landmarks)} in {side.tap.path}"
            for side, found in zip(sides, paired, strict=True)
        )
        raise IncomparableError(
            f"too few pairs: of the outputs of modules with weights, {told} have a partner. Give both models the same "
            "weights and the same input, and turn dropout off. Modules under torch.compile are not seen, so set "
            "TORCH_COMPILE_DISABLE=1 for those."
        )
    if not first:
        _require_both_ends(result, paired)
        _require_the_same_gradients(result)


def _require_both_ends(result: Parity, paired: tuple[set[int], set[int]]) -> None:
    sides = result.ours, result.theirs
    lasts = [max(found.intersection(side.outputs), default=-1) for side, found in zip(sides, paired, strict=True)]
    tails = [[at for at in side.landmarks if at > last] for side, last in zip(sides, lasts, strict=True)]
    if all(tails) or max(map(len, tails)) > _MOST_HEADS:
        side, tail = max(zip(sides, tails, strict=True), key=lambda item: len(item[1]))
        raise IncomparableError(
            f"nothing has a partner from {side.tap.name_of(tail[0])} to the end of {side.tap.path}, so an error there "
            "would go unseen. Tap the same part of both models, or leave the rest out with --ignore."
        )
    if wide := next((item for item in result.judged if item.limit > _WIDEST), None):
        raise IncomparableError(
            f"by {result.ours.tap.name_of(wide.pair.ours)}, rounding could explain an error of {wide.limit:.0%}, "
            "so it cannot be told from a bug. Tap both models in a finer precision, or with another batch."
        )


def _require_the_same_gradients(result: Parity) -> None:
    """A frozen weight, or a backward pass that is cut off, leaves all the other gradients as they were."""
    sides = result.ours, result.theirs
    if not all(side.gradients and side.tap.contents.ranks == 1 for side in sides):
        return
    outputs = [(result.ours.entries[it.pair.ours], result.theirs.entries[it.pair.theirs]) for it in result.judged]
    modules = [("", ""), *((one.name, other.name) for one, other in outputs if one.kind == other.kind == "output")]
    lone = [
        [side.entries[at] for at in unmatched if side.entries[at].kind == "grad"]
        for side, unmatched in zip(sides, result.unmatched, strict=True)
    ]
    for place, (side, other) in enumerate((sides, sides[::-1])):
        # Where both modules have a gradient left over, it may be the same one in an arrangement that is not known.
        others = set(map(owner_of, lone[1 - place]))
        owners = {names[place] for names in modules} - {names[place] for names in modules if names[1 - place] in others}
        if names := [entry.name for entry in lone[place] if owner_of(entry) in owners]:
            raise IncomparableError(
                f"the outputs agree, but {other.tap.path} has no gradient for what {side.tap.path} calls "
                f"{listed(names)}. Look there for a frozen or missing weight, or for a `detach` after it. If that is "
                "intended, leave these out with --ignore."
            )


def _require_same_inputs(ours: Side, theirs: Side) -> None:
    """Tokens are looked up in a table, so other ones would look like a wrong table."""
    given = [
        [
            np.sort(side.tap.values(at), axis=None).tolist()
            for at, entry in enumerate(side.entries)
            if entry.enters_weights and "int" in entry.dtype
        ]
        for side in (ours, theirs)
    ]
    if all(given) and given[0][0] not in given[1] and given[1][0] not in given[0]:
        raise IncomparableError(
            f"{ours.tap.path} and {theirs.tap.path} were given other tokens. Feed both models the same batch."
        )
