"""Align a checkpoint with another, or with a run."""

import dataclasses
import glob

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare import naming
from accuracy_kit.compare.alignment.aligned import Aligned
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.records.schema import PLAIN, SCHEMA, Record


def align(run: Record, reference: Record, scope: Scope) -> Aligned:
    if scope.steps or scope.from_step:
        raise IncomparableError("a checkpoint has no steps. Drop --steps and --from-step.")
    if run.metadata.form == reference.metadata.form:
        return _of_checkpoints(run, reference)
    live, saved = (run, reference) if run.metadata.form == "run" else (reference, run)
    rows, what = live.of_kind("checkpoint"), "the checkpoint that it recorded"
    if not len(rows):
        rows, what = _final_state(live, saved.rows["name"]), "its final weights and buffers"
    tensors = _weights(saved).rows.filter(~pc.starts_with(pc.field("dtype"), PLAIN))
    pair = [_at_step(side, table, live.metadata.steps) for side, table in ((live, rows), (saved, tensors))]
    ours, theirs = pair if live is run else reversed(pair)
    return Aligned(ours, theirs, [f"a checkpoint's tensors are held against {what}, and against nothing else of a run"])


def _of_checkpoints(run: Record, reference: Record) -> Aligned:
    for side, other in ((run, reference), (reference, run)):
        for file in _loaded(side):
            if other.metadata.companions.get(file) is False:
                raise IncomparableError(
                    f"{file} loads in {side.path}, but not in {other.path}. Give that file to `accuracy-kit show` "
                    "to learn why, or compare the files of weights alone."
                )
    ours, theirs = _loaded(run), _loaded(reference)
    # What was blessed must still be saved.
    if bool(ours) == bool(theirs) or (theirs and reference.metadata.source == "baseline"):
        return Aligned(run, reference)
    note = f"only the {'run' if ours else 'reference'} has files beside its weights: {listed(ours or theirs)}"
    return Aligned(_weights(run), _weights(reference), [note])


def _loaded(checkpoint: Record) -> list[str]:
    return [file for file, is_loaded in checkpoint.metadata.companions.items() if is_loaded]


def _weights(checkpoint: Record) -> Record:
    return naming.without(checkpoint, [f"{glob.escape(file)}:*" for file in _loaded(checkpoint)])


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
