"""Settle what a log leaves open: which steps its lines are, and whether its losses are means.

Each is settled by a flag or by a fixed rule, never by trying what matches. Where only another reading would match,
there is no verdict, and the message names the flag for that reading.
"""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.accounts import Sides
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.naming import ignore_flag
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.logs.metric_names import LOSS, RATE, Metric, is_occasional, kind_of
from accuracy_kit.logs.precision import places
from accuracy_kit.logs.source import Curves
from accuracy_kit.logs.traits import Logging, means_at, traits_of
from accuracy_kit.records import limits
from accuracy_kit.records.schema import SCHEMA, Record

_HALF_A_FOURTH_DIGIT = 5e-4  # Trainer prints four digits, and drops trailing zeros
_SUMS_ROUNDING = 1e-6  # it adds in FP32 between lines, so its total depends on logging_steps

Agreement = Callable[[Sides, Metric], bool | None]
"""Whether the two sides agree on a metric at all the steps that they share, or None if those are too few to tell."""


def require_log_for_flags(sides: Sides, scope: Scope) -> None:
    logs = [log for side in sides if (log := traits_of(side).logging)]
    has_run = any(side.metadata.is_run for side in sides)
    if scope.micro_batches and all(side.knows_its_steps for side in sides):
        raise IncomparableError("--micro-batches applies to alignment logs, and neither side is one. Drop it.")
    for flag, is_given, applies, needed in (
        ("--shift", scope.shift, _movable(sides) is not None, "a log that does not say how it counts its steps"),
        ("--log-every", scope.log_every, any(isinstance(side, Curves) for side in sides), "a log of metrics"),
        ("--averaged", scope.averaged, any(log.averages is None for log in logs), "a log whose losses may be means"),
        ("--next-rate", scope.next_rate, logs, "a log of metrics"),
        ("--step-loss", scope.step_loss, logs and has_run, "a run against a log of metrics"),
    ):
        if is_given and not applies:
            raise IncomparableError(f"{flag} is for {needed}, which is not what is compared here. Drop it.")


def settled(sides: Sides, scope: Scope) -> tuple[Sides, list[str]]:
    """Return the sides with the steps and means on which they are compared, and notes that say how."""
    notes: list[str] = []
    run, reference = (_with_interval(_as_renamed(side, scope), scope, notes) for side in sides)
    sides = _paired_in_order(run, reference, scope, notes), _paired_in_order(reference, run, scope, notes)
    if scope.shift:
        notes.append(f"--shift adds {scope.shift} to the steps of {sides[_movable(sides) or 0].path}")
        sides = _shifted(sides, _movable(sides) or 0, scope.shift)
    if scope.next_rate:
        index = ("run", "reference").index(scope.next_rate)
        notes.append(f"each rate of {sides[index].path} is the next step's, and is held against that")
        sides = _with_next_rate(sides, index)
    run, reference = sides
    return (_with_means(run, reference, scope, notes), _with_means(reference, run, scope, notes)), notes


def other_readings(sides: Sides, scope: Scope, agree: Agreement) -> list[str]:
    """Refuse a verdict if a reading that the logs leave open would match. Return notes on what else would."""
    paths = f"{sides[0].path} and {sides[1].path}"
    if not agree(sides, LOSS):
        movable = _movable(sides)
        index = movable if movable is not None else 0 if traits_of(sides[0]).logging else 1
        for by in (by for by in (1, -1) if agree(_shifted(sides, index, by), LOSS)):
            found = f"the losses of {paths} match if {by} is added to the steps of {sides[index].path}"
            if movable is None:
                return [f"{found}, although both say how they count"]
            raise IncomparableError(
                f"{found}, which does not say whether it counts from 0 or 1. If that is how it counts, give `compare` "
                f"the flag --shift {scope.shift + by}. If not, one of the trainings is a step ahead."
            )
        averaged = _as_means(sides[0]), _as_means(sides[1])
        if any(new is not old for new, old in zip(averaged, sides, strict=True)) and agree(averaged, LOSS):
            raise IncomparableError(
                f"the losses of {paths} match only if each logged loss is the mean since the previous one, which the "
                "log does not say. If it is, give `compare` the flag --averaged."
            )
    elif not scope.next_rate and "lr" in (scope.only or ["lr"]) and not agree(sides, RATE):
        for index, name in enumerate(("run", "reference")):
            if isinstance(sides[index], Curves) and agree(_with_next_rate(sides, index), RATE):
                raise IncomparableError(
                    f"the losses of {paths} match, but their rates only if {sides[index].path} shows the next step's, "
                    f"as Megatron, ms-swift and older releases of Trainer do. If so, give `compare` the flag "
                    f"--next-rate {name}. If not, one schedule is a step ahead."
                )
        if agree(sides, RATE) is False and (short := [side for side in sides if _has_short_rates(side)]):
            return [f"the short rates of {short[0].path} count as exact. If they are rounded, give --ignore {RATE[1]}"]
    return []


def _has_short_rates(record: Record) -> bool:
    log = traits_of(record).logging
    if not log or log.has_known_origin or RATE[1] in traits_of(record).formats:
        return False
    return all(float(f"{rate:.1e}") == rate for rate in record.of_kind("lr")["value"].to_pylist())


def doubt_on_origins(sides: Sides, scope: Scope) -> str:
    """Return a sentence for an error about steps, if two logs were guessed to count differently."""
    ours, theirs = (traits_of(side).logging for side in sides)
    if not ours or not theirs or ours.has_known_origin or theirs.has_known_origin or scope.shift:
        return ""
    by = theirs.counts_from_zero - ours.counts_from_zero
    moved, other = sides if ours.counts_from_zero else sides[::-1]
    doubt = f" {moved.path} was taken to count from 0, and {other.path} from 1. If both count alike, give --shift {by}."
    return doubt if by else ""


def check_overall_loss(sides: Sides, scope: Scope, coverage: Coverage) -> None:
    """Trainer's closing train_loss is all that shows the steps after its last line. A resume changes it too."""
    texts = [log.overall_loss for side in sides if (log := traits_of(side).logging) and log.overall_loss]
    is_ignored = any(fnmatchcase("train_loss", pattern) for pattern in scope.ignore)
    if scope.steps or scope.from_step or is_ignored or "loss" not in (scope.only or ["loss"]):
        return
    paths = f"{sides[0].path} and {sides[1].path}"
    if len(texts) == 1 and sides[0].metadata.description == sides[1].metadata.description:
        coverage.doubt(f"only one of {paths} has the closing train_loss", "Give whole logs, or --ignore train_loss")
    if len(texts) < 2:
        return
    ours, theirs = map(float, texts)
    rtol, atol = scope.tolerance or (0.0, 0.0)
    rounding = sum(min(10.0 ** -places(text) / 2, _HALF_A_FOURTH_DIGIT * abs(theirs)) for text in texts)
    is_rounded_alike = places(texts[0]) == places(texts[1])
    if not abs(ours - theirs) <= atol + (rtol + _SUMS_ROUNDING) * abs(theirs) + (0 if is_rounded_alike else rounding):
        coverage.doubt(
            f"the train_loss of {paths}, the mean of all steps, is {texts[0]} and {texts[1]}",
            "Either the steps after the last line differ, or one training was resumed. Log the last step too, or "
            "after a resume give --ignore train_loss",
        )


def reach(record: Record) -> int:
    """Return the last step that the training may have taken without its log showing more."""
    traits = traits_of(record)
    return record.metadata.steps + (traits.logging.interval - 1 if traits.logging and not traits.declares_end else 0)


def require_same_extent(sides: Sides, metrics: Collection[Metric], scope: Scope) -> None:
    """Refuse a log that starts later than the other side, or that lacks a value which the same logging gave there."""
    steps = [_steps_by_name(side, scope) for side in sides]
    for side, other, ours, theirs in zip(sides, sides[::-1], steps, steps[::-1], strict=True):
        log, other_log = traits_of(side).logging, traits_of(other).logging
        if not log:
            continue
        if log.leading in log.in_order and not (other_log and log.leading in other_log.in_order):
            raise IncomparableError(
                f"{side.path} has no steps, and {other.path} has no {log.leading} to pair its lines with. "
                "Say how many steps lie between its lines with --log-every N."
            )
        own, others = ours.get(log.leading, []), theirs.get(log.leading, [])
        if own and others and others[0] <= own[0] - log.interval:
            raise IncomparableError(
                f"{side.path} has no {log.leading} before step {own[0]}, and {other.path} starts at step {others[0]}. "
                f"If it was resumed there, say so with --from-step {own[0]}."
                + (f" If it has a line for every {own[0]} steps, give --log-every {own[0]}." if len(own) == 1 else "")
            )
        for kind, name in metrics if own == others and other_log else ():
            if kind in (scope.only or [kind]) and (missing := sorted({*theirs[name]} - {*ours[name]})):
                raise IncomparableError(
                    f"{side.path} has no {name} for step {missing[0]}, where {other.path} has one. Give whole logs, "
                    f"or leave it out with {ignore_flag(name)}."
                )


def _steps_by_name(record: Record, scope: Scope | None = None) -> dict[str, list[int]]:
    first, last = (scope.from_step or 0, scope.steps or limits.STEPS) if scope else (0, limits.STEPS)
    rows = record.rows if isinstance(record, Curves) else record.of_kind("loss", "grad_norm", "lr")
    steps: dict[str, set[int]] = defaultdict(set)
    for step, name in zip(rows["step"].to_pylist(), rows["name"].to_pylist(), strict=True):
        if first <= step <= last:
            steps[name].add(step)
    return defaultdict(list, {name: sorted(found) for name, found in steps.items()})


def _changed(record: Record, rows: list[dict[str, Any]] | None = None, steps: int = 0, **traits: Any) -> Record:
    table = record.rows if rows is None else pa.Table.from_pylist(sorted(rows, key=lambda row: row["step"]), SCHEMA)
    metadata = dataclasses.replace(
        record.metadata,
        steps=steps or record.metadata.steps,
        details=dataclasses.replace(traits_of(record), **traits),
    )
    return dataclasses.replace(record, rows=table, metadata=metadata)


def _as_renamed(record: Record, scope: Scope) -> Record:
    """Carry --rename over to what goes by name, so that a column which it calls `loss` becomes the loss."""
    if not (log := traits_of(record).logging) or not scope.rename:
        return record

    def renamed(name: str) -> str:
        for pattern, replacement in scope.rename:
            name = re.sub(pattern, replacement, name)
        return name

    rows = [row | {"kind": kind_of(row["name"])} for row in record.rows.to_pylist()]
    gaps = [(kind_of(renamed(name)), renamed(name), *steps) for _, name, *steps in traits_of(record).gaps or ()]
    logging = dataclasses.replace(log, leading=renamed(log.leading), in_order=list(map(renamed, log.in_order)))
    return _changed(record, rows, gaps=gaps, logging=logging)


def _with_interval(record: Record, scope: Scope, notes: list[str]) -> Record:
    """Apply --log-every, which numbers a log without steps, and explains the strides of one with too few."""
    log, every = traits_of(record).logging, scope.log_every
    if not log or not every:
        return record
    steps = _steps_by_name(record)[log.leading]
    if log.leading in log.in_order:
        if record.metadata.steps * every > limits.STEPS:
            raise IncomparableError(f"--log-every {every} takes {record.path} past step {limits.STEPS:,}. Lower it.")
        notes.append(f"{record.path} has no steps, so its lines are taken for steps {every}, {2 * every} and so on")
        return _numbered(record, log, {log.leading: [every * step for step in steps]}, every)
    # The first and the last step are logged out of turn.
    strides = [later - earlier for earlier, later in itertools.pairwise([0, *steps])]
    if log.interval > 1 or max(strides, default=0) not in (every - 1, every) or set(strides[2:-1]) - {every}:
        return record
    gaps = [gap for gap in traits_of(record).gaps or () if gap[1] != log.leading or gap[3] > steps[-1]]
    means = means_at(steps, every) if log.averages else []
    return _changed(record, gaps=gaps, means=means, logging=dataclasses.replace(log, interval=every))


def _paired_in_order(record: Record, other: Record, scope: Scope, notes: list[str]) -> Record:
    """Values without steps take those of the other side, if it has just as many."""
    log, other_log = traits_of(record).logging, traits_of(other).logging
    if not log or not log.in_order:
        return record
    ours, theirs = _steps_by_name(record), _steps_by_name(other)
    shared = [name for name in log.in_order if name == log.leading or is_occasional(name)]
    shared = [name for name in shared if ours[name] and theirs[name]]
    if not shared:
        return record
    if other_log and set(shared) <= set(other_log.in_order):
        notes.append(f"neither log has steps for {listed(shared)}, so their lines are paired and numbered in order")
        return record
    steps = {}
    for name in shared:
        resumed = [step for step in theirs[name] if step >= (scope.from_step or 0)]
        steps[name] = resumed if len(resumed) == len(ours[name]) else theirs[name]
        if len(steps[name]) != len(ours[name]):
            remedy = "say how many steps lie between its lines with --log-every N, which is Trainer's logging_steps"
            raise IncomparableError(
                f"{record.path} has no steps and {len(ours[name]):,} values of {name}, and {other.path} has "
                f"{len(theirs[name]):,}, so they cannot be paired in order. If no line is missing, "
                f"{remedy if name == log.leading else f'leave it out with {ignore_flag(name)}'}."
            )
    notes.append(f"{record.path} has no steps for {listed(shared)}, so its lines take those of {other.path} in order")
    strides = [later - earlier for earlier, later in itertools.pairwise(steps.get(log.leading, []))]
    interval = other_log.interval if other_log else max(strides, default=1)
    return _numbered(record, log, steps, interval if log.leading in steps else log.interval)


def _numbered(record: Record, log: Logging, steps: dict[str, list[int]], interval: int) -> Record:
    """Give these names' values their steps, in order. What is logged with the leading metric goes with it."""
    if leading := steps.get(log.leading):
        steps = {name: leading for name in log.in_order if not is_occasional(name)} | steps

    def step_of(name: str, position: int) -> int:
        if name in steps and position > len(steps[name]):
            raise IncomparableError(
                f"{record.path} has no steps, and more values of {name} than of {log.leading}. "
                f"Give a whole log, or leave it out with {ignore_flag(name)}."
            )
        return steps[name][position - 1] if name in steps else position

    rows = [row | {"step": step_of(row["name"], row["step"])} for row in record.rows.to_pylist()]
    gaps = [
        (kind, name, step_of(name, first), step_of(name, last))
        for kind, name, first, last in traits_of(record).gaps or ()
    ]
    in_order = [name for name in log.in_order if name not in steps]
    logging = dataclasses.replace(log, interval=interval, in_order=in_order, has_known_origin=True)
    if not leading:
        return _changed(record, rows, logging=logging)
    means = means_at(leading, interval) if log.averages else []
    return _changed(record, rows, leading[-1], logging=logging, gaps=gaps, means=means)


def _movable(sides: Sides) -> int | None:
    """Return which side --shift moves: the first that does not say how it counts."""
    logs = [traits_of(side).logging for side in sides]
    return next((index for index, log in enumerate(logs) if log and not log.has_known_origin), None)


def _replaced(sides: Sides, index: int, record: Record) -> Sides:
    return (sides[0], record) if index else (record, sides[1])


def _shifted(sides: Sides, index: int, by: int) -> Sides:
    record, traits = sides[index], traits_of(sides[index])
    rows = record.rows.set_column(0, SCHEMA.field("step"), pc.add(record.rows["step"], pa.scalar(by, pa.int32())))
    record = dataclasses.replace(record, rows=rows.filter(pc.field("step") > 0))
    gaps = [(kind, name, first + by, last + by) for kind, name, first, last in traits.gaps or ()]
    means = [(first + by, last + by, count) for first, last, count in traits.means]
    return _replaced(sides, index, _changed(record, steps=record.metadata.steps + by, gaps=gaps, means=means))


def _with_next_rate(sides: Sides, index: int) -> Sides:
    """Move one side's rates to the steps that used them. The first step's and the last line's are left unpaired."""
    record, other = sides[index], sides[1 - index]
    if not isinstance(record, Curves):
        raise IncomparableError(f"{record.path} is a run, whose rates are its steps' own. Give --next-rate the log.")
    rows = [row | {"step": row["step"] + (row["kind"] == "lr")} for row in record.rows.to_pylist()]
    last = max(record.metadata.steps, other.metadata.steps)
    return _replaced(
        sides, index, _changed(record, [row for row in rows if row["kind"] != "lr" or row["step"] <= last])
    )


def _as_means(record: Record) -> Record:
    log = traits_of(record).logging
    if not log or log.averages is not None or log.interval == 1:
        return record
    means = means_at(_steps_by_name(record)[log.leading], log.interval)
    return _changed(record, means=means, logging=dataclasses.replace(log, averages=True))


def _with_means(record: Record, other: Record, scope: Scope, notes: list[str]) -> Record:
    log, averaged = traits_of(record).logging, _as_means(record)
    if averaged is record or not log or scope.averaged:
        return averaged
    ends: Sequence[int] = sorted({last for first, last, _ in traits_of(other).means if first < last})
    if ends and set(ends) <= set(_steps_by_name(record)[log.leading]):
        notes.append(f"{record.path} has losses at the steps where {other.path} has means, so they are held as means")
        return _changed(record, means=traits_of(other).means, logging=traits_of(averaged).logging)
    if not (other_log := traits_of(other).logging) or other_log.interval != log.interval:
        notes.append(f"each loss of {record.path} is taken for its step's own. If it is a mean, give --averaged")
    return record
