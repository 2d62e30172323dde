"""Decide which passes of two taps are held against each other, and account for the tokens and tensors that are not."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.errors import listed
from accuracy_kit.parity.excerpts.cutting import Cells, Cut, chief_result, cut
from accuracy_kit.parity.excerpts.rows import Grid, Match, matches_of
from accuracy_kit.parity.judging import Walk
from accuracy_kit.parity.sides import is_named, sides_of
from accuracy_kit.parity.taps import Given, Precision, Tap

_MOST_TRIED, _MOST_TOLD = 16, 4


class Passes(NamedTuple):
    """One call of each model, on all ranks."""

    run: Tap
    reference: Tap
    calls: tuple[int, int]
    is_moved: bool = False
    """Whether padding has put a sample at other columns."""


@dataclass
class Plan:
    passes: list[Passes]
    coverage: Coverage
    matches: list[Match] = field(default_factory=list)
    """There are none where the calls are compared whole."""

    @property
    def places(self) -> list[str]:
        lines = [
            " with ".join(
                f"row {row}{'' if len(columns) == 1 and match.is_whole else f', {_span(columns)}'} of {side}"
                for row, columns, side in zip(match.rows, match.columns, "AB", strict=True)
            )
            for match in self.matches[:_MOST_TOLD]
        ]
        return lines + [f"and {len(self.matches) - _MOST_TOLD:,} more rows"] * (len(self.matches) > _MOST_TOLD)


def _span(columns: np.ndarray) -> str:
    return f"positions {columns[0]} to {columns[-1]}" if len(columns) > 1 else f"position {columns[0]}"


def call_names(tap: Tap) -> list[str]:
    """What --ignore may call the later calls."""
    return [f"call:{number}" for number in range(1, tap.contents.calls)]


def plan_of(run: Tap, reference: Tap, ignore: Sequence[str], precision: Precision) -> Plan:
    coverage = Coverage()
    calls = [_calls(tap, ignore) for tap in (run, reference)]
    asked = (tap.contents.calls - len(own) for tap, own in zip((run, reference), calls, strict=True))
    coverage.omit(Ground.asked, "later calls, from the first that --ignore names", *asked)
    for tap, own in zip((run, reference), calls, strict=True):
        if any(rank.contents.calls < len(own) for rank in tap.later_ranks.values()):
            coverage.doubt(f"not all ranks of {tap.path} made each decode call", "Pass --ignore 'call:*'")
    alike = len(list(itertools.takewhile(lambda both: _are_alike(*both), zip(*calls, strict=False))))
    if alike < min(map(len, calls)) and (grids := _grids(calls)) and (options := matches_of(*grids)):
        matches = _best(options, calls, grids, ignore, precision)
        if len(grids[0].ids) != len(grids[1].ids) or len({it.rows[1] for it in matches}) == len(matches):
            passes = list(_cut_passes(calls, grids, matches))
            if passes and all(it.run.entries and it.reference.entries for it in passes):
                _book(coverage, calls, grids, matches, passes, ignore)
                return Plan(passes, coverage, matches)
    alike = max(alike, 1)
    if all(left := [len(own) - alike for own in calls]):
        coverage.doubt(
            f"from call {alike} on, the two models decoded other tokens",
            f"Feed both the same ones, or leave those calls out with --ignore call:{alike}",
        )
    else:
        coverage.omit(Ground.not_held, "later calls that the other side did not make", *left)
    return Plan([Passes(calls[0][at], calls[1][at], (at, at)) for at in range(alike)], coverage)


def _calls(tap: Tap, ignore: Sequence[str]) -> list[Tap]:
    """Each with its own later ranks."""
    count = 1 + len(list(itertools.takewhile(lambda name: not is_named([name], ignore), call_names(tap))))
    return [tap] + [
        replace(
            tap.later_calls[at],
            later_ranks={rank: it.later_calls[at] for rank, it in tap.later_ranks.items() if at < len(it.later_calls)},
        )
        for at in range(count - 1)
    ]


def _are_alike(one: Tap, other: Tap) -> bool:
    """Whether two calls are of the same tokens, also where one model is given them in another form."""
    ours, theirs = one.contents.given, other.contents.given
    if ours is None or theirs is None:
        return True
    if np.shape(ours.ids) == np.shape(theirs.ids):
        return ours.ids == theirs.ids
    return np.array_equal(_looked_up(one, ours), _looked_up(other, theirs))


def _looked_up(call: Tap, given: Given) -> np.ndarray:
    """The tokens as the weights got them, in any order. A model may cut off the last, which is only a label."""
    inputs = [at for at, it in enumerate(call.entries) if it.enters_weights]
    tokens = (at for at in inputs if "int" in call.entries[at].dtype and np.isin(call.values(at), given.ids).all())
    at = next(tokens, inputs[0] if inputs else None)
    return np.empty(0) if at is None else np.sort(call.values(at), None)


def _grids(calls: Sequence[list[Tap]]) -> list[Grid]:
    """None where ranks split the samples, the positions or the layers."""
    grids = []
    for own in calls:
        given: list[Given] = [call.contents.given for call in own if call.contents.given]
        ranks = [(call, rank) for call in own for rank in call.later_ranks.values()]
        if len(given) < len(own) or any(rank.contents.given != call.contents.given for call, rank in ranks):
            return []
        grids.append(Grid(given))
    return grids


def _best(
    options: list[list[Match]],
    calls: Sequence[list[Tap]],
    grids: Sequence[Grid],
    ignore: Sequence[str],
    precision: Precision,
) -> list[Match]:
    """A token may occur in several places. The one that agrees is meant, or else the likeliest that agrees longest."""
    chosen: list[Match] = []
    taken = set[int]()
    other = int(len(grids[1].ids) >= len(grids[0].ids))
    for matches in options:
        matches.sort(key=lambda it: (not it.is_at_end, it.rows[other] in taken, it.rows[0] != it.rows[1]))
        scores = []
        for match in matches[:_MOST_TRIED] if len(matches) > 1 else ():
            *_, last = _cut_passes(calls, grids, [match])
            if not (last.run.entries and last.reference.entries):
                break
            walk = Walk(sides_of(last.run, ignore)[0], sides_of(last.reference, ignore)[0], [], precision)
            error = walk.first.distance.error if walk.first else 0
            is_likely = match.is_at_end, match.rows[other] not in taken
            scores.append((not walk.first, *is_likely, len(walk.up_to_first), -error))
            if not walk.first:
                break
        chosen.append(matches[scores.index(max(scores)) if scores else 0])
        taken.add(chosen[-1].rows[other])
    return chosen


def _cells(matches: Sequence[Match], place: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.repeat([it.rows[place] for it in matches], [len(it.columns[place]) for it in matches])
    return rows, np.concatenate([it.columns[place] for it in matches])


def _cut_passes(calls: Sequence[list[Tap]], grids: Sequence[Grid], matches: Sequence[Match]) -> Iterator[Passes]:
    """Each decode call is judged alone, so that a long prefill cannot dilute its error."""
    both = [_cells(matches, place) for place in (0, 1)]
    numbers = np.stack([grid.calls_of(columns) for grid, (_, columns) in zip(grids, both, strict=True)], 1)
    is_whole = all(it.is_whole for it in matches) and not any(grid.decodes_on for grid in grids)
    is_moved = any(grid.is_real[it.rows[at]].argmax() for it in matches for at, grid in enumerate(grids))
    is_moved |= any(not it.is_unseen_before and it.columns[0][0] != it.columns[1][0] for it in matches)
    for pair in np.unique(numbers, axis=0).tolist():
        cells = [
            Cells(rows, columns - grid.starts[at], len(grid.ids), grid.starts[at + 1] - grid.starts[at])
            for grid, (rows, columns), at in zip(grids, both, pair, strict=True)
        ]
        cells = [own.where((numbers == pair).all(1)) for own in cells]
        firsts = [own[at] for own, at in zip(calls, pair, strict=True)]
        cuts = cut(firsts, cells, is_whole)
        for place, first in enumerate(firsts):
            for rank, later in first.later_ranks.items():
                ranks = (firsts[0], later) if place else (later, firsts[1])
                cuts[place].later_ranks[rank] = cut(ranks, cells, is_whole)[place]
        yield Passes(cuts[0], cuts[1], (pair[0], pair[1]), is_moved)


def _book(
    coverage: Coverage,
    calls: Sequence[list[Tap]],
    grids: Sequence[Grid],
    matches: Sequence[Match],
    passes: Sequence[Passes],
    ignore: Sequence[str],
) -> None:
    compared = [len(np.unique(np.stack(_cells(matches, place)), axis=1).T) for place in (0, 1)]
    lacking = [grid.is_real.sum() - count for grid, count in zip(grids, compared, strict=True)]
    has_gradients = (any(it.is_gradient for it in sides_of(own[0], ignore)[0].wanted) for own in calls)
    if not any(lacking) and all(has_gradients):
        remedy = "Give both models the same batch, or pass --ignore 'grad:*'"
        coverage.doubt("the gradients of samples in another order or with other padding are not compared", remedy)
    for place, (own, grid) in enumerate(zip(calls, grids, strict=True)):
        cuts = [side for it in passes if isinstance(side := (it.run, it.reference)[place], Cut)]
        kept = {call.entries[at] for side in cuts for call, at, *_ in side.sources}
        used = [own[at] for at in sorted({it.calls[place] for it in passes})]
        left = [entry for call in used for entry in call.entries if entry not in kept]
        gradients = sum(it.kind == "grad" for it in left)
        for ground, what, count in (
            (Ground.not_held, "tokens in rows or at positions that the other side lacks", lacking[place]),
            (Ground.incidental, "tokens that the mask calls padding", (~grid.is_real).sum()),
            (Ground.not_held, "gradients, which are sums over other tokens", gradients),
            (Ground.not_held, "indices, and tensors with no line for each shared token", len(left) - gradients),
        ):
            coverage.omit(ground, what, *((0, int(count)) if place else (int(count), 0)))
        names = {it.name or own[0].contents.model for it in own[0].entries if it.is_result}
        if kept.isdisjoint(map(chief_result, used)) and not is_named(names, ignore):
            coverage.doubt(
                f"what the model of {own[0].path} returns cannot be cut to the tokens that both sides have",
                f"Have it return a value for each token, or leave {listed(sorted(names))} out with --ignore",
            )
