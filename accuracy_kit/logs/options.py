"""Apply what the user says of a log, or said when its baseline was blessed."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from accuracy_kit.compare.naming import ignore_flag
from accuracy_kit.errors import IncomparableError
from accuracy_kit.logs.formats import alignment_log
from accuracy_kit.logs.metric_names import Metric, is_occasional
from accuracy_kit.logs.model import Chart, Logbook, Options, Spacing
from accuracy_kit.logs.source import Curves, TokenLog
from accuracy_kit.records import limits
from accuracy_kit.records.schema import Metadata, Record

SIDES = ("run", "reference")


def pattern_of(metadata: Metadata) -> str | None:
    return Logbook.of(metadata.details).options.pattern if metadata.holds == "curves" else None


def as_told(records: Sequence[Record], options: Options) -> list[Record]:
    """For one source, or for a run and its reference. Each option goes to those that it can describe."""
    logs = {place: record for place, record in enumerate(records) if isinstance(record, Curves)}
    given, described = options.given, _described(records, logs, options)
    told = list(records)
    for place, record in enumerate(records):
        own = {name: value for name, value in given.items() if place in described[name]}
        if isinstance(record, TokenLog) and options.micro_batches:
            regrouped = alignment_log.regrouped(record, options.micro_batches)
            told[place] = replace(regrouped, is_named_by_user=record.is_named_by_user)
        elif isinstance(record, Curves) and (own := _inherited(record, logs.get(1 - place)) | own):
            told[place] = record.showing(_told(record.chart, Options(**own)))
        if options.next_rate and place not in described["next_rate"] and isinstance(other := told[place], Curves):
            # To name one side is to say that the other logs its steps' own rates.
            kept, writer = replace(other.book.options, next_rate=None), replace(other.book.writer, next_rate=False)
            told[place] = other.showing(other.chart.changed(options=kept, writer=writer))
    return told


def _described(records: Sequence[Record], logs: Mapping[int, Curves], options: Options) -> dict[str, list[int]]:
    """Return the places of the records that each option is for. One that fits none would only seem to be applied."""
    free = [place for place, log in logs.items() if log.book.writer.is_freeform]
    is_alone, is_log_and_run = len(records) == 1, any(record.metadata.is_run for record in records)
    rated = 0 if is_alone else SIDES.index(options.next_rate or "run")
    movable = sorted(
        (place for place in free if logs[place].book.writer.counts_from is None),
        key=lambda place: logs[place].book.leading in logs[place].book.in_order,
    )
    rules = {
        "shift": (movable[:1], "a log that does not say how it counts its steps"),
        "log_every": (list(logs), "a log of metrics"),
        "averaged": ([at for at in free if logs[at].book.writer.averages is None], "a log whose losses may be means"),
        "next_rate": ([rated] * (rated in logs), "the side that is a log of metrics"),
        "step_loss": (free * (is_alone or is_log_and_run), "a run against a log of metrics"),
        "micro_batches": ([at for at, own in enumerate(records) if isinstance(own, TokenLog)], "alignment logs"),
    }
    paths = " or ".join(str(record.path) for record in records)
    if options.pattern and not any(
        log.book.options.pattern and log.metadata.source != "baseline" for log in logs.values()
    ):
        raise IncomparableError(f"--pattern {options.pattern} matches no line of {paths}. Correct it, or drop it.")
    for name, (places, needed) in rules.items():
        if getattr(options, name) and not places:
            raise IncomparableError(f"--{name.replace('_', '-')} is for {needed}, and not for {paths}. Drop it.")
    return {"pattern": [], **{name: places for name, (places, _) in rules.items()}}


def _inherited(log: Curves, other: Curves | None) -> dict[str, Any]:
    """What was said of a baseline holds for a later log of its format."""
    if not other or log.metadata.source == "baseline" or log.metadata.form != other.metadata.form:
        return {}
    counts_alike = log.book.counts_from_zero == other.book.counts_from_zero and log.book.writer.counts_from is None
    return replace(other.book.options, pattern=None, shift=other.book.options.shift if counts_alike else None).given


def _told(chart: Chart, options: Options) -> Chart:
    before = chart.book.options
    if options.log_every and options.log_every != before.log_every:
        chart = _with_interval(chart, options.log_every)
    if options.shift is not None:
        if chart.end + options.shift - (before.shift or 0) > limits.STEPS:
            raise IncomparableError(f"--shift {options.shift} takes {chart.path} past step {limits.STEPS:,}. Lower it.")
        chart = chart.shifted(options.shift - (before.shift or 0))
    return chart.changed(options=replace(before, **replace(options, next_rate=options.next_rate and SIDES[1]).given))


def _with_interval(chart: Chart, every: int) -> Chart:
    """Number a log without steps, or explain the strides of one that has too few to show its interval."""
    if not (leading := chart.leading):
        return chart
    if not leading.is_numbered:
        if len(chart.steps) * every > limits.STEPS:
            raise IncomparableError(f"--log-every {every} takes {chart.path} past step {limits.STEPS:,}. Lower it.")
        return numbered(chart, {leading.metric: range(every, every * len(chart.steps) + 1, every)}, every)
    # The first and the last step are logged out of turn.
    strides = [later - earlier for earlier, later in itertools.pairwise([0, *chart.steps])]
    is_open = chart.interval == 1 or chart.book.spacing == Spacing.uneven
    if not is_open or max(strides) not in (every - 1, every) or set(strides[2:-1]) - {every}:
        return chart
    leading = replace(leading, gaps=[gap for gap in leading.gaps if gap[1] > chart.steps[-1]])
    return chart.changed({**chart.curves, leading.metric: leading}.values(), interval=every)


def numbered(chart: Chart, steps: Mapping[Metric, Sequence[int]], interval: int) -> Chart:
    """Give these metrics' values their steps, in order. What is logged with the leading metric goes with it."""
    places = {metric: dict(zip(sorted(chart.curves[metric].values), own, strict=True)) for metric, own in steps.items()}
    lines = places.get(chart.leading.metric) if chart.leading else None
    curves = []
    for metric, curve in chart.curves.items():
        goes_along = not curve.is_numbered and (chart.book.by_epoch or not is_occasional(curve.name))
        if place := places.get(metric, lines if goes_along else None):
            if curve.values.keys() - place.keys():
                raise IncomparableError(
                    f"{chart.path} has no steps, and more values of {curve.name} than of {chart.book.leading}. "
                    f"Give a whole log, or leave it out with {ignore_flag(curve.name)}."
                )
            ends = {step: step for gap in curve.gaps for step in gap}
            curve = replace(curve.moved((ends | place).__getitem__), is_numbered=True)
        curves.append(curve)
    if not lines:
        return chart.changed(curves)
    writer = replace(chart.writer, counts_from=1)
    return chart.changed(curves, max(lines.values()), interval=interval, writer=writer, means=(), by_epoch=False)
