"""Read the iteration lines that Megatron-LM prints, and work out which steps each printed loss is the mean of."""

import dataclasses
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import RecordError
from accuracy_kit.logs import metric_names
from accuracy_kit.logs.metric_log import Entry, digests_of
from accuracy_kit.logs.metric_names import GRAD_NORM, LOSS, SKIPPED, Metric
from accuracy_kit.logs.scalars import Curve, scalar_record
from accuracy_kit.logs.traits import SCALAR_KINDS, Gap, Mean, traits_of
from accuracy_kit.records.schema import Record

_HEAD = re.compile(r"(?<![a-z_])iteration\s+(\d{1,9})/\s*(\d{1,12})\s*\|", re.ASCII)
_TAIL = re.compile(r"number of nan iterations:\s*\d+\s*\|", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:\d{1,40}(?:\.(\d{0,40}))?(e[-+]\d{2,3})?|nan|inf)", re.IGNORECASE | re.ASCII)
_INTERVAL = re.compile(r"\blog_interval \.+ ([1-9]\d{0,8})\s*$")
_RESUME = re.compile(r"successfully loaded checkpoint from .* at iteration\s+(\d{1,9})\s*$")

_KNOWN_FIELDS = {
    "lm loss": LOSS,
    "grad norm": GRAD_NORM,
    "params norm": ("param_norm", "param_norm"),
    "learning rate": ("lr", "group.0"),
    "num zeros": ("grad", "num-zeros"),
    "loss scale": ("optimizer", "loss-scale"),
}
_EVALUATION = re.compile(r"validation loss at iteration (\d{1,9})(?: on (\w+) set)? \|((?:[^|:]+: \S+ \|)+)", re.ASCII)


@dataclasses.dataclass
class _Line:
    number: int
    step: int
    planned_steps: int
    fields: dict[str, str]
    stated_interval: int | None
    resumed_after: int | None
    """The step that a checkpoint was loaded at, if the log said so since the previous line."""
    means: list[Mean] = dataclasses.field(default_factory=list)
    """The steps that its losses may cover. Releases differ, so there can be two readings."""

    @property
    def skipped(self) -> int:
        count = self.fields.get("number of skipped iterations", "")
        return int(count) if re.fullmatch(r"[0-9]{1,9}", count) else 0


def read(path: Path) -> Record | None:
    lines = list(_iteration_lines(path))
    if not lines:
        return None
    interval = lines[-1].stated_interval or _evident_interval(lines)
    _settle_means(lines, interval)
    written, by_step = _without_replays(path, lines)
    if not written:
        raise RecordError(f"{path} has iteration lines without a loss or a norm. Give the log of a training.")
    gaps = list(_gaps(written, by_step, interval))
    written |= _evaluations(path)
    entries = [Entry("", str(step), line.fields) for step, line in by_step.items()]
    labels = {label for line in lines for label in line.fields if not _metric_of(label, line)}
    rest = digests_of(entries, [label for label in labels if not metric_names.is_incidental(label)])
    curves = [
        Curve({step: float(value) for step, value in values.items()}, *metric) for metric, values in written.items()
    ]
    last = by_step[max(by_step)]
    record = scalar_record(
        path,
        curves,
        form="megatron",
        description="a Megatron log",
        kinds=[*SCALAR_KINDS, "optimizer"],
        notes=[f"a log ends at iteration {last.step:,} of {last.planned_steps:,}"] * (last.step < last.planned_steps),
    )
    traits = dataclasses.replace(
        traits_of(record),
        gaps=gaps,
        texts={label: digest for label, digest in rest.items() if not metric_names.is_counter(label)},
        counters={label: digest for label, digest in rest.items() if metric_names.is_counter(label)},
        formats={name: _format_of(list(values.values())) for (_, name), values in written.items()},
        means=[mean for line in by_step.values() if line.means != [(line.step, line.step, 1)] for mean in line.means],
    )
    # Only the interval keeps the last line short of the end.
    steps = last.planned_steps if 0 < last.planned_steps - last.step < interval else last.step
    return dataclasses.replace(record, metadata=dataclasses.replace(record.metadata, details=traits, steps=steps))


def _iteration_lines(path: Path) -> Iterator[_Line]:
    interval = resumed_after = None
    for number, written in enumerate(text.prefixed_lines(path), 1):
        line = written.replace("\xa0", " ")  # as a browser leaves the padding
        if found := _INTERVAL.search(line) if "log_interval" in line else None:
            interval = int(found[1])
        elif found := _RESUME.search(line) if "loaded checkpoint" in line else None:
            resumed_after = int(found[1])
        for head, entry in _entries(path, number, line) if "|" in line else ():
            yield _Line(number, int(head[1]), int(head[2]), _fields(path, number, entry), interval, resumed_after)
            resumed_after = None


def _entries(path: Path, number: int, line: str) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each entry's head and its fields. Other output may stand before and after it."""
    cleaned = text.STRAY.sub("", line)
    heads, tails = list(_HEAD.finditer(cleaned)), list(_TAIL.finditer(cleaned))
    if len(heads) != len(tails) or any(head.end() > tail.start() for head, tail in zip(heads, tails, strict=True)):
        raise RecordError(
            f"{path}, line {number}: {line.strip()!r:.100} is an iteration line that is cut short, or that other "
            "output broke into. Give each rank a log of its own, or complete or remove that line."
        )
    for head, tail in zip(heads, tails, strict=True):
        if cleaned[head.start() : tail.end()] not in line:
            raise text.stray_byte_error(path, number, line)
        yield head, cleaned[head.end() : tail.end() - 1]


def _fields(path: Path, number: int, entry: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for field in entry.split("|"):
        label, colon, value = (" ".join(part.split()) for part in field.partition(":"))
        is_result = label in _KNOWN_FIELDS or "loss" in label
        if not colon or label in fields or (is_result and not _NUMBER.fullmatch(value)):
            raise RecordError(
                f"{path}, line {number}: {field.strip()!r:.80} is not a name of its own and one number. "
                "Give each rank a log of its own, or repair that line."
            )
        fields[label] = value
    return fields


def _metric_of(label: str, line: _Line) -> Metric | None:
    """Whatever a model reports beside its loss is averaged with it, and printed in scientific notation."""
    if label in _KNOWN_FIELDS:
        return _KNOWN_FIELDS[label]
    number = _NUMBER.fullmatch(line.fields[label])
    if "loss" not in label and not (number and metric_names.is_result(label)):
        return None
    if "loss" in label or (number and number[2] and "learning rate" not in label):
        return "loss", "other loss" if label == "loss" and "lm loss" in line.fields else label
    return "buffer", label


def _evaluations(path: Path) -> dict[Metric, dict[int, str]]:
    """One iteration may be evaluated again on other data, as at the end of a training."""
    written: dict[Metric, dict[int, str]] = defaultdict(dict)
    for line in text.prefixed_lines(path):
        for found in _EVALUATION.finditer(line.replace("\xa0", " ")) if "validation" in line else ():
            for field in found[3].split("|")[:-1]:
                label, _, value = field.strip().rpartition(": ")
                name = "_".join(["test" if found[2] == "test" else "eval", *label.removeprefix("lm ").split()])
                name = name.removesuffix("_value").lower()
                for repeat in itertools.count(1) if _NUMBER.fullmatch(value) else ():
                    metric = metric_names.kind_of(name), name if repeat == 1 else f"{name}#{repeat}"
                    if written[metric].setdefault(int(found[1]), value) == value:
                        break
    return written


def _evident_interval(lines: Sequence[_Line]) -> int:
    """Lines come at multiples of --log-interval, and newer releases also print the first step after each start."""
    steps = sorted({line.step for line in lines})
    strides = [later - earlier for earlier, later in itertools.pairwise(steps)]
    if 2 * strides.count(1) > len(strides):
        return 1
    regular, follows_start = [], True
    for earlier, line in itertools.pairwise(lines):
        if line.step == earlier.step:
            continue
        is_next = line.step == earlier.step + 1 and not follows_start
        follows_start = is_next or line.step < earlier.step or line.resumed_after is not None
        if not follows_start:
            regular.append(line.step)
    return math.gcd(*regular) or (1 if strides else max(steps[0], 1))


def _settle_means(lines: Sequence[_Line], usual_interval: int) -> None:
    origin = None  # the first step since the training last started, if the log shows it
    for earlier, line in itertools.pairwise([None, *lines]):
        assert line is not None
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


def _without_replays(path: Path, lines: Sequence[_Line]) -> tuple[dict[Metric, dict[int, str]], dict[int, _Line]]:
    """A restart repeats the steps since its checkpoint. Choosing between two results would hide one of them."""
    written: dict[Metric, dict[int, str]] = defaultdict(dict)
    by_step: dict[int, _Line] = {}
    for line in lines:
        first = by_step.setdefault(line.step, line)
        results = _results(line, [metric for metric in written if metric[0] == "loss"])
        if first is line and results:
            results[SKIPPED] = str(line.skipped)
        for (kind, name), value in results.items():
            if kind == "loss" and first.means != line.means:
                continue
            earlier = written[kind, name].setdefault(line.step, value)
            if repr(float(earlier)) != repr(float(value)):
                raise RecordError(
                    f"{path}, line {line.number}: iteration {line.step} has the {name} {value}, and in line "
                    f"{first.number} it has {earlier}. Keep the lines of one run. After a restart that did not "
                    "repeat its steps exactly, remove those that were abandoned."
                )
    return written, dict(sorted(by_step.items()))


def _gaps(written: dict[Metric, dict[int, str]], by_step: dict[int, _Line], usual_interval: int) -> Iterator[Gap]:
    for (kind, name), values in written.items():
        for earlier, later in itertools.pairwise(by_step.values()):
            interval = later.stated_interval or usual_interval
            if (earlier.step // interval + 1) * interval < later.step:
                yield kind, name, earlier.step + 1, later.step - 1
        missing = [step for step, line in by_step.items() if step not in values and not line.skipped]
        for _, stretch in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
            steps = [step for _, step in stretch]
            yield kind, name, steps[0], steps[-1]


def _format_of(values: Sequence[str]) -> str:
    """Return the finest format among them, such as .6E or .3f."""
    numbers = [found for value in values if (found := _NUMBER.fullmatch(value))]
    places = max(len(found[1] or "") for found in numbers)
    return f".{places}{'E' if any(found[2] for found in numbers) else 'f'}"
