"""Hold a run's norms against its tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checks.base import Check, Finding, is_round
from accuracy_kit.records.schema import Metadata, Record

# Far above the rounding of an FP32 sum in blocks, and far below what one tensor counted twice adds.
NORM_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.02
# torch's norm on the CPU adds a tensor's squares nearly one by one, so its error grows with their number.
_ERROR_OF_AN_ELEMENT = 2e-9
_WITNESSES = 3
_COLUMNS = ("step", "name", "rank", "digest", "dtype", "shape", "norm", "max_abs", "non_finite", "replica")
_COUNT = "{norm} at step {step}{place} covers {counted:,} elements, but the model has {size:,}: it "
_VALUE = "{norm} at step {step}{place} is {value:.7g}, but its tensors have the norm {expected:.7g}"


class _Total(NamedTuple):
    size: int
    norm: float
    """It is NaN if a value is not finite."""
    is_split: bool


@dataclass
class _Alike:
    """The steps whose norms agree in three digits."""

    first_step: int = 0
    count: int = 0
    is_steady: bool = True
    sums: list[np.ndarray] = field(default_factory=list)
    """Of the first few: the squares of the tensors' norms, added up in turn."""
    norm: float = 0.0


class Norms(Check):
    codes = ("norm-miscounted",)
    sentences = {
        "too many": _COUNT + "counts replicas more than once",
        "too few": _COUNT + "leaves shards out",
        "wrong": _VALUE,
        "multiple": _VALUE + ": as if each were counted {times} times",
        "hidden": "the script's own clipping leaves the gradients with the norm {value:.6g} in {steps} steps from step "
        "{step}. That is {threshold:.1g} over the square root of {times}, as when its norm counts each gradient on "
        "{times} ranks",
    }

    def __init__(self) -> None:
        self._is_hidden = True
        self._by_norm = defaultdict[str, _Alike](_Alike)

    def read(self, window: Record) -> Iterator[Finding]:
        options = window.metadata.profile.get("record", {})
        if options.get("exclude") or "*" not in options.get("include", "*"):
            return
        yield from _miscounted(window)
        self._is_hidden = self._is_hidden and window.metadata.ranks > 1 and "grad_norm" not in window.kinds
        if self._is_hidden and "clipped_grad" in window.kinds:
            self._follow_results(window.of_kind("clipped_grad", columns=_COLUMNS))

    def _follow_results(self, rows: pa.Table) -> None:
        """A script's own clipping shows only in its result: the norm that the gradients end with, step after step."""
        for step, total in _totals_of(rows).items():
            if not total.is_split and 0 < total.norm < math.inf:
                alike = self._by_norm[f"{total.norm:.3g}"]
                if not alike.count:
                    alike.first_step, alike.norm = step, total.norm
                alike.count += 1
                alike.is_steady &= math.isclose(total.norm, alike.norm, rel_tol=NORM_TOLERANCE)
                if alike.is_steady and alike.count <= _WITNESSES:
                    alike.sums.append(np.cumsum(norms_of(rows.filter(pc.field("step") == step)) ** 2))

    def findings_in_rows(self, metadata: Metadata) -> Iterator[Finding]:
        alike = max(self._by_norm.values(), key=lambda alike: alike.count, default=_Alike())
        if not self._is_hidden or alike.count < _WITNESSES or not alike.is_steady or _is_in_parts(alike.sums):
            return
        norm, step = alike.norm, alike.first_step
        divisors = (count for count in range(2, metadata.ranks + 1) if not metadata.ranks % count)
        counts = (count for count in divisors if is_round(norm * math.sqrt(count), 1))
        if not is_round(norm, 2) and (count := next(counts, None)):
            facts = {"value": norm, "steps": alike.count, "threshold": norm * math.sqrt(count), "times": count}
            yield Finding("norm-miscounted", step, "hidden", **facts)


def _is_in_parts(sums: list[np.ndarray]) -> bool:
    """Two parts that are each clipped to 1 also end with the square root of 2."""
    if len(set(map(len, sums))) > 1:
        return True
    inner = (sums[0] > 0.01 * sums[0][-1]) & (sums[0] < 0.99 * sums[0][-1])
    return bool((np.isclose(sums[0], sums[1], rtol=1e-3) & np.isclose(sums[0], sums[2], rtol=1e-3) & inner).any())


def _miscounted(record: Record) -> Iterator[Finding]:
    for norm_kind, tensor_kind in (("grad_norm", "grad"), ("param_norm", "weight")):
        is_of_all = norm_kind in record.metadata.capabilities.get("norms_of_all", ())
        norms = [row for row in record.of_kind(norm_kind).to_pylist() if is_of_all or row["counted"] is not None]
        # A rank's own norm is a part of a sum that torch has yet to take.
        norms = [row for row in norms if row["value"] is not None and (row["rank"] is None or row["replica"])]
        if not norms:
            continue
        tensors = record.of_kind(tensor_kind, columns=_COLUMNS)
        if copies := [name for _, *others in record.metadata.ties for name in others]:
            tensors = tensors.filter(~pc.field("name").isin(copies))
        totals = _totals_of(tensors)
        for row in (row for row in norms if row["step"] in totals):
            if facts := _why_wrong(row, totals[row["step"]], tensors, record):
                place = "" if row["rank"] is None else f" on rank {row['rank']}"
                yield Finding("norm-miscounted", row["step"], norm=norm_kind, place=place, **facts)
                break


def _why_wrong(row: dict[str, Any], total: _Total, tensors: pa.Table, record: Record) -> dict[str, Any] | None:
    if row["counted"] not in (None, total.size) and not total.is_split:
        sign = "too many" if row["counted"] > total.size else "too few"
        return {"sign": sign, "counted": row["counted"], "size": total.size}
    # FP32 squares vanish below 1e-19 and overflow above 1e19, so only norms between can be judged.
    if not 1e-15 < total.norm < 1e18 or math.isclose(row["value"], total.norm, rel_tol=NORM_TOLERANCE):
        return None
    rows = tensors.filter(pc.field("step") == row["step"]).to_pylist()
    if any(own["replica"] for own in rows):
        return None
    readings = _other_readings(rows, record) if row["kind"] == "grad_norm" and row["counted"] is None else []
    tolerance = _tolerance(rows) if readings else NORM_TOLERANCE
    if any(math.isclose(row["value"], norm, rel_tol=tolerance) for norm in (total.norm, *readings)):
        return None
    expected = readings[0] if total.is_split and readings else total.norm
    ratio = row["value"] / expected
    is_multiple = 1.4 < ratio < 1.01 * math.sqrt(record.metadata.ranks) and abs(ratio**2 - round(ratio**2)) < 0.01
    facts = {"sign": "wrong", "value": row["value"], "expected": expected}
    return facts | {"sign": "multiple", "times": round(ratio**2)} if is_multiple else facts


def _other_readings(rows: list[dict[str, Any]], record: Record) -> list[float]:
    """A script's norm may count equal copies once, leave out what no optimizer holds, or be the largest value."""
    received = record.of_kind("clipped_grad", columns=("step", "name"))
    held = set(received.filter(pc.field("step") == rows[0]["step"])["name"].to_pylist())
    shards = {(row["name"], row["digest"]): row["norm"] for row in rows}
    distinct = {row["digest"]: row["norm"] for row in rows}
    of_held = [norm for (name, _), norm in shards.items() if name in held]
    return [
        *(math.hypot(*norms) for norms in (shards.values(), distinct.values(), of_held)),
        max(row["max_abs"] for row in rows),
    ]


def _tolerance(rows: list[dict[str, Any]]) -> float:
    largest = max(math.prod(row["shape"]) for row in rows)
    is_half = any(row["dtype"] not in ("float32", "float64") for row in rows)
    return max(_HALF_TOLERANCE if is_half else NORM_TOLERANCE, min(largest * _ERROR_OF_AN_ELEMENT, 0.2))


def _totals_of(rows: pa.Table) -> dict[int, _Total]:
    sizes, lengths = np.ones(len(rows)), pc.list_value_length(rows["shape"]).to_numpy()
    starts = (np.cumsum(lengths) - lengths)[lengths > 0]
    sizes[lengths > 0] = np.multiply.reduceat(pc.list_flatten(rows["shape"]).to_numpy(), starts) if len(starts) else 1
    steps, places = np.unique(rows["step"].to_numpy(), return_inverse=True)
    terms = sizes, norms_of(rows) ** 2, rows["rank"].is_valid().to_numpy()
    totals = (np.bincount(places, values) for values in terms)
    return {
        int(step): _Total(int(size), math.sqrt(sum_), bool(split))
        for step, size, sum_, split in zip(steps, *totals, strict=True)
    }


def norms_of(rows: pa.Table) -> np.ndarray:
    return np.where(rows["non_finite"].fill_null(0).to_numpy() > 0, np.nan, rows["norm"].to_numpy())
