"""Scalars by step: Megatron's golden values and torchtitan's loss files."""

import json
import math
import re
import struct
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from accuracy_kit.errors import RecordError
from accuracy_kit.readers import text
from accuracy_kit.records import digests, limits
from accuracy_kit.records.schema import KINDS, PRINTED, SCHEMA, Metadata, Record

Curves = Mapping[tuple[str, str], Mapping[int, float]]

_GOLDEN_DECIMALS = 5
_KNOWN_METRICS = {
    "lm loss": ("loss", "loss"),
    "grad-norm": ("grad_norm", "grad_norm"),
    "learning-rate": ("lr", "group.0"),
    "params-norm": ("param_norm", "param_norm"),
    "num-zeros": ("grad", "num-zeros"),
}
_NOT_NUMERICS = re.compile(r"(^|[-_ ])(time|mem|memory|throughput|t?flops|latency|bytes)($|[-_ ])", re.IGNORECASE)
_LOSS_LINE = re.compile(r"(\d{1,9})\s+([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?|nan|inf))", re.I | re.A)
_FP32_DIGITS = 9


def read_golden(path: Path, document: Any) -> Record:
    curves, skipped, reaches = {}, [], {}
    for metric, entry in document.items():
        if _NOT_NUMERICS.search(metric):
            skipped.append(metric)
            continue
        values = _golden_values(f"{path}: {metric!r}", entry)
        kind, name = _KNOWN_METRICS.get(metric, ("loss" if "loss" in metric else "buffer", metric))
        curves[kind, metric if (kind, name) in curves else name] = {
            step: value for step, value in values.items() if value is not None
        }
        reaches[metric] = _reach([step for step, value in values.items() if value is not None], entry)
    # A loss that turned to "nan" ends the run, though its learning rate goes on.
    last_step = reaches.get("lm loss", max(reaches.values(), default=0))
    notes = [f"timing and memory are not numerics: {', '.join(skipped)}"] if skipped else []
    return _record(path, curves, Metadata("", form="golden", steps=last_step, decimals=_GOLDEN_DECIMALS, notes=notes))


def _reach(recorded: list[int], entry: dict[str, Any]) -> int:
    """The declared end, if only the sampling keeps the last recorded step short of it. A run may have died."""
    last, end, interval = max(recorded, default=0), entry.get("end_step"), entry.get("step_interval")
    return (
        entry["end_step"]
        if _is_step(end) and _is_step(interval) and 0 < entry["end_step"] - last < entry["step_interval"]
        else last
    )


def _is_step(number: Any) -> bool:
    return type(number) is int and 0 <= number <= limits.STEPS


def _golden_values(place: str, entry: Any) -> dict[int, float | None]:
    """None where a step was not recorded."""
    remedy = "Golden values look like {metric: {start_step, end_step, step_interval, values}}."
    values = entry.get("values") if isinstance(entry, dict) else None
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(values, dict):
        pairs = ((int(key) if re.fullmatch(r"[0-9]{1,9}", key) else key, value) for key, value in values.items())
    elif isinstance(values, list) and _is_step(entry.get("start_step")) and _is_step(entry.get("step_interval")):
        # The older layout counts from 0, and its first value is the first step's.
        first, interval = max(entry["start_step"], 1), max(entry["step_interval"], 1)
        pairs = ((first + index * interval, value) for index, value in enumerate(values))
    else:
        raise RecordError(f"{place} has no values by step. {remedy}")
    found: dict[int, float | None] = {}
    for step, value in pairs:
        try:
            if not _is_step(step) or step in found or isinstance(value, bool):
                raise ValueError
            found[step] = None if value == "nan" else float(value)
        except (TypeError, ValueError, OverflowError):
            raise RecordError(f"{place} has {value!r:.40} at step {step!r:.40}, not one number. {remedy}") from None
    return found


def parse_json(path: Path) -> Any:
    """A header line above it is passed over."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} is there twice")
        return found

    limits.require_size(path, limits.JSON_BYTES, "a JSON file")
    content = "".join(map(text.without_prefixes, text.clean_lines(path)))
    start = re.search(r"^[ \t]*\{", content, re.MULTILINE)
    header = content[: start.start() if start else 0]
    try:
        return json.loads("\n" * header.count("\n") + content[len(header) :], object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{path} is not valid JSON, or is cut short: {error}. Save it again, whole.") from None


def read_losses(path: Path) -> Record | None:
    """None if no line is a step and a loss."""
    texts: dict[int, str] = {}
    unended = None
    for number, raw in enumerate(text.clean_lines(path), 1):
        line = text.without_prefixes(raw).partition("#")[0].strip()
        if found := _LOSS_LINE.fullmatch(line):
            step, value = int(found[1]), found[2]
            if repr(float(texts.setdefault(step, value))) != repr(float(value)):
                raise RecordError(
                    f"{path}, line {number}: step {step} has the loss {value}, and earlier {texts[step]}. "
                    "Keep the lines of one rank and one run."
                )
            unended = None if raw.endswith("\n") else step
        elif texts and re.search(r"\d", line):
            cause = "is not a step and a loss" if raw.endswith("\n") else "is cut short"
            raise RecordError(f"{path}, line {number}: {line!r:.80} {cause}. Correct or remove that line.")
        elif re.match(r"\d+[\s,;]+[-+.\d]+\S*$", line) or re.search(r"\s\d+\s+\d+\.\d{4,}$", line):
            raise RecordError(f"{path}, line {number}: {line!r:.80} is not a step and a loss. Write them as `1 8.05`.")
    if not texts:
        return None
    whole = [value for step, value in texts.items() if step != unended]
    if unended is not None and whole and _looks_cut(texts[unended], whole):
        raise RecordError(
            f"{path}: the last line, for step {unended}, is cut short at {texts[unended]}. Complete or remove it."
        )
    decimals = _decimals(list(texts.values()))
    losses = {step: float(value) if decimals is not None else _as_meant(value) for step, value in texts.items()}
    metadata = Metadata("", form="losses", steps=max(texts), decimals=decimals)
    return _record(path, {("loss", "loss"): losses}, metadata)


def _single(written: str) -> np.float32:
    with np.errstate(over="ignore"):
        return np.float32(written)


def _is_fp32(written: str) -> bool:
    return not math.isfinite(float(written)) or float(_single(written)) == float(written)


def _places(written: str) -> int:
    return -int(Decimal(written).as_tuple().exponent) if math.isfinite(float(written)) else 0


def _looks_cut(last: str, others: list[str]) -> bool:
    if all(map(_is_fp32, others)):
        return not _is_fp32(last)
    return len(others) > 1 and len(set(map(_places, others))) == 1 and _places(others[0]) - _places(last) > 0


def _decimals(texts: list[str]) -> int | None:
    """None at full precision: nine digits, or the fewest that tell FP32 values apart."""
    digits = {written: len(Decimal(written).as_tuple().digits) for written in texts if math.isfinite(float(written))}
    most = max(digits.values(), default=0)
    is_shortest = most == _FP32_DIGITS - 1 and all(str(_single(written)) == written for written in texts)
    if all(map(_is_fp32, texts)) or most >= _FP32_DIGITS or is_shortest:
        return None
    return max(0, min(_places(written) for written, count in digits.items() if count == most))


def _as_meant(written: str) -> float:
    """The FP32 value that prints like this, if there is one."""
    single = float(_single(written))
    is_print = (
        math.isfinite(single) and abs(Decimal(single) - Decimal(written)) <= Decimal(1).scaleb(-_places(written)) / 2
    )
    return single if is_print else float(written)


def _record(path: Path, curves: Curves, metadata: Metadata) -> Record:
    rows = [
        {"step": step, "kind": kind, "name": name, "value": value, "dtype": PRINTED, "shape": [], "replica": False}
        | {"digest": digests.of_bytes(struct.pack("<d", value)), "non_finite": int(not math.isfinite(value))}
        for (kind, name), values in curves.items()
        for step, value in values.items()
    ]
    rows.sort(key=lambda row: (row["step"], KINDS.index(row["kind"])))
    return Record(pa.Table.from_pylist(rows, SCHEMA), metadata.as_foreign(), path)
