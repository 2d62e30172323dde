"""Faults that one run shows by itself, worked out from its numbers alone."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checks import clipping
from accuracy_kit.checks.hidden_norm import HiddenNorm
from accuracy_kit.checks.movement import Movement
from accuracy_kit.compare.pairing import equal_digests, partners, row_at
from accuracy_kit.compare.result import Finding, settle
from accuracy_kit.records.kinds import Is, kinds_that
from accuracy_kit.records.schema import SCHEMA, Metadata, Record

_MAY_BE_NON_FINITE = kinds_that(Is.unbounded)
_MAY_OVERFLOW = ("loss", *kinds_that(Is.scaled))
_IDENTITY = ("step", "name", "rank", "digest")


def findings_of(record: Record) -> list[Finding]:
    """The first sign of each fault, earliest first."""
    survey = Survey(record.metadata)
    for window in record.windows():
        survey.add(window)
    return survey.findings()


class Survey:
    """It takes a record whole, or in parts that each hold whole steps."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._found, self._movement = metadata, list[Finding](), Movement()
        self._last_weights, self._hidden_norm = SCHEMA.empty_table(), HiddenNorm(metadata.ranks)

    def add(self, record: Record) -> None:
        self._found += _non_finite(record)
        if not self._metadata.is_run or not len(record.rows):
            return
        for check in _CHECKS:
            self._found += check(record)
        weights = pa.concat_tables([self._last_weights, record.of_kind("compute_weight", "cast_weight")])
        if len(weights) and not self._metadata.capabilities.get("rounds_stochastically"):
            self._found[:0] = _stale_weights(dataclasses.replace(record, rows=weights))
            self._last_weights = weights.filter(pc.equal(weights["step"], pc.max(weights["step"])))
        self._movement.add(record)
        self._hidden_norm.add(record)

    def findings(self) -> list[Finding]:
        metadata = self._metadata
        observed = [Finding(**observation) for observation in metadata.observations if observation["code"]]
        over_time = [*self._hidden_norm.findings(), *self._movement.stuck_weights(metadata.first_step + 1)]
        return settle([*self._found, *observed, *over_time], metadata)


def notes_on(metadata: Metadata) -> list[str]:
    """What would be a fault in some trainings, and is intended in others."""
    return [observation["message"] for observation in metadata.observations if not observation["code"]]


def _non_finite(record: Record) -> Iterator[Finding]:
    suspect = record.rows["non_finite"].fill_null(0).to_numpy() > 0
    if suspect.any():
        in_skipped_step = np.isin(record.rows["step"].to_numpy(), record.skipped_steps.to_numpy())
        is_excused = record.is_of(*_MAY_BE_NON_FINITE) | (in_skipped_step & record.is_of(*_MAY_OVERFLOW))
        is_mask = pc.is_in(record.rows["name"], pa.array(record.metadata.masks, pa.string())).to_numpy()
        is_excused |= is_mask & record.is_of("weight", "compute_weight", "cast_weight")
        suspect &= ~is_excused | _is_broken_if_saved(record)
    if suspect.any():
        row = row_at(record.rows, int(suspect.argmax()))
        when = f" at step {row['step']}" if record.has_steps else ""
        what = " ".join(dict.fromkeys([row["kind"], row["name"]]))
        message = f"{what} has {row['non_finite']:,} NaN or infinite values{when}"
        yield Finding("non-finite", message, row["step"])


def _is_broken_if_saved(record: Record) -> np.ndarray:
    """A checkpoint does not say which tensors are trained, but no mask holds a NaN or is called a weight."""
    names = record.rows["name"]
    has_nan = pc.is_in(names, pa.array(record.metadata.with_nan, pa.string()))
    is_weight = pc.ends_with(names, "weight")
    for mask in record.metadata.masks:
        is_weight = pc.and_not(is_weight, pc.ends_with(names, mask))
    is_left = record.is_of("checkpoint", "saved", "exit_weight")
    return (record.is_of("checkpoint") & has_nan.to_numpy()) | (is_left & is_weight.to_numpy())


def _stale_weights(record: Record) -> Iterator[Finding]:
    # If the ranks agree on a main weight and not on its compute weight, some rank's is wrong.
    used = record.of_kind("compute_weight").filter(pc.field("rank").is_null() | pc.field("replica"))
    due = _a_step_later(_logical(record.of_kind("cast_weight")))
    partner = partners(used, due, ("step", "name"))
    # A NaN's bits depend on which kernel cast it.
    finite = used["non_finite"].fill_null(0).to_numpy() == 0
    wrong = used.filter((partner >= 0) & finite & ~equal_digests(used, due, partner))
    if not len(wrong):
        return
    step = row_at(wrong, 0)["step"]
    wrong, before = wrong.filter(pc.field("step") == step), _a_step_later(used)
    first, *others = pc.unique(wrong["name"]).to_pylist()
    which = f"{first} and {len(others)} more" if others else first
    if equal_digests(wrong, before, partners(wrong, before, ("step", "name", "rank"))).all():
        moved = f"the optimizer moved the main weights in step {step - 1}"
        cause = f"{moved}, but step {step} ran on the old compute weights"
    else:
        cause = f"step {step} ran on compute weights that are not the main weights rounded to their dtype"
    yield Finding("stale-weights", f"{cause} ({which})", step)


def _replicas_differ(record: Record) -> Iterator[Finding]:
    rows = record.rows.filter(record.rows["replica"])
    # The copies that are in use still have their compute weights and gradients held against each other.
    spares = pa.array(record.metadata.spares, pa.string())
    rows = rows.filter((pc.field("kind") != "weight") | ~pc.field("name").isin(spares))
    if len(rows):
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


def _untied_weights(record: Record) -> Iterator[Finding]:
    """A tied weight has a row under its first name only. Its other names get rows once they come apart."""
    if not record.metadata.ties:
        return
    rows = record.of_kind("compute_weight", "weight", columns=("kind", *_IDENTITY))
    for first, *others in record.metadata.ties:
        original, copies = rows.filter(pc.field("name") == first), rows.filter(pc.field("name").isin(others))
        partner = partners(copies, original, ("step", "kind", "rank"))
        for row in copies.filter((partner >= 0) & ~equal_digests(copies, original, partner)).slice(0, 1).to_pylist():
            message = f"{row['name']} should be tied to {first}, but they differ at step {row['step']}"
            yield Finding("tied-weights-differ", message, row["step"])


_CHECKS = (
    clipping.norm_miscounted,
    clipping.clipping_off,
    clipping.wrong_factor,
    _replicas_differ,
    _untied_weights,
)
"""Those that need one step at a time. The survey adds those that look across steps."""
