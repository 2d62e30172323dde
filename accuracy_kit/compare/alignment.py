"""Bring sources of different forms to the rows that both can hold, and say what that leaves out."""

import dataclasses
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare import naming
from accuracy_kit.compare.pairing import partners
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records import digests
from accuracy_kit.records.foreign import logs
from accuracy_kit.records.schema import CURVES, FORMS, PLAIN, PRINTED, SCHEMA, Record


class Aligned(NamedTuple):
    run: Record
    reference: Record
    notes: Sequence[str] = ()
    approximations: Sequence[str] = ()
    """Why a match would not be bit for bit."""
    one_sided_steps: tuple[int, int] = (0, 0)
    ignored: int = 0


def align(run: Record, reference: Record, scope: Scope) -> Aligned:
    forms = {run.metadata.form, reference.metadata.form}
    if scope.micro_batches and "log" not in forms:
        raise IncomparableError("--micro-batches applies to alignment logs, and neither side is one. Drop it.")
    if forms <= {"run", "log"}:
        # A log's names come from its lines' positions, so they are settled first.
        return _named(_logs(run, reference, scope) if "log" in forms else Aligned(run, reference), scope)
    if forms <= {"run", "checkpoint"} or "checkpoint" not in forms:
        named = _named(Aligned(run, reference), scope)
        aligned = (_checkpoints if "checkpoint" in forms else _curves)(named.run, named.reference, scope)
        return aligned._replace(notes=[*aligned.notes, *named.notes], ignored=named.ignored)
    raise IncomparableError(
        f"nothing to compare: {run.path} is {FORMS[run.metadata.form]}, and {reference.path} is "
        f"{FORMS[reference.metadata.form]}. Compare a checkpoint with another, or with a run."
    )


def _named(aligned: Aligned, scope: Scope) -> Aligned:
    """A glob may match a name before or after it is rewritten."""
    sides = [naming.renamed(naming.without(side, scope.ignore), scope.rename) for side in aligned[:2]]
    run, reference = (naming.without(side, scope.ignore) for side, _ in sides)
    ignored = len(aligned.run.rows) + len(aligned.reference.rows) - len(run.rows) - len(reference.rows)
    if (
        ignored
        and run.metadata.form != "run"
        and all(pc.all(pc.starts_with(side.rows["dtype"], PLAIN), min_count=0).as_py() for side in (run, reference))
    ):
        raise IncomparableError("nothing to compare: --ignore leaves no tensor or loss. Narrow it.")
    note = f"--rename changed {sides[0][1]:,} names of the run and {sides[1][1]:,} of the reference"
    return Aligned(run, reference, [*aligned.notes, *[note] * bool(scope.rename)], ignored=ignored)


def _checkpoints(run: Record, reference: Record, scope: Scope) -> Aligned:
    if scope.steps or scope.from_step:
        raise IncomparableError("a checkpoint has no steps. Drop --steps and --from-step.")
    if run.metadata.form == reference.metadata.form:
        return Aligned(run, reference)
    live, saved = (run, reference) if run.metadata.form == "run" else (reference, run)
    rows, what = live.of_kind("checkpoint"), "the checkpoint that it recorded"
    if not len(rows):
        rows, what = _final_state(live, saved.rows["name"]), "its final weights and buffers"
    tensors = saved.rows.filter(~pc.starts_with(pc.field("dtype"), PLAIN))
    pair = [_at_step(side, table, live.metadata.steps) for side, table in ((live, rows), (saved, tensors))]
    ours, theirs = pair if live is run else reversed(pair)
    return Aligned(ours, theirs, [f"a checkpoint's tensors are held against {what}, and against nothing else of a run"])


def _final_state(run: Record, saved: pa.ChunkedArray) -> pa.Table:
    """As a state_dict has it: perhaps without some buffers, and with a tied weight under any of its names."""
    state = run.of_kind("weight", "buffer").filter(pc.field("step") == run.metadata.steps)
    names, rows = set(saved.to_pylist()), {}
    for row in state.to_pylist():
        aliases = next((group for group in run.metadata.ties if row["name"] in group), [row["name"]])
        present = [name for name in aliases if name in names] or ([row["name"]] if row["kind"] == "weight" else [])
        for name in present if not row["rank"] else ():
            if name == row["name"] or name not in rows:
                rows[name] = row | {"name": name, "kind": "checkpoint", "rank": None, "replica": False}
    return pa.Table.from_pylist(list(rows.values()), SCHEMA)


def _at_step(record: Record, rows: pa.Table, step: int) -> Record:
    steps = pa.repeat(pa.scalar(step, pa.int32()), len(rows))
    metadata = dataclasses.replace(record.metadata, first_step=step, steps=step, ranks=1)
    return dataclasses.replace(record, rows=rows.set_column(0, SCHEMA.field("step"), steps), metadata=metadata)


def _logs(run: Record, reference: Record, scope: Scope) -> Aligned:
    sides = [logs.of_run(side) if side.metadata.form == "run" else side for side in (run, reference)]
    count = scope.micro_batches or max(side.metadata.micro_batches for side in sides)
    ours, theirs = (logs.regrouped(side, count) for side in sides)
    is_mixed = run.metadata.form != reference.metadata.form
    return Aligned(ours, theirs, ["a log holds per-token and final losses, and nothing else of a run"] * is_mixed)


def _curves(run: Record, reference: Record, scope: Scope) -> Aligned:
    ours, theirs = (_scalars(side, other, scope) for side, other in ((run, reference), (reference, run)))
    _require_as_long(run, reference, scope)
    notes = []
    if run.metadata.form != reference.metadata.form:
        ours, theirs = _with_partners(ours, theirs, ("kind", "name")), _with_partners(theirs, ours, ("kind", "name"))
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
    within = (pc.field("step") >= (scope.from_step or 0)) & (pc.field("step") <= (scope.steps or record.metadata.steps))
    if record.metadata.form in CURVES:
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
