"""Align a checkpoint with another, or with a run."""

import dataclasses

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.alignment.aligned import Aligned
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.schema import SCHEMA, Record


def align(run: Record, reference: Record, scope: Scope) -> Aligned:
    if scope.steps or scope.from_step:
        raise IncomparableError("a checkpoint has no steps. Drop --steps and --from-step.")
    if run.metadata.form == reference.metadata.form:
        return Aligned(run, reference)
    live, saved = (run, reference) if run.metadata.form == "run" else (reference, run)
    rows, what = live.of_kind("checkpoint"), "the checkpoint that it recorded"
    if not len(rows):
        rows, what = _final_state(live, saved.rows["name"]), "its final weights and buffers"
    tensors = saved.tensor_rows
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
