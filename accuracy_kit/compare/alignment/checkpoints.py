"""Decide which tensors of a checkpoint are held against those of another, or of a run."""

import dataclasses
import re
import shlex
from collections import Counter
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare import naming
from accuracy_kit.compare.alignment.checkpoint_files import Sides
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.records.schema import SCHEMA, Record


def tensors_in_common(run: Record, reference: Record, scope: Scope) -> Sides:
    if scope.steps or scope.from_step:
        raise IncomparableError("a checkpoint has no steps. Drop --steps and --from-step.")
    if run.metadata.traits.is_training:
        return _against_run(run, reference)
    if reference.metadata.traits.is_training:
        live, saved, notes = _against_run(reference, run)
        return saved, live, notes
    if not run.metadata.traits.has_names and reference.metadata.traits.has_names:
        return _against_named(run, reference, is_blessed=reference.metadata.source == "baseline")
    if not reference.metadata.traits.has_names and run.metadata.traits.has_names:
        array, named, notes = _against_named(reference, run, is_blessed=False)
        return named, array, notes
    if not _names(run.rows) & _names(reference.rows):
        ours, theirs = (dict(enumerate(side.rows.to_pylist())) for side in (run, reference))
        if not any(naming.likely_pairs(ours, theirs)):
            raise _no_name_in_common(run, _names(run.rows), reference, _names(reference.rows))
    return run, reference, []


def _against_named(array: Record, named: Record, is_blessed: bool) -> Sides:
    """Hold a lone array against the other side's only tensor, or against the one to whose name it was renamed."""
    own, names = min(_names(array.tensor_rows), default=""), _names(named.tensor_rows)
    if own not in names and len(names) != 1:
        example = shlex.quote(f"^tensor$={min(names, default='NAME')}")
        raise IncomparableError(
            f"{array.path} holds one array without a name, and {named.path} has {len(names):,} tensors. Choose one, "
            f"as in --rename {example}."
        )
    name = own if own in names else min(names)
    array, _ = naming.renamed(array, [(f"^{re.escape(own)}$", name.replace("\\", "\\\\"))])
    if not is_blessed:  # what was blessed must still be saved
        named = dataclasses.replace(named, rows=named.rows.filter(pc.field("name") == name))
    return array, named, [f"the array in {array.path} is held against {name}"]


def _against_run(live: Record, saved: Record) -> Sides:
    recorded = live.of_kind("checkpoint")
    state = live.of_kind("weight", "buffer").filter(pc.field("step") == live.metadata.steps)
    if not len(recorded) and "weight" not in state["kind"].to_pylist():
        raise IncomparableError(
            f"nothing to compare: {live.path} has neither a checkpoint nor weights at its last step. "
            "Record the weights, or name the checkpoint in the profile, and run again."
        )
    what = "the checkpoint that it recorded" if len(recorded) else "its final weights and buffers"
    notes = [f"a checkpoint's tensors are held against {what}, and against nothing else of a run"]
    if not len(recorded):
        saved, state = _model_in(saved, live), _as_saved(state, live, saved)
    tensors = saved.tensor_rows
    ours = _names(recorded) or _names(state).union(*live.metadata.ties)
    theirs = _names(tensors)
    if prefix := _prefix_in(saved, theirs, ours):
        tensors = _below(prefix, tensors)
        notes.append(f"only the checkpoint's tensors under {prefix!r} are taken, without that prefix")
    rows = recorded if len(recorded) else _as_state_dict(state, live.metadata.ties, _names(tensors))
    if not _names(rows) & _names(tensors):
        # A wrapper's prefix may also be on the run's side, but then it must be on every weight.
        prefix = _prefix_in(live, ours, theirs)
        if not prefix or not all(name.startswith(prefix) for name in _names(rows)):
            raise _no_name_in_common(live, ours, saved, theirs)
        if not len(recorded):
            rows = _as_state_dict(state, live.metadata.ties, {prefix + name for name in theirs})
        rows = _below(prefix, rows)
        notes.append(f"the run's names are taken without their prefix {prefix!r}")
    return _at_step(live, rows, live.metadata.steps), _at_step(saved, tensors, live.metadata.steps), notes


def _model_in(saved: Record, live: Record) -> Record:
    if not saved.metadata.traits.has_model_names:
        raise IncomparableError(
            f"{saved.path} does not hold the weights whole and under the names that {live.path} has. Compare it "
            "with another checkpoint, name it as the profile's checkpoint, or save with --ckpt-format torch_dist."
        )
    return naming.without(saved, saved.metadata.traits.other_state)


def _as_saved(state: pa.Table, live: Record, saved: Record) -> pa.Table:
    """Put the main weights in the model's dtype, if that is how the checkpoint has them."""
    if not saved.metadata.traits.has_compute_weights:
        return state
    cast = live.of_kind("cast_weight").filter(pc.field("step") == live.metadata.steps)
    by_name = {(row["name"], row["rank"]): row | {"kind": "weight"} for row in cast.to_pylist()}
    rows = [by_name.get((row["name"], row["rank"]), row) for row in state.to_pylist()]
    return pa.Table.from_pylist(rows, SCHEMA)


def _names(rows: pa.Table) -> set[str]:
    return set(rows["name"].to_pylist())


def _prefix_in(record: Record, names: Collection[str], wanted: Collection[str]) -> str:
    """Return the prefix under which `names` has the most of the wanted ones, which may be the empty one."""
    matches: Counter[str] = Counter()
    for name in names:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        matches.update(name[:start] for start in starts if name[start:] in wanted)
    most = max(matches.values(), default=0)
    best = sorted(prefix for prefix, count in matches.items() if count == most)
    if len(best) > 1 and best[0]:
        raise IncomparableError(
            f"{record.path} has the other side's names under several prefixes: {listed(best)}. Choose one and leave "
            f"out the rest, as in --rename {shlex.quote(f'^{re.escape(best[-1])}=')} "
            f"{naming.ignore_flag(best[0], '*')}."
        )
    return best[0] if best else ""


def _below(prefix: str, rows: pa.Table) -> pa.Table:
    rows = rows.filter(pc.starts_with(rows["name"], prefix))
    return rows.set_column(2, SCHEMA.field("name"), pc.utf8_slice_codeunits(rows["name"], len(prefix)))


def _no_name_in_common(one: Record, ours: set[str], other: Record, theirs: set[str]) -> IncomparableError:
    return IncomparableError(
        f"nothing to compare: no name is in both {one.path}, which has {min(ours, default='none')}, and "
        f"{other.path}, which has {min(theirs, default='none')}. If they are the same model, match the names with "
        "--rename PATTERN=REPLACEMENT."
    )


def _as_state_dict(state: pa.Table, ties: list[list[str]], saved: Collection[str]) -> pa.Table:
    """A state_dict has rank 0's tensors, may lack some buffers, and has a tied weight under any of its names."""
    rows = {}
    for row in state.to_pylist():
        if row["rank"]:
            continue
        aliases = next((group for group in ties if row["name"] in group), [row["name"]])
        names = [name for name in aliases if name in saved]
        if not names and row["kind"] == "weight":
            names = [row["name"]]
        for name in names:
            if name == row["name"] or name not in rows:
                rows[name] = row | {"name": name, "kind": "checkpoint", "rank": None, "replica": False}
    return pa.Table.from_pylist(list(rows.values()), SCHEMA)


def _at_step(record: Record, rows: pa.Table, step: int) -> Record:
    steps = pa.repeat(pa.scalar(step, pa.int32()), len(rows))
    metadata = dataclasses.replace(record.metadata, first_step=step, steps=step, ranks=1)
    return dataclasses.replace(record, rows=rows.set_column(0, SCHEMA.field("step"), steps), metadata=metadata)
