"""Hold a run's norms against its tensors, and its clipped gradients against the factor."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import equal_digests, partners
from accuracy_kit.compare.result import Finding
from accuracy_kit.records.audit.step import and_more, is_round
from accuracy_kit.records.schema import Record

# Far above the rounding of an FP32 sum in blocks, and far below what one tensor counted twice adds.
NORM_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.02
# torch's norm on the CPU adds a tensor's squares nearly one by one, so its error grows with their number.
_ERROR_OF_AN_ELEMENT = 2e-9
_FACTOR_TOLERANCE = 0.02
COLUMNS = ("step", "name", "rank", "digest", "dtype", "shape", "norm", "max_abs", "non_finite", "replica")


class _Total(NamedTuple):
    size: int
    norm: float
    """It is NaN if a value is not finite."""
    is_split: bool


def norm_miscounted(record: Record) -> Iterator[Finding]:
    if not has_all_tensors(record):
        return
    for norm_kind, tensor_kind in (("grad_norm", "grad"), ("param_norm", "weight")):
        is_of_all = norm_kind in record.metadata.capabilities.get("norms_of_all", ())
        norms = [row for row in record.of_kind(norm_kind).to_pylist() if is_of_all or row["counted"] is not None]
        # A rank's own norm is a part of a sum that torch has yet to take.
        norms = [row for row in norms if row["value"] is not None and (row["rank"] is None or row["replica"])]
        if not norms:
            continue
        tensors = _without_copies(record, tensor_kind)
        totals = totals_of(tensors)
        for row in (row for row in norms if row["step"] in totals):
            if cause := _why_wrong(row, totals[row["step"]], tensors, record):
                rank = "" if row["rank"] is None else f" on rank {row['rank']}"
                yield Finding("norm-miscounted", f"{norm_kind} at step {row['step']}{rank} {cause}", row["step"])
                break


def has_all_tensors(record: Record) -> bool:
    options = record.metadata.profile.get("record", {})
    return not options.get("exclude") and "*" in options.get("include", "*")


def _without_copies(record: Record, kind: str) -> pa.Table:
    tensors = record.of_kind(kind, columns=COLUMNS)
    copies = [name for _, *others in record.metadata.ties for name in others]
    return tensors.filter(~pc.field("name").isin(copies)) if copies else tensors


def _why_wrong(row: dict[str, Any], total: _Total, tensors: pa.Table, record: Record) -> str | None:
    if row["counted"] not in (None, total.size) and not total.is_split:
        error = "counts replicas more than once" if row["counted"] > total.size else "leaves shards out"
        return f"covers {row['counted']:,} elements, but the model has {total.size:,}: it {error}"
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
    told = f"is {row['value']:.7g}, but its tensors have the norm {expected:.7g}"
    ratio = row["value"] / expected
    if 1.4 < ratio < 1.01 * math.sqrt(record.metadata.ranks) and abs(ratio**2 - round(ratio**2)) < 0.01:
        told += f": as if each were counted {round(ratio**2)} times"
    return told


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


def totals_of(rows: pa.Table) -> dict[int, _Total]:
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


def clipping_off(record: Record) -> Iterator[Finding]:
    threshold = record.metadata.clip_grad
    if not threshold:
        return
    before, after = (
        record.of_kind(kind, columns=("step", "name", "rank", "digest")) for kind in ("grad", "clipped_grad")
    )
    partner = partners(after, before, ("step", "name", "rank"))
    steps = after["step"].to_numpy()
    untouched = set(np.unique(steps)) - set(np.unique(steps[~equal_digests(after, before, partner)]))
    untouched -= set(record.skipped_steps.to_pylist())
    for row in record.of_kind("grad_norm").to_pylist():
        # Within 1% of the threshold, scaling may round back to the same BF16 gradients.
        if row["step"] in untouched and 1.01 * threshold < row["value"] < math.inf:
            message = (
                f"the gradient norm at step {row['step']} is {row['value']:.6g}, above clip_grad = {threshold:g}, "
                "but the optimizer received the gradients unscaled"
            )
            yield Finding("clipping-off", message, row["step"])
            return


def wrong_factor(record: Record) -> Iterator[Finding]:
    """In the steps that were clipped by one norm, the gradients must be scaled by its factor."""
    norms, factors = (_single_values(record, kind) for kind in ("grad_norm", "clip_coef"))
    skipped = set(record.skipped_steps.to_pylist())
    factors = {step: factor for step, factor in factors.items() if 0 < factor < 0.95 and step not in skipped}
    if not factors:
        return
    columns = ("step", "name", "rank", "norm", "non_finite")
    before, after = (record.of_kind(kind, columns=columns) for kind in ("grad", "clipped_grad"))
    partner = partners(after, before, ("step", "name", "rank"))
    after = after.filter(partner >= 0)
    steps, old, new = after["step"].to_numpy(), norms_of(before)[partner[partner >= 0]], norms_of(after)
    is_of_all = "grad_norm" in record.metadata.capabilities.get("norms_of_all", ())
    for step in sorted(factors.keys() & norms.keys()):
        span = slice(*np.searchsorted(steps, [step, step + 1]))
        # Small tensors may underflow as they are scaled, and a script may drop a gradient on purpose.
        judged = np.flatnonzero((old[span] > 1e-3 * norms[step]) & (new[span] > 0)) + span.start
        shares = new[judged] / old[judged]
        if np.allclose(shares, factors[step], rtol=_FACTOR_TOLERANCE, atol=0):
            continue
        counts_all = is_of_all or math.isclose(np.linalg.norm(old[span]), norms[step], rel_tol=NORM_TOLERANCE)
        is_left = np.isclose(shares, 1, rtol=1e-6)
        if counts_all and np.linalg.norm(old[judged][is_left]) > 0.1 * norms[step] * (not is_of_all):
            names = list(dict.fromkeys(after["name"].take(judged[is_left]).to_pylist()))
            told = f"the gradients were to be scaled by {factors[step]:.6g} at step {step}, and the optimizer received"
            yield Finding("clipping-off", f"{told} that of {and_more(names)} unscaled", step)
            return
        if is_of_all and np.allclose(shares, shares[0], rtol=_FACTOR_TOLERANCE, atol=0):
            yield from _scaled_again(step, norms[step], factors[step], float(np.median(shares)))
            return


def _scaled_again(step: int, norm: float, factor: float, share: float) -> Iterator[Finding]:
    threshold, rest = norm * factor, share / factor
    if is_round(threshold * rest, 1) and not is_round(threshold, 1):
        return  # the threshold was multiplied to make up for it
    if rest < 1 / 100 and math.isclose(math.log2(rest), round(math.log2(rest)), abs_tol=0.01):
        message = (
            f"the gradients of step {step} were clipped to {threshold:.4g} and only then divided by "
            f"{2 ** -round(math.log2(rest))}, as by a loss scale, so the threshold in effect is "
            f"{threshold * rest:.3g}. Unscale before clipping"
        )
        yield Finding("clipped-before-unscaling", message, step)
    else:
        message = (
            f"clipping to {threshold:.4g} takes the factor {factor:.6g} at step {step}, but the optimizer received "
            f"the gradients times {share:.6g}"
        )
        yield Finding("clipping-wrong", message, step)


def _single_values(record: Record, kind: str) -> dict[int, float]:
    """Of the steps in which all rows of the kind agree."""
    values = defaultdict(set)
    for row in record.of_kind(kind, columns=("step", "value")).to_pylist():
        values[row["step"]].add(row["value"])
    return {step: value for step, (value, *others) in values.items() if not others and value is not None}
