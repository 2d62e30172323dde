"""Decide which files of two checkpoints' folders are compared."""

import dataclasses
import re
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare import naming
from accuracy_kit.compare.naming import ignore_flag
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, listed
from accuracy_kit.readers.checkpoints import folders
from accuracy_kit.records.schema import Record

Sides = tuple[Record, Record, list[str]]
"""The run, the reference, and notes on what was left out."""

_TRAINING_STATE = re.compile(r"[^/]*(optim|sched|scaler|rng|random_state|sampler|dataloader|train|common)[^/]*")


def files_in_common(run: Record, reference: Record, scope: Scope) -> Sides:
    """Leave out the files that the other side cannot be expected to have. Any other lone file is a divergence."""
    kept, notes = [], list[str]()
    if not (run.metadata.traits.is_training and reference.metadata.traits.is_training):
        run, reference, notes = _without_regrouped_pieces(run, reference)
        run, reference = _as_loaded(run, reference, notes), _as_loaded(reference, run, notes)
    for role, side, other in (("run", run, reference), ("reference", reference, run)):
        unread = _unread_by(other, side)
        # A run keeps only a checkpoint's tensors, and a Trainer's own files have none.
        tensorless = _trainer_files_unread_by(other, side) if other.metadata.traits.is_training else []
        unread = [file for file in unread if file not in tensorless]
        if unread:
            notes.append(
                f"not compared, since {other.path} was made by a release that did not read them: {listed(unread)}. "
                "Bless again to cover them"
            )
        spare = []
        if not (side.metadata.traits.is_training and other.metadata.traits.is_training):
            _require_one_model(side, other)
            lone = [file for file in _files(side) if not other.metadata.companions.get(file)]
            lone = [file for file in lone if file not in unread + tensorless]
            _require_readable_in(other, side, lone, scope)
            spare = _spare(lone, other, is_blessed=role == "reference" and side.metadata.source == "baseline")
        if spare:
            notes.append(f"only the {role} has files beside its weights: {listed(spare)}")
        kept.append(_without_files(side, [*unread, *tensorless, *spare]))
    return kept[0], kept[1], notes


def _files(record: Record) -> list[str]:
    return [file for file, is_compared in record.metadata.companions.items() if is_compared]


def _without_files(record: Record, files: list[str]) -> Record:
    if not files:
        return record
    prefixes = tuple(f"{file}:" for file in files)
    is_kept = [not name.startswith(prefixes) for name in record.rows["name"].to_pylist()]
    return dataclasses.replace(record, rows=record.rows.filter(pa.array(is_kept, pa.bool_())))


def _unread_by(old: Record, new: Record) -> list[str]:
    """Return the files of `new` that the release which made `old` passed over, or would have."""
    trainer_files = _trainer_files_unread_by(old, new)
    if not old.metadata.traits.may_lack_files or new.metadata.traits.may_lack_files:
        return trainer_files

    def would_be_read(file: str) -> bool:
        return "/" not in file and file.endswith(folders.TORCH_SUFFIXES) and not folders.MODEL_FILE.fullmatch(file)

    return [file for file in _files(new) if not old.metadata.companions.get(file, would_be_read(file))]


def _trainer_files_unread_by(old: Record, new: Record) -> list[str]:
    if old.metadata.traits.has_all_settings:
        return []
    return [file for file in _files(new) if folders.is_trainer_file(file) and not old.metadata.companions.get(file)]


def _without_regrouped_pieces(run: Record, reference: Record) -> Sides:
    """Beside consolidated weights torch leaves the ranks' pieces of them, which belong to one layout."""
    (our_files, ours), (their_files, theirs) = _consolidated_pieces(run), _consolidated_pieces(reference)
    if ours == theirs:
        return run, reference, []
    note = "the ranks' pieces in sharded/ are not of one layout, so only the consolidated weights are compared"
    return _forgetting(run, our_files), _forgetting(reference, their_files), [note]


def _consolidated_pieces(record: Record) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the files of the pieces, and the pieces' names and shapes, if the weights have all of those names."""
    files = [file for file in _files(record) if re.fullmatch(f"sharded/{folders.RANK_PIECES.pattern}", file)]
    if not files:
        return [], []
    rows = record.of_kind("checkpoint", columns=["name", "shape"])
    pieces = [row for row in rows.sort_by("name").to_pylist() if row["name"].partition(":")[0] in files]
    is_consolidated = {row["name"].partition(":")[2] for row in pieces} <= set(rows["name"].to_pylist())
    return (files, pieces) if is_consolidated else ([], [])


def _forgetting(record: Record, files: list[str]) -> Record:
    companions = {file: is_read for file, is_read in record.metadata.companions.items() if file not in files}
    metadata = dataclasses.replace(record.metadata, companions=companions)
    return dataclasses.replace(_without_files(record, files), metadata=metadata)


def _as_loaded(side: Record, other: Record, notes: list[str]) -> Record:
    """Take the file that from_pretrained loads in place of the shards, if that is enough to show a divergence."""
    file = side.metadata.traits.overridden_by
    if not file or file in _files(other) or not (side.held and other.held):
        return side
    digests = dict(zip(other.rows["name"].to_pylist(), other.rows["digest"].to_pylist(), strict=True))
    loaded = side.rows.filter(pc.starts_with(pc.field("name"), f"{file}:")).to_pylist()
    if all(digests.get(row["name"].removeprefix(f"{file}:")) in (None, row["digest"]) for row in loaded):
        return side
    notes.append(f"{side.path} holds two models. {file} is compared, since from_pretrained loads it and not the shards")
    prefixes = tuple(f"{name}:" for name in _files(side))
    is_beside = [name.startswith(prefixes) for name in side.rows["name"].to_pylist()]
    side = dataclasses.replace(side, rows=side.rows.filter(pa.array(is_beside)))
    side, _ = naming.renamed(side, [(f"^{re.escape(file)}:", "")])
    traits = dataclasses.replace(side.metadata.traits, overridden_by=None)
    return _forgetting(dataclasses.replace(side, metadata=dataclasses.replace(side.metadata, traits=traits)), [file])


def _require_one_model(side: Record, other: Record) -> None:
    file = side.metadata.traits.overridden_by
    # The first release left a note whenever it passed over such a file.
    may_have_had_it = other.metadata.traits.may_lack_files and other.metadata.notes
    if file and file not in _files(other) and not may_have_had_it:
        raise IncomparableError(
            f"{side.path} holds two models: {file}, which from_pretrained loads, and the shards of its index. "
            f"Remove the stale one, or name {side.path / file} or the index."
        )


def _require_readable_in(other: Record, side: Record, files: list[str], scope: Scope) -> None:
    for file in files:
        is_ignored = any(fnmatchcase(f"{file}:", pattern) for pattern in scope.ignore)
        if file in other.metadata.companions and not is_ignored:
            raise IncomparableError(
                f"{file} loads in {side.path}, but not in {other.path}. Give that file to `accuracy-kit show` "
                f"to learn why, or leave it out with {ignore_flag(file, ':*')}."
            )


def _spare(lone: list[str], other: Record, is_blessed: bool) -> list[str]:
    """Choose which of the files that only one side has are left out."""
    settings = list(filter(folders.is_settings, lone))
    is_folder = other.metadata.traits.is_folder
    if is_blessed:  # what was blessed must still be saved
        return [] if is_folder else settings
    if not all(map(folders.is_settings, _files(other))):
        return settings
    # The other side has weights alone. If it is a folder, it should still have all of them.
    return [file for file in lone if not is_folder or file in settings or _TRAINING_STATE.fullmatch(file)]
