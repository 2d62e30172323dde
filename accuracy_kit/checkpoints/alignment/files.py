"""Decide which files of two checkpoints' folders are compared. One that a folder lacks is a difference."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checkpoints import file_kinds
from accuracy_kit.checkpoints.alignment import earlier_readings
from accuracy_kit.checkpoints.source import Checkpoint
from accuracy_kit.compare import naming
from accuracy_kit.compare.accounts import Sides, in_doubt, of_one, without_names
from accuracy_kit.compare.coverage import SIDES, Coverage, Ground
from accuracy_kit.compare.earlier_formats import without_unread
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import Record


def files_in_common(sides: Sides, coverage: Coverage, notes: list[str]) -> Sides:
    """Leave out the files that the other side cannot hold."""
    if not any(side.metadata.companions for side in sides):
        return sides
    are_runs = all(side.metadata.is_run for side in sides)
    if not are_runs:
        sides = _without_regrouped_pieces(sides, coverage, notes)
        sides = _as_loaded(_as_loaded(sides, 0, coverage, notes), 1, coverage, notes)
    for place, role in enumerate(SIDES):
        side, other = sides[place], sides[1 - place]
        lone = [file for file in _files(side) if not other.metadata.companions.get(file)]
        if not are_runs:
            _require_one_model(side, other)
            is_blessed = role == "reference" and side.metadata.source == "baseline"
            if spare := _beyond(other, side, lone, is_blessed):
                notes.append(f"only the {role} has files beside its weights: {listed(spare)}")
            what = "files beside the weights, which the other side has no place for"
            sides = without_names(sides, of_one(place, _entries(side, spare)), Ground.not_held, what, coverage)
        for file in side.metadata.companions.keys() - _files(side) - other.metadata.companions.keys():
            if Checkpoint.of(other).files.is_folder:  # an earlier release saw it, and kept nothing of it
                coverage.doubt(f"{other.path} lacks {file}, which {side.path} had", "Save it, or bless again")
        unread = earlier_readings.unread_files(other, side)
        sides = without_unread(sides, place, _entries(sides[place], unread), unread, coverage, notes)
    return sides


def _beyond(other: Record, side: Record, lone: list[str], is_blessed: bool) -> list[str]:
    """Choose those of the files that `other` could not have had."""
    if not (Checkpoint.of(other).files.is_folder or other.metadata.companions):
        # The state that was blessed must still be saved.
        documents = {name.partition(":")[0] for name in _entries(side, lone) if entry_names.is_whole_file(name)}
        return [file for file in lone if not is_blessed or file_kinds.is_settings(file) or file in documents]
    is_root = any(file.startswith(file_kinds.ABOVE) for file in other.metadata.companions)
    return [] if is_root else [file for file in lone if file.startswith(file_kinds.ABOVE)]


def _files(record: Record) -> list[str]:
    return [file for file, is_compared in record.metadata.companions.items() if is_compared]


def _entries(record: Record, files: Collection[str]) -> list[str]:
    prefixes = tuple(f"{file}:" for file in files)
    names = record.of_kind("checkpoint", columns=["name"])["name"].to_pylist() if files else []
    return [name for name in names if name.startswith(prefixes)]


def _without_regrouped_pieces(sides: Sides, coverage: Coverage, notes: list[str]) -> Sides:
    """Beside consolidated weights torch leaves the ranks' pieces of them, which belong to one layout."""
    files = [list(filter(file_kinds.is_consolidated_piece, _files(side))) for side in sides]
    names = [_entries(side, own) for side, own in zip(sides, files, strict=True)]
    ours, theirs = (
        side.rows.filter(pc.field("name").isin(pa.array(own, pa.string()))).select(["name", "shape"]).sort_by("name")
        for side, own in zip(sides, names, strict=True)
    )
    if ours == theirs or any(Checkpoint.of(side).files.has_other_pieces for side in sides):
        return sides
    notes.append("the ranks' pieces in sharded/ are not of one layout. They repeat the weights, which are compared")
    run, reference = without_names(sides, names, Ground.not_held, "the pieces of another layout", coverage)
    return _forgetting(run, files[0]), _forgetting(reference, files[1])


def _forgetting(record: Record, files: list[str], **changes: Any) -> Record:
    companions = {file: is_read for file, is_read in record.metadata.companions.items() if file not in files}
    details = replace(Checkpoint.of(record).files, **changes)
    return replace(record, metadata=replace(record.metadata, companions=companions, details=details))


def _as_loaded(sides: Sides, place: int, coverage: Coverage, notes: list[str]) -> Sides:
    """Take the file that from_pretrained loads in place of the shards, if that is enough to show a divergence."""
    side, other = Checkpoint.of(sides[place]), Checkpoint.of(sides[1 - place])
    file = side.files.overridden_by
    if not file or file in _files(other) or not (side.held and other.held):
        return sides
    digests = dict(zip(other.rows["name"].to_pylist(), other.rows["digest"].to_pylist(), strict=True))
    loaded = side.rows.filter(pc.starts_with(pc.field("name"), f"{file}:")).to_pylist()
    if all(digests.get(row["name"].removeprefix(f"{file}:")) in (None, row["digest"]) for row in loaded):
        return sides
    notes.append(f"{side.path} holds two models. {file} is compared, since from_pretrained loads it and not the shards")
    shards = of_one(place, set(side.rows["name"].to_pylist()) - set(_entries(side, _files(side))))
    rest = in_doubt(sides, shards, f"{side.path} holds two models", "Remove the stale one", coverage)[place]
    rest, _ = naming.renamed(rest, [(f"^{re.escape(file)}:", "")])
    rest = _forgetting(rest, [file], overridden_by=None)
    return (other, rest) if place else (rest, other)


def _require_one_model(side: Record, other: Record) -> None:
    file = Checkpoint.of(side).files.overridden_by
    # Format 1 left a note whenever it passed over such a file.
    may_have_had_it = other.metadata.made_in_format == 1 and other.metadata.notes
    if file and file not in _files(other) and not may_have_had_it:
        raise IncomparableError(
            f"{side.path} holds two models: {file}, which from_pretrained loads, and the shards of its index. "
            f"Remove the stale one, or name {side.path / file} or the index."
        )
