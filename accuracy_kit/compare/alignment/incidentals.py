"""Leave out of two checkpoints what differs between equal runs: paths, names of runs, times and credentials."""

import dataclasses
import re
from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import Row
from accuracy_kit.errors import listed
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import ADDED_TEXT, PLAIN, SCHEMA, Record

_TEXT = (f"{PLAIN}str", ADDED_TEXT, f"{PLAIN}NoneType")
_MOST_NAMED = 24


def without_incidentals(run: Record, reference: Record) -> tuple[Record, Record, list[str]]:
    """Those that are the same on both sides stay. The notes list the others."""
    if "checkpoint" not in run.kinds & reference.kinds:
        return run, reference, []
    run, reference = _with_scores_numbered(run), _with_scores_numbered(reference)
    if run.metadata.traits.is_training or reference.metadata.traits.is_training:  # a run keeps only tensors
        return run, reference, []
    notes = _uncounted_in_configs(run, reference)
    run, reference, unread = _without_added_text(run, reference)
    ours, theirs = _plain_rows(run), _plain_rows(reference)
    tensors = {name for side in (run, reference) for name in side.tensor_rows["name"].unique().to_pylist()}
    differing, credentials = [], []
    for name in sorted((ours.keys() | theirs.keys()) - tensors):
        rows = [side[name] for side in (ours, theirs) if name in side]
        if len(rows) == 2 and rows[0]["digest"] == rows[1]["digest"]:
            continue
        if entry_names.is_credential(name):
            credentials.append(name)
        elif entry_names.is_incidental(name, is_text=all(row["dtype"] in _TEXT for row in rows)):
            differing.append(name)
    # A Trainer's folder repeats its files in each checkpoint-N, and they are named once.
    if names := sorted({re.sub(r"^checkpoint-\d+/", "", entry_names.shortened(name)) for name in differing}):
        notes.insert(0, f"these paths, names, times or versions differ, and do not count: {listed(names, _MOST_NAMED)}")
    return _without(run, differing + credentials), _without(reference, differing + credentials), notes + unread


def _plain_rows(record: Record) -> dict[str, Row]:
    return {row["name"]: row for row in record.plain_rows.select(["name", "dtype", "digest"]).to_pylist()}


def _without(record: Record, names: list[str]) -> Record:
    if not names:
        return record
    return dataclasses.replace(record, rows=record.rows.filter(~pc.field("name").isin(names)))


def _with_scores_numbered(record: Record) -> Record:
    """Lightning keeps its best scores under the paths of their files. They are results, so they get numbers."""
    scores = defaultdict(list)
    for row in record.rows.filter(pc.match_substring(pc.field("name"), ".best_k_models.")).to_pylist():
        if found := entry_names.BEST_SCORE.match(row["name"]):
            scores[found[1]].append((row["norm"] or 0.0, row["digest"], row["name"]))
    numbered = {name: f"{key}.{index}" for key in scores for index, (*_, name) in enumerate(sorted(scores[key]))}
    if not numbered:
        return record
    names = pa.array([numbered.get(name, name) for name in record.rows["name"].to_pylist()], pa.string())
    held = {numbered.get(name, name): tensor for name, tensor in record.held.items()}
    return dataclasses.replace(record, rows=record.rows.set_column(2, SCHEMA.field("name"), names), held=held)


def _without_added_text(run: Record, reference: Record) -> tuple[Record, Record, list[str]]:
    """A baseline from before such text was read is checked as it was made."""
    if run.metadata.traits.has_all_settings == reference.metadata.traits.has_all_settings:
        return run, reference, []
    new, old = (run, reference) if run.metadata.traits.has_all_settings else (reference, run)
    added = new.rows.filter(pc.field("dtype") == ADDED_TEXT)["name"].to_pylist()
    names = sorted(set(added) - _plain_rows(old).keys())
    if not names:
        return run, reference, []
    note = f"not compared, since {old.path} was made without them: {listed(names)}. Bless again to cover them"
    return _without(run, names), _without(reference, names), [note]


def _uncounted_in_configs(run: Record, reference: Record) -> list[str]:
    """They have no rows. Both values are shown, since a path may name another base model."""
    if run.metadata.reason or reference.metadata.reason:  # a baseline keeps none of them
        return []
    changes = []
    for name in sorted(run.uncounted.keys() | reference.uncounted.keys()):
        values = reference.uncounted.get(name, "unset"), run.uncounted.get(name, "unset")
        if values[0] != values[1]:
            before, after = (entry_names.without_secrets(name, value)[:200] for value in values)
            changes.append(f"{name} ({before} -> {after})")
    return [f"these paths, versions or private keys differ, and do not count: {listed(changes)}"] if changes else []
