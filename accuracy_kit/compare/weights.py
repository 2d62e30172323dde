"""Faults in how a user's weights move, which one run shows."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.finding import Finding
from accuracy_kit.compare.pairing import equal_digests, partners
from accuracy_kit.records.schema import AMP_SKIPPED, Record


def skipped_steps(record: Record) -> list[int]:
    """Those that AMP's scaler skipped because the gradients overflowed, which is its normal work."""
    marks = record.rows.filter((pc.field("value") > 0) & (pc.field("kind") == "optimizer"))
    return marks.filter(pc.starts_with(marks["name"], AMP_SKIPPED))["step"].to_pylist()


def stuck_weights(record: Record) -> Iterator[Finding]:
    """Frozen and unused parameters have no gradient, and a half-precision one may rightly lose every update."""
    if len(record.of_kind("cast_weight")):
        return  # the reference training, whose weights stale-weights follows
    real_steps = ~pc.field("step").isin(pa.array(skipped_steps(record), pa.int32()))
    weights = _by_name(
        record.of_kind("weight"), digest="count_distinct", step="count_distinct", max_abs="max", dtype="min"
    )
    gradients = _by_name(
        record.of_kind("grad").filter(real_steps & (pc.field("max_abs") > 0)), max_abs="max", step="count_distinct"
    )
    received = _by_name(record.of_kind("clipped_grad").filter(real_steps), max_abs="max")
    rates = _by_name(record.of_kind("lr").filter(real_steps), value="max")
    lowest, highest = (pick((rate["value"] for rate in rates.values()), default=0.0) for pick in (min, max))
    stuck = []
    for name, gradient in gradients.items():
        weight = weights.get(name)
        if not weight or weight["digest"] > 1 or gradient["step"] < 2:
            continue
        if name not in received:
            stuck.append((name, "no optimizer holds it"))
        elif highest == 0 and rates:
            stuck.append((name, "the learning rate is 0 throughout"))
        elif (
            weight["dtype"] in ("float32", "float64")
            and lowest * min(received[name]["max_abs"], 1) > 1e-6 * weight["max_abs"]
        ):
            stuck.append((name, "the optimizer's updates do not reach it"))
    if stuck:
        (name, cause), more = stuck[0], f" (and {len(stuck) - 1} more)" if len(stuck) > 1 else ""
        advice = "" if name in received else ". If that is intended, set requires_grad to False"
        yield Finding(
            "stuck-weights",
            f"{name}{more} has gradients but never moves: {cause}{advice}",
            record.metadata.first_step + 1,
        )


def _by_name(rows: pa.Table, **aggregates: str) -> dict[str, dict]:
    grouped = rows.select(["name", *aggregates]).group_by("name", use_threads=False).aggregate(list(aggregates.items()))
    return {row["name"]: {key: row[f"{key}_{how}"] for key, how in aggregates.items()} for row in grouped.to_pylist()}


def untied_weights(record: Record) -> Iterator[Finding]:
    """A tied weight has a row under its first name only. Its other names get rows once they come apart."""
    weights = record.of_kind("weight") if record.metadata.ties else record.rows.slice(0, 0)
    for first, *others in record.metadata.ties:
        original, copies = weights.filter(pc.field("name") == first), weights.filter(pc.field("name").isin(others))
        partner = partners(copies, original, ("step", "rank"))
        for row in copies.filter((partner >= 0) & ~equal_digests(copies, original, partner)).slice(0, 1).to_pylist():
            message = f"{row['name']} should be tied to {first}, but they differ at step {row['step']}"
            yield Finding("tied-weights-differ", message, row["step"])
