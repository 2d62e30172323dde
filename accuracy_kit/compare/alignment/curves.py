"""Align golden values or a loss file with another, or with a run."""

import dataclasses
import struct
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.alignment.aligned import Aligned
from accuracy_kit.compare.pairing import partners
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records import digests, limits
from accuracy_kit.records.schema import PRINTED, SCHEMA, Record


def align(run: Record, reference: Record, scope: Scope) -> Aligned:
    ours, theirs = (_scalars(side, other, scope) for side, other in ((run, reference), (reference, run)))
    _require_as_long(run, reference, scope)
    notes = []
    if run.metadata.form != reference.metadata.form:
        ours, theirs = _with_partners(ours, theirs, ("kind", "name")), _with_partners(theirs, ours, ("kind", "name"))
        if not scope.only and "loss" not in ours["kind"].to_pylist():
            raise IncomparableError(
                f"nothing to compare: {run.path} and {reference.path} have no loss in common. Record the loss, "
                "or name other kinds with --only."
            )
        notes.append(f"both sides hold only {', '.join(pc.unique(ours['name']).to_pylist()) or 'different things'}")
    # A metric that one side lacks altogether stays in, as a divergence.
    kept = [
        table.filter(
            _has_partner(table, other, ("step", "kind", "name")) | ~_has_partner(table, other, ("kind", "name"))
        )
        for table, other in ((ours, theirs), (theirs, ours))
    ]
    if not _has_partner(ours, theirs, ("step", "kind", "name")).any():
        raise IncomparableError(
            f"nothing to compare: {run.path} and {reference.path} have no metric at a step in common. "
            "Compare sources that recorded the same steps."
        )
    lone = [
        len(np.unique(table["step"].filter(~_has_partner(table, rest, ("step", "kind", "name"))).to_numpy()))
        for table, rest in zip((ours, theirs), kept, strict=True)
    ]
    approximations = [
        f"{side.path} is rounded to {side.metadata.decimals} decimals"
        for side in (run, reference)
        if side.metadata.decimals is not None
    ]
    steps = np.unique(kept[0]["step"].to_numpy())
    if any(lone) or steps[-1] - min(steps[0], scope.from_step or 1) + 1 > len(steps):
        approximations.append("the steps are sampled, so those between may differ")
    first, second = (
        dataclasses.replace(
            side,
            rows=rows,
            metadata=dataclasses.replace(side.metadata, first_step=0, steps=scope.steps or int(steps[-1])),
        )
        for side, rows in zip((run, reference), kept, strict=True)
    )
    return Aligned(first, second, notes, list(dict.fromkeys(approximations)), (lone[0], lone[1]))


def _require_as_long(run: Record, reference: Record, scope: Scope) -> None:
    """A run that died early must not pass on the steps that it reached."""
    for side in (run, reference) if scope.steps or run.metadata.form == reference.metadata.form == "losses" else (run,):
        wanted = scope.steps or max(run.metadata.steps, reference.metadata.steps)
        if side.metadata.steps < wanted:
            raise IncomparableError(
                f"{side.path} is shorter: it has {side.metadata.steps} steps, and {wanted} are needed. Run all the "
                f"steps, or compare the common ones by giving `compare` the flag --steps {side.metadata.steps}."
            )


def _has_partner(table: pa.Table, other: pa.Table, key: Sequence[str]) -> np.ndarray:
    return partners(table, other.select(key).group_by(key).aggregate([]), key) >= 0


def _with_partners(table: pa.Table, other: pa.Table, key: Sequence[str]) -> pa.Table:
    return table.filter(_has_partner(table, other, key))


def _scalars(record: Record, other: Record, scope: Scope) -> pa.Table:
    """As a curve holds them: one FP64 value for each step and name."""
    within = (pc.field("step") >= (scope.from_step or 0)) & (pc.field("step") <= (scope.steps or limits.STEPS))
    if record.metadata.traits.is_printed:
        return record.rows.filter(within)
    rows = record.of_kind(*pc.unique(other.rows["kind"]).to_pylist()).filter(within & pc.field("value").is_valid())
    losses = rows.filter(pc.field("kind") == "loss")
    if len(pc.unique(losses["step"])) < len(losses):
        raise IncomparableError(
            f"{record.path} has a loss for each rank or micro-batch, and {other.path} has one for each step. "
            "Record the step's loss once, as in recorder.record_values('loss', 'loss', loss)."
        )
    scalars = [
        row
        | {"rank": None, "dtype": PRINTED, "digest": digests.of_bytes(struct.pack("<d", row["value"]))}
        | ({"name": "loss"} if row["kind"] == "loss" else {})
        for row in rows.to_pylist()
    ]
    return pa.Table.from_pylist(scalars, SCHEMA)
