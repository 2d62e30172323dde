"""Read Megatron's golden values: a JSON object of metrics, each with its values by step."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accuracy_kit import text
from accuracy_kit.errors import RecordError, listed
from accuracy_kit.logs.model import Curve
from accuracy_kit.logs.source import scalar_record
from accuracy_kit.records import limits
from accuracy_kit.records.schema import Record
from accuracy_kit.records.timings import is_timing

_DECIMALS = 5
_KNOWN_METRICS = {
    "lm loss": ("loss", "loss"),
    "grad-norm": ("grad_norm", "grad_norm"),
    "learning-rate": ("lr", "group.0"),
    "params-norm": ("param_norm", "param_norm"),
    "num-zeros": ("grad", "num-zeros"),
}
_LOSS, _ZEROS = "lm loss", "num-zeros"
_SKIPPED = -1.0
"""It stands for the count of zeros in a skipped step, so that a step which only one side skipped is a divergence."""
_REMEDY = "Golden values look like {metric: {start_step, end_step, step_interval, values}}."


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
        kind, name = _KNOWN_METRICS.get(metric, ("loss" if "loss" in metric else "buffer", metric))
        if (kind, name) in curves:
            name = metric
        curves[kind, name] = _curve(f"{path}: {metric!r}", kind, name, entry)
    notes = [f"timing and memory are not numerics: {listed(skipped)}"] if skipped else []
    if _LOSS in document and _ZEROS in document:
        loss, zeros = (curves[_KNOWN_METRICS[metric]] for metric in (_LOSS, _ZEROS))
        curves[zeros.kind, zeros.name], remarks = _with_skipped_steps(zeros, loss, document[_ZEROS]["values"])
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
