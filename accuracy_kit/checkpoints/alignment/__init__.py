"""Hold a checkpoint against another, or against a run. Two runs may have recorded one too."""

import re
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checkpoints.alignment import earlier_readings, files, tensors
from accuracy_kit.checkpoints.report import CheckpointReport
from accuracy_kit.checkpoints.source import Checkpoint
from accuracy_kit.compare.accounts import Sides, in_doubt, of_one, without_names
from accuracy_kit.compare.alignment import Aligned, named
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.naming import ignore_flag, likely_pairs
from accuracy_kit.compare.pairing import Differences, Row
from accuracy_kit.compare.result import Detail
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import listed
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import PLAIN, SCHEMA, Record

_MOST_NAMED = 24


class _Entries(Aligned):
    def differences(self) -> Differences:
        """The rows of a tensor that was renamed stay a difference, but as one row under two names."""
        differences = super().differences()
        lone = {int(index): differences[index] for index in differences.one_sided("checkpoint")}
        # A setting that is gone and another that is new are two changes, even if one name ends with the other.
        lone = {index: found for index, found in lone.items() if not _is_setting(found.row)}
        ours = {index: found.run for index, found in lone.items() if found.run}
        theirs = {index: found.reference for index, found in lone.items() if found.reference}
        differences.join(list(likely_pairs(ours, theirs)))
        return differences

    def tolerated(self, differences: Differences, scope: Scope) -> np.ndarray:
        result = super().tolerated(differences, scope)
        run, reference = (side.held if isinstance(side, Checkpoint) else {} for side in self.sides)
        for index in differences.indices("checkpoint") if scope.tolerance and run and reference else ():
            ours, theirs = differences[index]
            is_alike = ours and theirs and all(ours[key] == theirs[key] for key in ("name", "dtype", "shape"))
            if ours and is_alike and (name := ours["name"]) in run and name in reference:
                elements = run[name].elements(reference[name], scope.tolerance)
                result[index] = elements is not None and not elements.beyond_tolerance
        return result

    def details(self, differences: Differences, scope: Scope) -> list[Detail]:
        if not len(differences.indices("checkpoint")):
            return []
        return [CheckpointReport(differences, list(map(Checkpoint.of, self.sides)), scope.tolerance)]


def _is_setting(row: Row) -> bool:
    return row["dtype"].startswith(PLAIN) and entry_names.is_setting(row["name"])


def align(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Aligned:
    earlier_readings.require_same_names((run, reference))
    notes: list[str] = []
    chosen = named(*files.files_in_common((run, reference), coverage, notes), scope, coverage)
    sides = earlier_readings.in_common(chosen.sides, coverage, notes)
    sides = _without_incidentals(sides, coverage, notes)
    if not (run.has_steps and reference.has_steps):
        sides = tensors.tensors_in_common(sides, scope, coverage, notes)
    return _Entries(*sides, [*notes, *chosen.notes], ignored=chosen.ignored)


def _without_incidentals(sides: Sides, coverage: Coverage, notes: list[str]) -> Sides:
    """Leave out, and note, the places, names of runs, times and credentials that differ, as between equal runs."""
    if not all("checkpoint" in side.kinds for side in sides):
        return sides
    sides = _with_scores_numbered(sides[0]), _with_scores_numbered(sides[1])
    if any(side.metadata.is_run for side in sides):  # a run keeps only tensors
        return sides
    saved = list(map(Checkpoint.of, sides))
    plain = (side.plain_rows.select(["name", "dtype", "digest", "value"]).to_pylist() for side in saved)
    ours, theirs = ({row["name"]: row for row in rows} for rows in plain)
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
