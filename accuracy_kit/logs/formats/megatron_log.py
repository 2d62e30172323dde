"""Read the iteration lines that Megatron-LM prints, and work out which steps each printed loss is the mean of."""

import dataclasses
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from accuracy_kit.errors import RecordError
from accuracy_kit.logs import metric_names, precision, spacing
from accuracy_kit.logs.entries import Entry, Sheet, are_equal
from accuracy_kit.logs.formats.printed_logs import matches_in
from accuracy_kit.logs.metric_names import GRAD_NORM, LOSS, SKIPPED, Metric
from accuracy_kit.logs.model import Chart, Logbook, Mean, Spacing, Writer
from accuracy_kit.logs.source import record_of
from accuracy_kit.records.schema import Record

_HEAD = r"(?<![a-z_])iteration\s+(?P<step>\d{1,9})/\s*(?P<planned>\d{1,12})\s*\|"
_TAIL = r"number of nan iterations:\s*\d+\s*"
_ENTRY = re.compile(
    rf"{_HEAD}(?P<fields>(?:[^|]*\|){{0,9999}}?\s*{_TAIL})\|"
    r"|validation loss at iteration (?P<evaluated>\d{1,9})(?: on (?P<set>\w+) set)? \|(?P<scores>(?:[^|:]+: \S+ \|)+)"
    r"|\blog_interval \.+ (?P<interval>[1-9]\d{0,8})\s*$"
    r"|successfully loaded checkpoint from .* at iteration\s+(?P<resumed>\d{1,9})\s*$",
    re.ASCII,
)
_PART = re.compile(rf"{_HEAD}|{_TAIL}\|", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:\d{1,40}(?:\.\d{0,40})?(e[-+]\d{2,3})?|nan|inf)", re.IGNORECASE | re.ASCII)

Written = dict[Metric, dict[int, str]]


@dataclasses.dataclass
class _Line:
    place: str
    step: int
    planned_steps: int
    fields: dict[str, str]
    stated_interval: int | None
    resumed_after: int | None
    """The step that a checkpoint was loaded at, if the log said so since the previous line."""
    means: list[Mean] = dataclasses.field(default_factory=list)
    """The steps that its losses may cover. Releases differ, so there can be two readings."""

    @cached_property
    def skipped(self) -> int:
        count = self.fields.get("number of skipped iterations", "")
        return int(count) if re.fullmatch(r"[0-9]{1,9}", count) else 0


def read(path: Path) -> Record | None:
    lines, evaluations = _parsed(path)
    if not lines:
        return None
    interval = lines[-1].stated_interval or _interval(lines)
    _settle_means(lines, interval)
    written, by_step = _without_replays(lines)
    if not written:
        raise RecordError(f"{path} has iteration lines without a loss or a norm. Give the log of a training.")
    holes = [
        hole
        for earlier, later in itertools.pairwise(by_step.values())
        for hole in spacing.holes([earlier.step, later.step], later.stated_interval or interval)
    ]
    due = [step for step, line in by_step.items() if not line.skipped]
    curves = [
        dataclasses.replace(
            precision.curve_of(metric, texts, [precision.FIXED]),
            gaps=holes + spacing.missing(due, texts) if metric in written else (),
        )
        for metric, texts in (written | evaluations).items()
    ]
    labels = {label for line in lines for label in line.fields if not _metric_of(label, line)}
    sheet = Sheet([Entry(line.place, str(step), line.fields) for step, line in by_step.items()])
    book = Logbook(
        Writer(1, next_rate=True, is_freeform=False),
        spacing=Spacing.stated,
        means=[mean for line in by_step.values() if line.means != [(line.step, line.step, 1)] for mean in line.means],
        **sheet.digests(labels),
    )
    last, planned = max(by_step), by_step[max(by_step)].planned_steps
    notes = [f"a log ends at iteration {last:,} of {planned:,}"] * (last < planned)
    chart = Chart(path, "a Megatron log", {}, book, spacing.reach(last, planned, interval))
    return record_of(chart.changed(curves), "megatron", notes)


def _parsed(path: Path) -> tuple[list[_Line], Written]:
    lines, evaluations = [], defaultdict[Metric, dict[int, str]](dict)
    interval = resumed_after = None
    for place, found in matches_in(path, _ENTRY, _PART, having="iterations:"):
        if found["step"]:
            fields = _fields(place, found["fields"])
            lines.append(_Line(place, int(found["step"]), int(found["planned"]), fields, interval, resumed_after))
            resumed_after = None
        interval = int(found["interval"]) if found["interval"] else interval
        resumed_after = int(found["resumed"]) if found["resumed"] else resumed_after
        for label, value in re.findall(r"([^|:]+): (\S+) \|", found["scores"] or ""):
            name = "_".join(["test" if found["set"] == "test" else "eval", *label.strip().removeprefix("lm ").split()])
            name = name.removesuffix("_value").lower()
            # One iteration may be evaluated again on other data, as at the end of a training.
            for repeat in itertools.count(1) if _NUMBER.fullmatch(value) else ():
                metric = metric_names.kind_of(name), name if repeat == 1 else f"{name}#{repeat}"
                if evaluations[metric].setdefault(int(found["evaluated"]), value) == value:
                    break
    return lines, evaluations


def _fields(place: str, entry: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for field in entry.split("|"):
        label, colon, value = field.partition(":")
        label, value = " ".join(label.split()), value.strip()
        is_result = "loss" in label or metric_names.common_metric(label)
        if not colon or label in fields or (is_result and not _NUMBER.fullmatch(value)):
            raise RecordError(
                f"{place}: {field.strip()!r:.80} is not a name of its own and one number. "
                "Give each rank a log of its own, or repair that line."
            )
        fields[label] = value
    return fields


def _metric_of(label: str, line: _Line) -> Metric | None:
    """Whatever a model reports beside its loss is averaged with it, and printed in scientific notation."""
    if label in ("lm loss", "grad norm", "params norm", "learning rate", "num zeros", "loss scale"):
        return metric_names.common_metric(label)
    number = _NUMBER.fullmatch(line.fields[label]) if metric_names.is_result(label) else None
    if "loss" in label or (number and number[1] and "learning rate" not in label):
        return "loss", "other loss" if label == "loss" and "lm loss" in line.fields else label
    return ("buffer", label) if number else None


def _interval(lines: Sequence[_Line]) -> int:
    """Lines come at multiples of --log-interval, and newer releases also print the first step after each start."""
    restarts = {b.step for a, b in itertools.pairwise(lines) if b.step < a.step or b.resumed_after is not None}
    steps = sorted({line.step for line in lines})
    # In a log of every step, the step after a line has one too.
    restarts |= {b for a, b, c in zip(steps[1:], steps[2:], steps[3:], strict=False) if b == a + 1 < c - 1}
    in_turn = [step for step in steps if step not in restarts] or steps
    if len(steps) < 3 and steps != [1, 2]:
        return math.gcd(*(step for step in in_turn if step > 1)) or 1
    return spacing.interval_of(in_turn)


def _settle_means(lines: Sequence[_Line], usual_interval: int) -> None:
    origin = None  # the first step since the training last started, if the log shows it
    for earlier, line in zip([None, *lines], lines, strict=False):
        step, interval = line.step, line.stated_interval or usual_interval
        if earlier and (earlier.step, earlier.fields) == (step, line.fields):  # a launcher's copy
            line.means = earlier.means
            continue
        is_start = earlier is None or step <= earlier.step or line.resumed_after is not None
        if step % interval or (is_start and interval == 1):
            origin = step
        elif is_start:
            origin = None if line.resumed_after is None else min(line.resumed_after + 1, step)
        firsts = [max(step - interval + 1, origin or 1)]
        if is_start and origin is None and step > interval:
            firsts.append(step)  # it may be the first step after a resume
        if not is_start and earlier and earlier.step == origin == firsts[0] - 1:
            firsts.append(earlier.step)  # some releases do not reset the sums after the first step's line
        line.means = [(first, step, max(step - first + 1 - line.skipped, 0)) for first in firsts]


def _results(line: _Line, losses: Collection[Metric]) -> dict[Metric, str]:
    results = {metric: value for label, value in line.fields.items() if (metric := _metric_of(label, line))}
    has_overflowed = not math.isfinite(float(results.get(GRAD_NORM, 0)))
    if not line.skipped:
        # Megatron leaves a loss out unless it is at least 0, which a NaN is not.
        return dict.fromkeys([LOSS, *losses], "nan") | results if has_overflowed else results
    if has_overflowed:  # which is how a loss scale is found
        del results[GRAD_NORM]
    if not min(count for _, _, count in line.means):  # the mean of no step is printed as 0
        return {metric: value for metric, value in results.items() if metric[0] != "loss"}
    return results


def _without_replays(lines: Sequence[_Line]) -> tuple[Written, dict[int, _Line]]:
    """A restart repeats the steps since its checkpoint. Choosing between two results would hide one of them."""
    written: Written = defaultdict(dict)
    by_step: dict[int, _Line] = {}
    for line in lines:
        first = by_step.setdefault(line.step, line)
        results = _results(line, [metric for metric in written if metric[0] == "loss"])
        if first is line and results:
            results[SKIPPED] = str(line.skipped)
        for (kind, name), value in results.items():
            if kind == "loss" and first.means != line.means:
                continue
            if not are_equal(earlier := written[kind, name].setdefault(line.step, value), value):
                raise RecordError(
                    f"{line.place}: iteration {line.step} has the {name} {value}, and in "
                    f"{first.place.rpartition(', ')[2]} it has {earlier}. Keep the lines of one run. After a restart "
                    "that did not repeat its steps exactly, remove those that were abandoned."
                )
    return written, dict(sorted(by_step.items()))
