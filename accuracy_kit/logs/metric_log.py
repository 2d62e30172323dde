"""Turn a log's entries, whatever its format, into a record, with notes on how its steps and names were read."""

import dataclasses
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from accuracy_kit.errors import RecordError, listed
from accuracy_kit.logs import metric_names, precision
from accuracy_kit.logs.metric_names import GRAD_NORM, LOSS, RATE, Metric
from accuracy_kit.logs.scalars import Curve, scalar_record
from accuracy_kit.logs.traits import FP32, SCALAR_KINDS, Gap, Logging, StepLoss, means_at, traits_of
from accuracy_kit.records import digests
from accuracy_kit.records.schema import Record

NUMBER = re.compile(r"[-+]?(?:(?:\d{1,99}\.?\d{0,99}|\.\d{1,99})(?:e[-+]?\d{1,3})?|nan|inf(?:inity)?)", re.I | re.A)
_STEP = re.compile(r"(\d{1,9})(?:\.0*)?(?:\s*/\s*\d+)?", re.ASCII)
_TRAINER_DECIMALS = 4


class Entry(NamedTuple):
    """What a log wrote at one time."""

    place: str
    """Where messages say that it is, such as the file and the line."""
    step: str | None
    fields: Mapping[str, str]
    """Values as they are written, by label."""
    blanks: Sequence[str] = ()
    """The labels that have an empty cell or a null, which is how pandas and JSON write a NaN."""


def _evident_format(metric: Metric, texts: Sequence[str]) -> str | None:
    is_measured = metric[0] in ("loss", "grad_norm") and len(set(texts)) > 2
    return precision.evident_format(texts, may_be_round=not is_measured)


@dataclass(frozen=True)
class Writer:
    """What is known of the program that wrote a log. None means that the log does not tell."""

    counts_from: int | None = None
    averages: bool | None = None
    """Whether a loss is the mean since the previous one."""
    step_loss: StepLoss | None = None
    format_of: Callable[[Metric, Sequence[str]], str | None] = _evident_format
    summaries: Sequence[str] = ()
    """Labels that sum up a whole session, and so change when the same training is resumed."""


def trainer_format(metric: Metric, texts: Sequence[str]) -> str | None:
    """Before version 5, `Trainer` rounded the loss."""
    shortest = [str(precision.single(text)) if precision.is_fp32(text) else text for text in texts]
    if metric == LOSS and max(map(precision.places, shortest)) <= _TRAINER_DECIMALS:
        return f".{_TRAINER_DECIMALS}f"
    return FP32 if all(map(precision.is_fp32, texts)) else precision.evident_format(texts)


TRAINER = Writer(1, True, StepLoss.sum, trainer_format, ("train_loss", "train/train_loss"))
_LIGHTNING = Writer(0, False, StepLoss.last)


def writer_of(labels: Iterable[str]) -> Writer:
    """Recognise the labels that only `Trainer` or Lightning gives to an event file or a dashboard."""
    names = set(map(metric_names.plain, labels))
    if "train/loss" in names and ("train/global_step" in names or {"train/epoch", "train/learning_rate"} <= names):
        return TRAINER
    return _LIGHTNING if names & {"hp_metric", "trainer/global_step", "train_loss_step"} else Writer()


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
    labels = list(dict.fromkeys(label for entry in entries for label in entry.fields))
    numeric = {label for entry in entries for label, text in entry.fields.items() if NUMBER.fullmatch(text)}
    results = [
        label
        for label in labels
        if metric_names.is_result(label)
        and label not in writer.summaries
        and (label in numeric or metric_names.common_metric(label))
    ]
    if not results:
        raise RecordError(f"{path} holds no result to compare, only {listed(labels) or 'steps'}. Log the loss.")
    metrics = metric_names.metrics_of(results)
    written, in_order = _by_metric(entries, metrics)
    leading = LOSS if LOSS in written else max(written, key=lambda metric: len(written[metric]))
    is_numbered = leading[1] not in in_order
    counts_from = writer.counts_from if writer.counts_from is not None else _evident_origin(sorted(written[leading]))
    is_moved = is_numbered and counts_from == 0
    if is_moved:
        written = {metric: {step + 1: text for step, text in texts.items()} for metric, texts in written.items()}
    steps = sorted(written[leading])
    interval = interval or _evident_interval(steps)
    trained_until = _last_trained(entries, metrics) + is_moved if is_numbered else 0
    end = max(last_step or 0, steps[-1], trained_until if trained_until >= steps[-1] + interval else 0)
    blanks = {metric_names.common_metric(label) for entry in entries for label in entry.blanks}
    blank_gaps = [(*metric, steps[0], end) for metric in (LOSS, GRAD_NORM) if metric in blanks - written.keys()]

    formats = {metric[1]: writer.format_of(metric, list(texts.values())) for metric, texts in written.items()}
    curves = [_curve(metric, texts, formats[metric[1]]) for metric, texts in written.items()]
    notes = list(notes)
    if is_moved:
        notes.append(f"{path} counts from 0, so its step 0 is step 1 here")
    if renamed := [f"{label} is {_spoken(metric)}" for label, metric in metrics.items() if label != metric[1]]:
        notes.append(f"in {path}, {listed(renamed)}")
    if end > steps[-1]:
        notes.append(f"{path} logs no {leading[1]} after step {steps[-1]}, although it goes on to step {end}")
    used = {*metrics, *writer.summaries}
    if timings := [label for label in labels if label not in used and metric_names.is_incidental(label)]:
        notes.append(f"times, speeds, memory and places do not count: {listed(timings)}")
    rest = digests_of(entries, set(labels) - used - set(timings))
    kinds = [*SCALAR_KINDS, "optimizer"]
    record = scalar_record(path, curves, form=form, description=description, kinds=kinds, notes=notes)
    overall = [text for entry in entries for label, text in entry.fields.items() if label in writer.summaries]
    logging = Logging(
        leading=leading[1],
        interval=interval,
        has_known_origin=writer.counts_from is not None,
        averages=writer.averages,
        step_loss=writer.step_loss,
        in_order=in_order,
        pattern=pattern,
        counts_from_zero=is_moved,
        overall_loss=overall[-1] if overall and NUMBER.fullmatch(overall[-1]) else None,
    )
    traits = dataclasses.replace(
        traits_of(record),
        declares_end=last_step is not None,
        gaps=[*_gaps(written, leading, interval, end), *blank_gaps],
        formats={name: form for name, form in formats.items() if form},
        means=means_at(steps, interval) if writer.averages else [],
        logging=logging,
        texts={label: digest for label, digest in rest.items() if not metric_names.is_counter(label)},
        counters={label: digest for label, digest in rest.items() if metric_names.is_counter(label)},
    )
    metadata = dataclasses.replace(record.metadata, details=traits, steps=end)
    return dataclasses.replace(record, metadata=metadata)


def digests_of(entries: Iterable[Entry], labels: Collection[str]) -> dict[str, str]:
    """For each label, a digest of its values and their steps. A line that is repeated counts once."""
    values: dict[str, dict[tuple[str, str], None]] = defaultdict(dict)
    for place, entry in enumerate(entries):
        step = _STEP.fullmatch(entry.step or "")
        for label, text in entry.fields.items():
            if label in labels and not (text == entry.step and metric_names.step_label([label]) and "/" not in text):
                value = repr(float(text)) if NUMBER.fullmatch(text) else text
                values[metric_names.plain(label)][step[1] if step else f"entry {place}", value] = None
    return {label: digests.of_bytes(ascii(sorted(own)).encode()) for label, own in values.items()}


def _spoken(metric: Metric) -> str:
    return f"the rate {metric[1]}" if metric == RATE else metric[1]


def _by_metric(
    entries: Sequence[Entry], metrics: Mapping[str, Metric]
) -> tuple[dict[Metric, dict[int, str]], list[str]]:
    """Return each metric's texts by step, and the names whose steps are only their positions."""
    written: dict[Metric, dict[int, str]] = defaultdict(dict)
    is_numbered: dict[Metric, bool] = {}
    losses = 0
    for entry in entries:
        has_loss = any(metrics.get(label) == LOSS for label in entry.fields)
        losses += has_loss
        for label, text in entry.fields.items():
            if not (metric := metrics.get(label)):
                continue
            if not NUMBER.fullmatch(text):
                raise RecordError(f"{entry.place}: {label} is {text!r:.60}, which is not one number. Repair it.")
            if is_numbered.setdefault(metric, entry.step is not None) != (entry.step is not None):
                raise RecordError(
                    f"{entry.place}: {label} has a step in some entries and none in others. Give each its step, "
                    "or remove those that belong to none."
                )
            position = losses if has_loss and not metric_names.is_occasional(metric[1]) else len(written[metric]) + 1
            step = position if entry.step is None else _step_of(entry.place, entry.step)
            # One set of weights may be evaluated twice, on other data or after the best checkpoint was loaded.
            for repeat in itertools.count(2):
                earlier = written[metric].setdefault(step, text)
                if repr(float(earlier)) == repr(float(text)):
                    break
                if not metric_names.is_occasional(metric[1]) or repeat > 9:
                    raise RecordError(
                        f"{entry.place}: step {step} has the {label} {text}, and earlier {earlier}. Keep the entries "
                        "of one rank and one run. After a restart, remove those of the steps that were abandoned."
                    )
                metric = metric[0], f"{metrics[label][1]}#{repeat}"
    return written, [name for (_, name), numbered in is_numbered.items() if not numbered]


def _last_trained(entries: Sequence[Entry], metrics: Mapping[str, Metric]) -> int:
    """Return the last step that has a value of the training, or a blank loss and no evaluation to explain that."""
    steps = [0]
    for entry in entries:
        names = [metrics[label][1] for label in entry.fields if label in metrics]
        is_blank = not names and LOSS in map(metric_names.common_metric, entry.blanks)
        if (is_blank or not all(map(metric_names.is_occasional, names))) and (
            step := _STEP.fullmatch(entry.step or "")
        ):
            steps.append(int(step[1]))
    return max(steps)


def _step_of(place: str, written: str) -> int:
    if not (found := _STEP.fullmatch(written)):
        raise RecordError(f"{place}: the step {written!r:.40} is not a whole number of up to nine digits. Repair it.")
    return int(found[1])


def _curve(metric: Metric, texts: Mapping[int, str], form: str | None) -> Curve:
    values = {step: float(precision.single(text)) if form == FP32 else float(text) for step, text in texts.items()}
    # A norm that overflows and recovers is a loss scaler at work. One that stays so is a fault.
    last_finite = max((step for step, value in values.items() if math.isfinite(value)), default=0)
    return Curve(values, *metric, may_overflow_until=last_finite if metric == GRAD_NORM else 0)


def _evident_origin(steps: Sequence[int]) -> int:
    """A log counts from 0 if it has that step, or if its steps are 49, 99, 149 and so on, as Lightning's are."""
    stride = steps[0] + 1
    is_one_short = stride > 2 and len(steps) > 1 and steps[1] - steps[0] == stride
    return 0 if steps[0] == 0 or is_one_short else 1


def _evident_interval(steps: Sequence[int]) -> int:
    """Return the usual stride. Loggers also write the first and the last step, and one stride may be a gap."""
    strides = [later - earlier for earlier, later in itertools.pairwise([0, *steps])]
    counts = Counter(strides)
    usual = max(counts, key=lambda stride: (counts[stride], stride > 1, -stride))
    # Steps 1, 2, 4 and 5 are likelier to lack a line than to be sampled.
    is_even = counts[usual] >= (3 if usual == 2 else 2) and min(strides[2:-1], default=usual) >= usual
    return usual if is_even else 1


def _gaps(written: Mapping[Metric, Mapping[int, str]], leading: Metric, interval: int, end: int) -> Iterator[Gap]:
    steps = sorted(written[leading])
    for earlier, later in itertools.pairwise([*steps, end + 1]):
        if later - earlier > interval:
            yield *leading, earlier + 1, later - 1
    for (kind, name), texts in written.items():
        # What comes with two losses in a row is due with each of them.
        is_due = any(earlier in texts and later in texts for earlier, later in itertools.pairwise(steps))
        for is_present, stretch in itertools.groupby(steps, texts.__contains__) if is_due else ():
            if not is_present and not metric_names.is_occasional(name):
                missing = list(stretch)
                yield kind, name, missing[0], missing[-1]
