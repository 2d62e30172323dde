"""Decide which tensors of a checkpoint are held against those of another, or of a run."""

import dataclasses
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checkpoints.source import Checkpoint, at_step
from accuracy_kit.compare import naming
from accuracy_kit.compare.accounts import Sides
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.records.schema import SCHEMA, Record

Omit = Callable[[str, int, int], None]
"""It books what the other side cannot hold, with how many rows of a run and of a checkpoint that is."""


def tensors_in_common(sides: Sides, scope: Scope, coverage: Coverage, notes: list[str]) -> Sides:
    if scope.steps or scope.from_step:
        raise IncomparableError("a checkpoint has no steps. Drop --steps and --from-step.")
    run, reference = sides
    omit = partial(coverage.omit, Ground.not_held)
    if run.metadata.is_run:
        return _against_run(run, Checkpoint.of(reference), omit, notes)
    if reference.metadata.is_run:
        return _against_run(reference, Checkpoint.of(run), lambda what, *rows: omit(what, *rows[::-1]), notes)[::-1]
    run, reference = Checkpoint.of(run), Checkpoint.of(reference)
    if run.files.has_names != reference.files.has_names:
        if reference.files.has_names:
            kept = _against_named(run, reference, reference.metadata.source == "baseline", notes)
        else:
            kept = _against_named(reference, run, False, notes)[::-1]
        coverage.omit_between(Ground.not_held, "what lies beside the one array", sides, kept)
        return kept
    if not _names(run.rows) & _names(reference.rows):
        ours, theirs = (dict(enumerate(side.rows.to_pylist())) for side in sides)
        if not any(naming.likely_pairs(ours, theirs)):
            raise _no_name_in_common(run, _names(run.rows), reference, _names(reference.rows))
    return sides


def _against_named(array: Checkpoint, named: Checkpoint, is_blessed: bool, notes: list[str]) -> Sides:
    """Hold a lone array against the other side's only tensor, or against the one to whose name it was renamed."""
    own, names = min(_names(array.tensor_rows), default=""), _names(named.tensor_rows)
    if own not in names and len(names) != 1:
        example = shlex.quote(f"^tensor$={min(names, default='NAME')}")
        raise IncomparableError(
            f"{array.path} holds one array without a name, and {named.path} has {len(names):,} tensors. Choose one, "
            f"as in --rename {example}."
        )
    name = own if own in names else min(names)
    renamed, _ = naming.renamed(array, [(f"^{re.escape(own)}$", name.replace("\\", "\\\\"))])
    if not is_blessed:  # what was blessed must still be saved
        named = dataclasses.replace(named, rows=named.rows.filter(pc.field("name") == name))
    notes.append(f"the array in {array.path} is held against {name}")
    return renamed, named


def _against_run(live: Record, saved: Checkpoint, omit: Omit, notes: list[str]) -> Sides:
    recorded = live.of_kind("checkpoint")
    state = live.of_kind("weight", "buffer").filter(pc.field("step") == live.metadata.steps)
    if not len(recorded) and "weight" not in state["kind"].to_pylist():
        raise IncomparableError(
            f"nothing to compare: {live.path} has neither a checkpoint nor weights at its last step. "
            "Record the weights, or name the checkpoint in the profile, and run again."
        )
    what = "the checkpoint that it recorded" if len(recorded) else "its final weights and buffers"
    notes.append(f"a checkpoint's tensors are held against {what}, and against nothing else of a run")
    omit("a checkpoint's numbers and text, of which a run has none", 0, len(saved.plain_rows))
    omit("a run's steps, of which a checkpoint has only the end", len(live.rows) - len(recorded or state), 0)
    saved_tensors = len(saved.tensor_rows)
    if not len(recorded):
        saved, state = _model_in(saved, live), _in_saved_dtype(state, live, saved)
    tensors = saved.tensor_rows
    ours = _names(recorded) or _names(state).union(*live.metadata.ties)
    theirs = _names(tensors)
    if prefix := _prefix_in(saved, theirs, ours):
        tensors = _below(prefix, tensors)
        notes.append(f"only the checkpoint's tensors under {prefix!r} are taken, without that prefix")
    rows = recorded if len(recorded) else _as_state_dict(state, live, _names(tensors))
    if not _names(rows) & _names(tensors):
        # A wrapper's prefix may also be on the run's side, but then it must be on every weight.
        prefix = _prefix_in(live, ours, theirs)
        if not prefix or not all(name.startswith(prefix) for name in _names(rows)):
            raise _no_name_in_common(live, ours, saved, theirs)
        if not len(recorded):
            rows = _as_state_dict(state, live, {prefix + name for name in theirs})
        rows = _below(prefix, rows)
        notes.append(f"the run's names are taken without their prefix {prefix!r}")
    omit("a checkpoint's tensors that are not the model's weights or buffers", 0, saved_tensors - len(tensors))
    omit("other ranks' copies, ties, and buffers that the model builds again", len(recorded or state) - len(rows), 0)
    return _at_step(live, rows, live.metadata.steps), _at_step(saved, tensors, live.metadata.steps)


def _model_in(saved: Checkpoint, live: Record) -> Checkpoint:
    if not saved.files.has_model_names:
        raise IncomparableError(
            f"{saved.path} does not hold the weights whole and under the names that {live.path} has. Compare it "
            "with another checkpoint, name it as the profile's checkpoint, or save with --ckpt-format torch_dist."
        )
    return Checkpoint.of(naming.without(saved, [*saved.files.other_state, "*_extra_state", "*_extra_state.*"]))


def _in_saved_dtype(state: pa.Table, live: Record, saved: Checkpoint) -> pa.Table:
    """Put the main weights in the model's dtype, if that is how the checkpoint has them."""
    if not saved.files.has_compute_weights:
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


def _as_state_dict(state: pa.Table, live: Record, saved: Collection[str]) -> pa.Table:
    """A state_dict has rank 0's tensors, and a tied weight under any of its names.

    It may lack a buffer that the model marks as not persistent, unless the training changed it.
    """
    rows, versions, persistent = {}, defaultdict(set), set(live.metadata.persistent)
    for row in live.of_kind("buffer", columns=["name", "rank", "digest"]).to_pylist():
        versions[row["name"], row["rank"]].add(row["digest"])
    for row in state.to_pylist():
        if row["rank"]:
            continue
        aliases = next((group for group in live.metadata.ties if row["name"] in group), [row["name"]])
        names = [name for name in aliases if name in saved]
        is_due = row["kind"] == "weight" or row["name"] in persistent or len(versions[row["name"], row["rank"]]) > 1
        if not names and is_due:
            names = [row["name"]]
        for name in names:
            if name == row["name"] or name not in rows:
                rows[name] = row | {"name": name, "kind": "checkpoint", "rank": None, "replica": False}
    return pa.Table.from_pylist(list(rows.values()), SCHEMA)


def _at_step(record: Record, rows: pa.Table, step: int) -> Record:
    metadata = dataclasses.replace(record.metadata, first_step=step, steps=step, ranks=1)
    return dataclasses.replace(record, rows=at_step(rows, step), metadata=metadata)
