"""Turn a log's entries, whatever its format, into curves, with notes on how its steps and names were read."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from accuracy_kit.errors import RecordError, listed
from accuracy_kit.logs import metric_names, precision, spacing
from accuracy_kit.logs.metric_names import GRAD_NORM, LOSS, RATE, Metric, is_occasional
from accuracy_kit.logs.model import Chart, Curve, Logbook, Options, Spacing, StepLoss, Writer
from accuracy_kit.logs.source import record_of
from accuracy_kit.records import digests
from accuracy_kit.records.schema import Record

NUMBER = re.compile(r"[-+]?(?:(?:\d{1,99}\.?\d{0,99}|\.\d{1,99})(?:e[-+]?\d{1,3})?|nan|inf(?:inity)?)", re.I | re.A)
_STEP = re.compile(r"(\d{1,9})(?:\.0*)?(?:\s*/\s*\d+)?", re.ASCII)
_NO_STEP, _MOST_EVALUATIONS = -1, 9

# Before version 5, `Trainer` rounded the loss.
_TRAINER_ROUNDINGS = {"loss": (".4f", precision.FP32), "*": (precision.FP32,)}
TRAINER = Writer(1, True, StepLoss.sum, None, _TRAINER_ROUNDINGS, ("train_loss", "train/train_loss"))
_LIGHTNING = Writer(0, False, StepLoss.last)

Column = Mapping[int, str]
"""A label's values as they are written, by the index of their entry."""


class Entry(NamedTuple):
    """What a log wrote at one time."""

    place: str
    """Where messages say that it is, such as the file and the line."""
    step: str | None
    fields: Mapping[str, str]
    """Values as they are written, by label. An empty cell or a null, as pandas and JSON write a NaN, is empty."""

    @classmethod
    def of(cls, place: str, fields: Mapping[str, str]) -> "Entry":
        """For fields among which the step is, if it has one."""
        return cls(place, fields.get(metric_names.step_label(filter(fields.get, fields)) or ""), fields)


def are_equal(one: str, other: str) -> bool:
    """Tell whether they are one number, however it is spelled, or one text."""
    return one == other or (all(map(NUMBER.fullmatch, (one, other))) and repr(float(one)) == repr(float(other)))


def writer_of(entries: Iterable[Entry], is_dashboard: bool = False) -> Writer:
    """Recognise the labels that only `Trainer`, Lightning or W&B gives."""
    names = set(map(metric_names.plain, {label for entry in entries for label in entry.fields}))
    writer = _LIGHTNING if names & {"hp_metric", "trainer/global_step", "train_loss_step"} else Writer()
    if "train/loss" in names and ("train/global_step" in names or {"train/epoch", "train/learning_rate"} <= names):
        writer = TRAINER
    return replace(writer, is_dashboard=is_dashboard or "_step" in names)


class Sheet:
    """The entries by column, and the step of each."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.columns: dict[str, dict[int, str]] = defaultdict(dict)
        self.blanks: dict[str, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            for label, text in entry.fields.items():
                if text:
                    self.columns[label][index] = text
                else:
                    self.blanks[label].append(index)
        self.steps = [None if entry.step is None else _step_of(entry.step) for entry in entries]
        self.by_epoch = False
        self.abandoned: list[tuple[str, int, float]] = []

    def count_by_epoch(self, leading: Column, results: Collection[Column]) -> None:
        """Epochs stand in for steps that are absent. Steps that start again in each epoch only give an order."""
        label = next(filter(metric_names.is_epoch, self.columns), None)
        written = self.columns[label] if label else {}
        steps = {self.steps[index] for index in leading}
        if len(steps) < len({(self.steps[index], written.get(index)) for index in leading}):
            self.steps = [None] * len(self.steps)
        if label and set(self.steps) == {None}:
            epochs = [_step_of(written.get(index, "")) for index in range(len(self.steps))]
            self.by_epoch = all(len({epochs[index] for index in own} - {_NO_STEP}) == len(own) for own in results)
            self.steps = [*epochs] if self.by_epoch else self.steps

    def steps_of(self, label: str) -> list[Any] | None:
        column = self.columns[label]
        steps = [self.steps[index] for index in column]
        if not all(map(NUMBER.fullmatch, column.values())):
            place, _, fields = next(self.entries[at] for at, text in column.items() if not NUMBER.fullmatch(text))
            raise RecordError(f"{place}: {label} is {fields[label]!r:.60}, which is not one number. Repair it.")
        if _NO_STEP in steps:
            place, step, _ = self.entries[list(column)[steps.index(_NO_STEP)]]
            raise RecordError(f"{place}: the step {step!r:.40} is not a whole number of up to nine digits. Repair it.")
        if 0 < steps.count(None) < len(steps):
            odd = next(at for at in column if (self.steps[at] is None) != (steps[0] is None))
            raise RecordError(
                f"{self.entries[odd].place}: {label} has a step in some entries and none in others. Give each its "
                "step, or remove those that belong to none."
            )
        return None if steps[0] is None else steps

    def by_step(self, label: str, name: str, steps: Sequence[int], may_restart: bool) -> dict[str, dict[int, str]]:
        """Return its values under its name, and under a numbered name those of a step's later evaluations."""
        column, found = self.columns[label], defaultdict[str, dict[int, str]](dict)
        if len(texts := dict(zip(steps, column.values(), strict=True))) == len(steps):
            return {name: texts}
        # One set of weights may be evaluated twice, on other data or after the best checkpoint was loaded.
        names = [name, *(f"{name}#{count}" for count in range(2, _MOST_EVALUATIONS + 1) if is_occasional(name))]
        for step, (index, text) in zip(steps, column.items(), strict=True):
            if any(are_equal(found[own].setdefault(step, text), text) for own in names):
                continue
            if not may_restart:
                raise RecordError(
                    f"{self.entries[index].place}: step {step} has the {label} {text}, and earlier "
                    f"{found[name][step]}. Keep the entries of one rank and one run. After a restart, remove those "
                    "of the steps that were abandoned."
                )
            self.abandoned.append((name, step, float(found[names[-1]][step])))
            found[names[-1]][step] = text
        return found

    def blank_steps(self, metric: Metric, results: Collection[str]) -> set[int]:
        """Return the steps at which the metric is blank, and no evaluation explains that."""
        labels, steps = [label for label in self.blanks if metric_names.common_metric(label) == metric], set()
        for index in (index for label in labels for index in self.blanks[label]):
            filled = [label for label, text in self.entries[index].fields.items() if text and label in results]
            if not filled or not all(is_occasional(metric_names.plain(label)) for label in filled):
                steps.add(self.steps[index])
        return {step for step in steps if step is not None and step != _NO_STEP}

    def digests(self, labels: Iterable[str]) -> dict[str, Any]:
        """Return a logbook's texts and counters: a digest of each label's values. A repeated line counts once."""
        values: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for label in itertools.filterfalse(metric_names.is_incidental, labels):
            is_step, name = metric_names.step_label([label]), metric_names.plain(label)
            for index, text in self.columns[label].items():
                written = self.entries[index].step or ""
                if not (is_step and text == written and "/" not in text):
                    step, value = _STEP.fullmatch(written), repr(float(text)) if NUMBER.fullmatch(text) else text
                    values[name].add((step[1] if step else f"entry {index}", value))
        found: dict[str, Any] = {"texts": {}, "counters": {}}
        for label, own in values.items():
            found["counters" if metric_names.is_counter(label) else "texts"][label] = _digest(own)
        return found


def _digest(values: Iterable[Any]) -> str:
    return digests.of_bytes(ascii(sorted(values)).encode())


def _step_of(written: str) -> int:
    return int(found[1]) if (found := _STEP.fullmatch(written)) else _NO_STEP


def log_record(
    path: Path,
    entries: Sequence[Entry],
    writer: Writer,
    *,
    form: str,
    description: str,
    interval: int | None = None,
    last_step: int | None = None,
    pattern: str | None = None,
    notes: Sequence[str] = (),
) -> Record:
    """`interval` and `last_step` are those that the file declares. Entries without steps are counted in order."""
    sheet = Sheet(entries)
    columns = dict(sheet.columns)
    results = [
        label
        for label, column in columns.items()
        if metric_names.is_result(label)
        and label not in writer.summaries
        and (metric_names.common_metric(label) or any(map(NUMBER.fullmatch, column.values())))
    ]
    if not results:
        raise RecordError(f"{path} holds no result to compare, only {listed(list(columns)) or 'steps'}. Log the loss.")
    metrics = metric_names.metrics_of(results)
    leading = max(metrics, key=lambda label: (metrics[label] == LOSS, len(columns[label])))
    if writer.counts_from is None:
        sheet.count_by_epoch(columns[leading], [columns[label] for label in results])
    others = [label for label in columns if label not in metrics and label not in writer.summaries]
    overall = [text for label in writer.summaries for text in columns.get(label, {}).values()]
    chart = Chart(path, description, {}, Logbook(writer, Options(pattern)), 0).changed(
        list(_curves(sheet, metrics, leading, writer)),
        leading=metrics[leading][1],
        by_epoch=sheet.by_epoch,
        abandoned=_digest(map(repr, sheet.abandoned)) if sheet.abandoned else None,
        overall_loss=overall[-1] if overall and NUMBER.fullmatch(overall[-1]) else None,
        **sheet.digests(others),
    )
    chart = _with_spacing(chart, sheet, metrics, interval, last_step)

    renamed = [f"{label} is {'the rate ' * (own == RATE)}{own[1]}" for label, own in metrics.items() if label != own[1]]
    timings, last = list(filter(metric_names.is_incidental, others)), chart.steps[-1]
    remarks = {
        f"{path} counts epochs, which are the steps here": sheet.by_epoch,
        f"{path} counts from 0, so its step 0 is step 1 here": chart.book.counts_from_zero,
        f"in {path}, {listed(renamed)}": renamed,
        f"{path} wrote some steps again with other values, and the last ones count": sheet.abandoned,
        f"{path} logs no {chart.book.leading} after step {last}, although it goes on to step {chart.end}": (
            chart.end > last
        ),
        f"times, speeds, memory and places do not count: {listed(timings)}": timings,
    }
    return record_of(chart, form, [*notes, *filter(remarks.get, remarks)])


def _curves(sheet: Sheet, metrics: Mapping[str, Metric], leading: str, writer: Writer) -> Iterable[Curve]:
    # Without steps, lines are numbered. One whose leading cell is empty counts, if another metric goes through it.
    led, due = sheet.columns[leading].keys(), {*sheet.columns[leading], *sheet.blanks.get(leading, ())}
    of_training = (sheet.columns[label].keys() for label, (_, name) in metrics.items() if not is_occasional(name))
    lines = max((indices for indices in of_training if led <= indices <= due), key=len, default=led)
    places = {index: place for place, index in enumerate(lines, 1)}
    for label, (kind, name) in metrics.items():
        steps, column = sheet.steps_of(label), sheet.columns[label]
        goes_along = not is_occasional(name) and column.keys() <= lines
        order = steps or ([places[index] for index in column] if goes_along else range(1, len(column) + 1))
        for own, texts in sheet.by_step(label, name, order, writer.is_dashboard).items():
            curve = precision.curve_of((kind, own), texts, writer.roundings.get(own, writer.roundings.get("*", ())))
            yield replace(curve, is_numbered=bool(steps) and not sheet.by_epoch)


def _with_spacing(chart: Chart, sheet: Sheet, results: Collection[str], stated: int | None, last: int | None) -> Chart:
    """Settle where its steps start and end, how far apart they are, and where a value is missing."""
    assert chart.leading
    has_steps, writer = chart.leading.is_numbered or sheet.by_epoch, chart.writer
    origin = spacing.origin_of(chart.steps) if writer.counts_from is None else writer.counts_from
    is_moved = has_steps and origin == 0
    chart = chart.shifted(1) if is_moved else chart
    steps, interval = chart.steps, stated or spacing.interval_of(chart.steps)
    blank = {step + is_moved for step in sheet.blank_steps(LOSS, results)}.difference(steps)
    of_training = [curve for curve in chart.curves.values() if not is_occasional(curve.name)]
    trained = max([0, *blank, *(max(curve.values) for curve in of_training)]) * has_steps
    end = max(last or 0, steps[-1], trained if trained >= steps[-1] + interval else 0)

    gaps = {
        curve.metric: spacing.missing(steps, curve.values)
        for curve in of_training
        # A loss, a norm or a rate that comes with two lines in a row is due with each of them.
        if curve.kind != "buffer" and any(a in curve.values and b in curve.values for a, b in itertools.pairwise(steps))
    }
    kind, own = Spacing.stated if stated else Spacing.even, chart.book.leading or ""
    holes = gaps[metric_names.kind_of(own), own] = spacing.holes([*steps, end + 1], interval)
    is_thinned = writer.is_dashboard and any(gaps.values())
    if is_thinned or (not stated and not blank and spacing.is_uneven(steps, interval)):
        kind, interval = Spacing.uneven, max([interval, *(b - a for a, b in itertools.pairwise(steps))])
        holes[:] = spacing.holes([steps[-1], end + 1], interval)
    curves = [replace(curve, gaps=() if is_thinned else gaps.get(metric, ())) for metric, curve in chart.curves.items()]
    blanks = set(map(metric_names.common_metric, sheet.blanks)) - chart.curves.keys()
    curves += [Curve({}, *metric, gaps=[(steps[0], end)]) for metric in (LOSS, GRAD_NORM) if metric in blanks]
    return chart.changed(
        curves, end, interval=interval, spacing=kind, declares_end=last is not None, counts_from_zero=is_moved
    )
