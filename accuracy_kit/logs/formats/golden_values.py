"""Read golden values: Megatron's JSON object of metrics by step, and torchtitan's lines of a step and a loss."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accuracy_kit import text
from accuracy_kit.errors import RecordError, listed
from accuracy_kit.logs.entries import are_equal
from accuracy_kit.logs.metric_names import LOSS, common_metric
from accuracy_kit.logs.model import Curve
from accuracy_kit.logs.precision import FP32, curve_of, places, single
from accuracy_kit.logs.source import scalar_record
from accuracy_kit.records import limits
from accuracy_kit.records.schema import Record
from accuracy_kit.records.timings import is_timing

_DECIMALS = 5
_LOSS, _ZEROS = "lm loss", "num-zeros"
_KNOWN_METRICS = {name: common_metric(name) for name in (_LOSS, _ZEROS, "grad-norm", "learning-rate", "params-norm")}
_SKIPPED = -1.0
"""It stands for the count of zeros in a skipped step, so that a step which only one side skipped is a divergence."""
_REMEDY = "Golden values look like {metric: {start_step, end_step, step_interval, values}}."
_LOSS_LINE = re.compile(r"(\d{1,9})[ \t]+([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?|nan|inf))", re.I | re.A)
_NEARLY_A_LOSS_LINE = re.compile(r"^\d+[\s,;]+[-+.\d]+\S*$|\s\d+\s+\d+\.\d{4,}$")


def read(path: Path) -> Record | None:
    if not text.is_json(path):
        return None
    document = text.parse_json(path)
    curves: dict[tuple[str, str], Curve] = {}
    skipped = []
    for metric, entry in document.items():
        if is_timing(metric):
            skipped.append(metric)
            continue
        kind, name = _KNOWN_METRICS.get(metric) or ("loss" if "loss" in metric else "buffer", metric)
        if (kind, name) in curves:
            name = metric
        curves[kind, name] = _curve(f"{path}: {metric!r}", kind, name, entry)
    notes = [f"timing and memory are not numerics: {listed(skipped)}"] if skipped else []
    if _LOSS in document and _ZEROS in document:
        zeros = "grad", _ZEROS
        curves[zeros], remarks = _with_skipped_steps(curves[zeros], curves[LOSS], document[_ZEROS]["values"])
        notes += remarks
    return scalar_record(
        path, [*curves.values()], form="golden", description="a file of golden values", decimals=_DECIMALS, notes=notes
    )


def _with_skipped_steps(zeros: Curve, loss: Curve, written: Any) -> tuple[Curve, list[str]]:
    """In a step that FP16's loss scaling skips, Megatron logs the loss and counts no zeros."""
    if isinstance(written, list):
        is_short = len(zeros.values) < len(loss.values)
        return zeros, [f"{_ZEROS} lists fewer values than the loss and no steps, so its steps may be later"] * is_short
    if not zeros.values or zeros.interval != loss.interval:
        return zeros, []
    first, last = min(map(int, written)), max(zeros.values)
    steps = [step for step in loss.values if first <= step < last and step not in zeros.values]
    note = (
        f"{_ZEROS} is taken as {_SKIPPED:g} where a step has a loss and no count, as when loss scaling skips it: "
        f"{len(steps):,} of {len(loss.values):,} steps"
    )
    return dataclasses.replace(zeros, values={**zeros.values, **dict.fromkeys(steps, _SKIPPED)}), [note] * bool(steps)


def _curve(place: str, kind: str, name: str, entry: Any) -> Curve:
    written: dict[int, float | None] = {}
    for step, value in _steps_and_values(place, entry):
        try:
            if not _is_step(step) or step in written or isinstance(value, bool):
                raise ValueError
            written[step] = None if value == "nan" else float(value)
        except (TypeError, ValueError, OverflowError):
            raise RecordError(f"{place} has {value!r:.40} at step {step!r:.40}, not one number. {_REMEDY}") from None
    declared = {key: number for key, number in entry.items() if _is_step(number)}
    return Curve(
        {step: value for step, value in written.items() if value is not None},
        kind,
        name,
        interval=declared.get("step_interval"),
        first_step=declared.get("start_step"),
        last_step=max([declared.get("end_step", 0), *written]),
    )


def _steps_and_values(place: str, entry: Any) -> Iterable[tuple[Any, Any]]:
    values = entry.get("values") if isinstance(entry, dict) else None
    if isinstance(values, dict):
        return ((int(key) if re.fullmatch(r"[0-9]{1,9}", key) else key, value) for key, value in values.items())
    if isinstance(values, list) and _is_step(entry.get("start_step")) and _is_step(entry.get("step_interval")):
        # The older layout counts from 0, and its first value is the first step's.
        first = max(entry["start_step"], 1)
        interval = max(entry["step_interval"], 1)
        return ((first + index * interval, value) for index, value in enumerate(values))
    raise RecordError(f"{place} has no values by step. {_REMEDY}")


def _is_step(number: Any) -> bool:
    return type(number) is int and 0 <= number <= limits.STEPS


def read_losses(path: Path) -> Record | None:
    if not (texts := _losses(path)):
        return None
    curve = curve_of(LOSS, texts, [FP32])
    decimals = int(curve.precision[1:-1]) if curve.precision and curve.precision.endswith("f") else None
    return scalar_record(
        path, [curve], form="losses", description="a file of losses", decimals=decimals, kinds=["loss"]
    )


def _losses(path: Path) -> dict[int, str]:
    losses, damage = dict[int, str](), None
    for number, whole in enumerate(text.lines(path), 1):
        line, place = whole.partition("#")[0].strip(" \t\n\xa0"), f"{path}, line {number}"
        is_ended, has_digits = whole.endswith("\n"), re.search(r"\d", line)
        if found := _LOSS_LINE.fullmatch(line):
            step, loss = int(found[1]), found[2]
            if not are_equal(earlier := losses.setdefault(step, loss), loss):
                raise RecordError(
                    f"{place}: step {step} has the loss {loss}, and earlier {earlier}. "
                    "Keep the lines of one rank and one run."
                )
            if not is_ended and _looks_cut(earlier, [own for at, own in losses.items() if at != step]):
                raise RecordError(
                    f"{path}: the last line, for step {step}, is cut short at {loss}. Complete or remove it."
                )
        elif has_digits and text.STRAY.search(line):
            # Above the first loss, it may be a header or a file of another format.
            if losses or not re.search(r"[A-Za-z]{3}", line):
                damage = damage or text.stray_byte_error(path, number, line)
            if damage and _LOSS_LINE.fullmatch(text.STRAY.sub("", line)):
                raise damage
        elif has_digits and losses:
            cause = "is not a step and a loss" if is_ended else "is cut short"
            raise RecordError(f"{place}: {line!r:.80} {cause}. Correct or remove that line.")
        elif _NEARLY_A_LOSS_LINE.search(line):
            raise RecordError(f"{place}: {line!r:.80} is not a step and a loss. Write them as `1 8.05`.")
        if damage and losses:
            raise damage
    return losses


def _looks_cut(last: str, others: list[str]) -> bool:
    *are_fp32, is_fp32 = (repr(float(single(written))) == repr(float(written)) for written in [*others, last])
    if others and all(are_fp32):
        return not is_fp32
    return len(others) > 1 and len(set(map(places, others))) == 1 and places(others[0]) - places(last) > 0
