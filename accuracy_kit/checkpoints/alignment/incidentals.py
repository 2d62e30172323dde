"""Leave out of two checkpoints what differs between equal runs: places, names of runs, times and credentials."""

import re
from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checkpoints.source import Checkpoint
from accuracy_kit.compare.accounts import Sides, in_doubt, of_one, without_names
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.naming import ignore_flag
from accuracy_kit.compare.pairing import Row
from accuracy_kit.errors import listed
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import PLAIN, SCHEMA, Record

_MOST_NAMED = 24


def without_incidentals(sides: Sides, coverage: Coverage, notes: list[str]) -> Sides:
    """Those that are the same on both sides stay. The notes list the others."""
    if not all("checkpoint" in side.kinds for side in sides):
        return sides
    sides = _with_scores_numbered(sides[0]), _with_scores_numbered(sides[1])
    if any(side.metadata.is_run for side in sides):  # a run keeps only tensors
        return sides
    saved = list(map(Checkpoint.of, sides))
    ours, theirs = map(_plain_rows, saved)
    tensors = {name for side in saved for name in side.tensor_rows["name"].unique().to_pylist()}
    differing, credentials = [], []
    for name in sorted((ours.keys() | theirs.keys()) - tensors):
        rows = [side[name] for side in (ours, theirs) if name in side]
        if len(rows) == 2 and rows[0]["digest"] == rows[1]["digest"]:
            continue
        is_text = all(row["value"] is None for row in rows)
        if entry_names.is_credential(name, is_text):
            credentials.append(name)
        elif entry_names.is_incidental(name, is_text):
            differing.append(name)
        elif len(rows) == 2 and rows[0]["dtype"] == f"{PLAIN}Digest" and name.endswith(f":{entry_names.FREE_TEXT}"):
            file = name.rpartition(":")[0]
            remedy = f"Give `compare` the two logs themselves, and leave them out here with {ignore_flag(file)}"
            sides = in_doubt(sides, [[name]] * 2, f"{file} differs in more than its times", remedy, coverage)
    # A Trainer's folder repeats its files in each checkpoint-N, and they are named once.
    if names := sorted({re.sub(r"^checkpoint-\d+/", "", entry_names.shortened(name)) for name in differing}):
        notes.insert(0, f"these paths, names, times or versions differ, and do not count: {listed(names, _MOST_NAMED)}")
    sides = without_names(sides, [differing] * 2, Ground.incidental, "paths, names, times and versions", coverage)
    sides = without_names(sides, [credentials] * 2, Ground.incidental, "credentials", coverage)
    for place, own in enumerate((ours, theirs)):
        if saved[place].files.has_annotations and not saved[1 - place].files.has_annotations:
            header = [name for name in own if name.startswith(entry_names.ANNOTATIONS)]
            sides = without_names(sides, of_one(place, header), Ground.not_held, "a safetensors header", coverage)
    return sides


def _plain_rows(record: Checkpoint) -> dict[str, Row]:
    return {row["name"]: row for row in record.plain_rows.select(["name", "dtype", "digest", "value"]).to_pylist()}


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
    return record.renamed(record.rows.set_column(2, SCHEMA.field("name"), names), numbered)
