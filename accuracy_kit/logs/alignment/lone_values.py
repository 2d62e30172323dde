"""Account for what only one side of a comparison with a log has: metrics, steps, text and counters."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa

from accuracy_kit.compare.accounts import UNJUDGED, Sides
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.naming import ignore_flag, is_ignored
from accuracy_kit.compare.pairing import Row
from accuracy_kit.compare.scope import Scope
from accuracy_kit.logs.alignment import logs
from accuracy_kit.logs.metric_names import GRAD_NORM, RATE, SKIPPED, is_occasional
from accuracy_kit.logs.source import Curves
from accuracy_kit.logs.traits import traits_of
from accuracy_kit.records.schema import Record

_Booking = tuple[Ground, str] | None
"""Why a row is left out, or None if it stays, as a difference."""


class Ledger:
    """For the rows of one side that have no partner on the other."""

    def __init__(self, sides: Sides, place: int, scope: Scope, coverage: Coverage) -> None:
        self._side, self._other = sides[place], sides[1 - place]
        self._place, self._scope, self._coverage = place, scope, coverage
        self._traits = traits_of(self._other)
        self._is_alike = self._side.metadata.description == self._other.metadata.description
        self._steps = _logged_steps(self._other)
        self._has_step = set(self._steps)
        strides = [later - earlier for earlier, later in itertools.pairwise(self._steps)]
        self._interval = self._traits.logging.interval if self._traits.logging else max(strides, default=1)
        self._doubted: set[str] = set()

    def omit(self, ground: Ground, what: str, count: int) -> None:
        self._coverage.omit(ground, what, *((0, count) if self._place else (count, 0)))

    def without_metrics(self, rows: pa.Table, is_lone: np.ndarray) -> pa.Table:
        return self._without(rows, is_lone, self._of_metric)

    def without_steps(self, rows: pa.Table, is_lone: np.ndarray) -> pa.Table:
        return self._without(rows, is_lone, self._of_step)

    def _without(self, rows: pa.Table, is_lone: np.ndarray, booking: Callable[[Row], _Booking]) -> pa.Table:
        places, booked = np.flatnonzero(is_lone), defaultdict(list)
        for place, row in zip(places, rows.select(["step", "kind", "name"]).take(places).to_pylist(), strict=True):
            is_asked = row["kind"] not in (self._scope.only or [row["kind"]])
            booked[(Ground.asked, "--only") if is_asked else booking(row)].append(place)
        is_kept = np.ones(len(rows), bool)
        for reason, own in booked.items():
            if reason:
                self.omit(*reason, len(own))
                is_kept[own] = False
        return rows.filter(is_kept)

    def _of_metric(self, row: Row) -> _Booking:
        kind, name = metric = row["kind"], row["name"]
        if self._side.metadata.is_run:
            return Ground.not_held, "what a run records and the log does not show"
        if self._is_alike:
            return None
        if self._other.metadata.is_run:
            has_a_place = metric in (GRAD_NORM, RATE)
        else:
            globs = ["*"] if self._traits.metrics is None else self._traits.metrics
            has_a_place = kind in (self._traits.kinds or ()) and any(fnmatchcase(name, glob) for glob in globs)
        if not has_a_place or metric == SKIPPED:
            return Ground.not_held, f"metrics that {self._other.metadata.description} has no place for"
        return self._doubt(name, name, f"Log it on both sides, or leave it out with {ignore_flag(name)}")

    def _of_step(self, row: Row) -> _Booking:
        step, name, scope, traits = row["step"], row["name"], self._scope, self._traits
        of_run = self._side.metadata.is_run
        if row["kind"] == "lr" and scope.next_rate:
            return Ground.asked, "--next-rate"
        missing, ignoring = f"{name} for step {step}", f"Give whole logs, or leave it out with {ignore_flag(name)}"
        if self._other.metadata.is_run:
            if self._other.metadata.profile.get("record", {}).get("every", 1) > 1:
                return Ground.asked, "record.every"
            return self._doubt(name, missing, f"Leave it out with --steps, --from-step or {ignore_flag(name)}")
        is_due = step in self._has_step and not of_run and (self._is_alike or traits.logging)
        if is_due or not self._steps or (is_occasional(name) and not of_run):
            return self._doubt(name, missing, ignoring)
        first = self._steps[0]
        if step < first and first - (scope.from_step or 1) >= self._interval:
            return self._doubt("start", missing, f"If it was resumed, say so with --from-step {first}")
        if step > logs.reach(self._other):
            return self._doubt("end", missing, f"Compare the common steps with --steps {self._other.metadata.steps}")
        # The checks for gaps have held it to its sampling. Even strides alone may be lost lines.
        is_declared = traits.declares_end or traits.means or (traits.formats and not traits.logging)
        if of_run or is_declared:
            return Ground.not_held, "steps between those that the other side logs"
        if scope.log_every:
            return Ground.asked, "--log-every"
        return self._doubt("sampling", missing, f"If it is sampled, say so with --log-every {self._interval}")

    def _doubt(self, subject: str, what: str, remedy: str) -> _Booking:
        if subject not in self._doubted:
            self._doubted.add(subject)
            self._coverage.doubt(f"{self._other.path} has no {what}, which {self._side.path} has", remedy)
        return UNJUDGED


def _logged_steps(record: Record) -> list[int]:
    traits = traits_of(record)
    if not isinstance(record, Curves):
        return []
    points = zip(record.rows["step"].to_pylist(), record.rows["name"].to_pylist(), strict=True)
    if traits.logging:
        return sorted({step for step, name in points if name == traits.logging.leading})
    return sorted({step for step, name in points if not is_occasional(name)})


def check_the_rest(sides: Sides, scope: Scope, coverage: Coverage) -> None:
    """A log's text and counters have no rows. They may hold places and times, so a difference is only a doubt."""
    ours, theirs = (traits_of(side) for side in sides)
    if scope.only or not all(isinstance(side, Curves) and not side.metadata.unread for side in sides):
        return
    is_alike = sides[0].metadata.description == sides[1].metadata.description
    labels = {*ours.texts, *theirs.texts} if is_alike or ours.metrics is theirs.metrics is None else set()
    differing = [label for label in labels if ours.texts.get(label) != theirs.texts.get(label)]
    is_whole = not (scope.steps or scope.from_step or scope.shift)
    if is_alike and is_whole and _count_alike(*sides):
        labels = {*ours.counters, *theirs.counters}
        differing += [label for label in labels if ours.counters.get(label) != theirs.counters.get(label)]
    for label in sorted(differing):
        if not is_ignored(label, scope.ignore):
            what = f"{sides[0].path} and {sides[1].path} differ in their {label}"
            coverage.doubt(what, f"If that is no result, leave it out with {ignore_flag(label)}")


def _count_alike(one: Record, other: Record) -> bool:
    """Releases of one tool that round their losses otherwise round their epochs otherwise too."""
    formats = {traits_of(side).formats.get("loss") for side in (one, other)}
    return len(formats) == 1 and _logged_steps(one) == _logged_steps(other)
