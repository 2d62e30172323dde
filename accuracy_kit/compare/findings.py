"""Faults that one run shows by itself, worked out from its numbers alone."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.finding import Finding
from accuracy_kit.compare.pairing import equal_digests, partners, row_at
from accuracy_kit.compare.weights import Movement, skipped_steps, untied_weights
from accuracy_kit.records.schema import SCHEMA, Metadata, Record

# Masks and running statistics may hold infinities by design, and a checkpoint holds those too.
_MAY_BE_NON_FINITE = ("input", "activation", "buffer", "checkpoint")
# Under AMP these are scaled until they overflow, and then the step is skipped.
_MAY_OVERFLOW = ("loss", "grad", "grad_norm", "clip_coef", "clipped_grad")
# Far above the rounding of any FP32 sum, and far below what one tensor counted twice adds.
_NORM_TOLERANCE = 1e-4
_IDENTITY = ("step", "name", "rank", "digest")


def findings_of(record: Record) -> list[Finding]:
    """The first sign of each fault, earliest first."""
    survey = Survey(record.metadata)
    survey.add(record)
    return survey.findings()


class Survey:
    """It takes a record whole, or in parts that each hold whole steps."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._found, self._movement = metadata, list[Finding](), Movement()
        self._last_weights = SCHEMA.empty_table()

    def add(self, record: Record) -> None:
        self._found += _non_finite(record)
        if self._metadata.form != "run" or not len(record.rows):
            return
        for check in (_norm_miscounted, _clipping_off, _replicas_differ, untied_weights):
            self._found += check(record)
        weights = pa.concat_tables([self._last_weights, record.of_kind("compute_weight", "cast_weight")])
        if len(weights):
            self._found[:0] = _stale_weights(dataclasses.replace(record, rows=weights))
            self._last_weights = weights.filter(pc.equal(weights["step"], pc.max(weights["step"])))
        self._movement.add(record)

    def findings(self) -> list[Finding]:
        return settle([*self._found, *self._movement.stuck_weights(self._metadata.first_step + 1)], self._metadata)


def settle(findings: Iterable[Finding], metadata: Metadata) -> list[Finding]:
    """Keep the earliest of each code, and mark those that the profile accepts."""
    accepted = metadata.profile.get("allow_findings", [])
    earliest: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: (finding.step, finding.code != "non-finite")):
        earliest.setdefault(finding.code, finding)
    return [Finding(code, found.message, found.step, code in accepted) for code, found in earliest.items()]


def _non_finite(record: Record) -> Iterator[Finding]:
    suspect = record.rows["non_finite"].fill_null(0).to_numpy() > 0
    if suspect.any():
        in_skipped_step = np.isin(record.rows["step"].to_numpy(), skipped_steps(record).to_numpy())
        suspect &= ~(record.is_of(*_MAY_BE_NON_FINITE) | (in_skipped_step & record.is_of(*_MAY_OVERFLOW)))
    if suspect.any():
        row = row_at(record.rows, int(suspect.argmax()))
        message = f"{row['kind']} {row['name']} has {row['non_finite']:,} NaN or infinite values at step {row['step']}"
        yield Finding("non-finite", message, row["step"])


def _stale_weights(record: Record) -> Iterator[Finding]:
    used = _logical(record.of_kind("compute_weight"))
    due = _a_step_later(_logical(record.of_kind("cast_weight")))
    partner = partners(used, due, ("step", "name"))
    # A NaN's bits depend on which kernel cast it.
    finite = used["non_finite"].fill_null(0).to_numpy() == 0
    wrong = used.filter((partner >= 0) & finite & ~equal_digests(used, due, partner))
    if not len(wrong):
        return
    step = row_at(wrong, 0)["step"]
    wrong, before = wrong.filter(pc.field("step") == step), _a_step_later(used)
    which = f"{row_at(wrong, 0)['name']}{f' and {len(wrong) - 1} more' if len(wrong) > 1 else ''}"
    if equal_digests(wrong, before, partners(wrong, before, ("step", "name"))).all():
        moved = f"the optimizer moved the main weights in step {step - 1}"
        cause = f"{moved}, but step {step} ran on the old compute weights"
    else:
        cause = f"step {step} ran on compute weights that are not the main weights rounded to their dtype"
    yield Finding("stale-weights", f"{cause} ({which})", step)


def _norm_miscounted(record: Record) -> Iterator[Finding]:
    for norm_kind, tensor_kind in (("grad_norm", "grad"), ("param_norm", "weight")):
        norms = record.of_kind(norm_kind).filter(pc.field("counted").is_valid()).to_pylist()
        totals = (
            _totals(record.of_kind(tensor_kind, columns=("step", "rank", "shape", "norm", "non_finite")))
            if norms
            else {}
        )
        for row in (row for row in norms if row["step"] in totals):
            size, expected = totals[row["step"]]
            if row["counted"] != size:
                error = "counts replicas more than once" if row["counted"] > size else "leaves shards out"
                cause = f"covers {row['counted']:,} elements, but the model has {size:,}: it {error}"
            # FP32 squares vanish below 1e-19 and overflow above 1e19, so only norms between can be judged.
            elif 1e-15 < expected < 1e18 and not math.isclose(row["value"], expected, rel_tol=_NORM_TOLERANCE):
                cause = f"is {row['value']:.7g}, but its tensors have the norm {expected:.7g}"
            else:
                continue
            yield Finding("norm-miscounted", f"{norm_kind} at step {row['step']} {cause}", row["step"])
            break


def _totals(rows: pa.Table) -> dict[int, tuple[int, float]]:
    """Each step's element count and norm, where its rows are all logical. The norm is NaN if a value is not finite."""
    sizes, lengths = np.ones(len(rows)), pc.list_value_length(rows["shape"]).to_numpy()
    starts = (np.cumsum(lengths) - lengths)[lengths > 0]
    sizes[lengths > 0] = np.multiply.reduceat(pc.list_flatten(rows["shape"]).to_numpy(), starts) if len(starts) else 1
    squares = np.where(rows["non_finite"].fill_null(0).to_numpy() > 0, np.nan, rows["norm"].to_numpy() ** 2)
    steps, places = np.unique(rows["step"].to_numpy(), return_inverse=True)
    totals = (np.bincount(places, values) for values in (sizes, squares, rows["rank"].is_valid().to_numpy()))
    return {
        int(step): (int(size), math.sqrt(sum_))
        for step, size, sum_, split in zip(steps, *totals, strict=True)
        if not split
    }


def _clipping_off(record: Record) -> Iterator[Finding]:
    threshold = record.metadata.clip_grad
    if not threshold:
        return
    before, after = (record.of_kind(kind, columns=_IDENTITY) for kind in ("grad", "clipped_grad"))
    partner = partners(after, before, ("step", "name", "rank"))
    steps = after["step"].to_numpy()
    untouched = set(np.unique(steps)) - set(np.unique(steps[~equal_digests(after, before, partner)]))
    for row in record.of_kind("grad_norm").to_pylist():
        # Within 1% of the threshold, scaling may round back to the same BF16 gradients.
        if row["step"] in untouched and 1.01 * threshold < row["value"] < math.inf:
            message = (
                f"the gradient norm at step {row['step']} is {row['value']:.6g}, above clip_grad = {threshold:g}, "
                "but the optimizer received the gradients unscaled"
            )
            yield Finding("clipping-off", message, row["step"])
            return


def _replicas_differ(record: Record) -> Iterator[Finding]:
    if pc.any(record.rows["replica"]).as_py():
        rows = record.rows.filter(record.rows["replica"])
        first = row_at(rows, 0)
        twins = rows.filter(partners(rows, rows.slice(0, 1), ("step", "kind", "name")) == 0)
        ranks = defaultdict(list)
        for row in twins.to_pylist():
            ranks[row["digest"]].append(row["rank"])
        camps = " against ".join(f"ranks {camp[:8]}" for camp in list(ranks.values())[:4])
        message = f"copies of {first['kind']} {first['name']} differ at step {first['step']}: {camps}"
        yield Finding("replicas-differ", message, first["step"])


def _logical(rows: pa.Table) -> pa.Table:
    return rows.filter(pc.field("rank").is_null())


def _a_step_later(rows: pa.Table) -> pa.Table:
    return rows.set_column(0, "step", pc.add(rows["step"], pa.scalar(1, pa.int32())))
