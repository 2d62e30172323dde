"""Open two sides and compare them, without loading large runs whole."""

import dataclasses
from pathlib import Path

from accuracy_kit.baselines import find
from accuracy_kit.compare import streaming
from accuracy_kit.compare.compare import compare
from accuracy_kit.compare.result import Comparison
from accuracy_kit.compare.scope import Scope
from accuracy_kit.readers.checkpoints import folders
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import store
from accuracy_kit.records.schema import SCHEMA, Record

_LARGE = 1 << 18


def compare_paths(
    run: Path, reference: Path | None, name: str | None, folder: Path, scope: Scope, in_full: bool = False
) -> Comparison:
    """Without a reference, the baseline in `folder` is taken. `in_full` keeps every difference, as a picture needs."""
    ours = None if in_full else _stream(run)
    if ours and ours.size > _LARGE:
        outline = Record(SCHEMA.empty_table(), ours.metadata, ours.path).named(name)
        other = reference or (find.locate(outline, folder) if ours.metadata.finished else None)
        if other and (theirs := _stream(other)):
            comparison = streaming.compare_streams(ours, theirs, scope)
            return dataclasses.replace(comparison, run=comparison.run.named(name))
    record = open_one(run, name)
    return compare(record, open_one(reference) if reference else find.baseline_of(record, folder), scope)


def _stream(path: Path) -> store.Stream | None:
    file = path / store.FILE_NAME if path.is_dir() else path
    stream = store.Stream(file) if file.is_file() and folders.start_of(file).startswith(b"PAR1") else None
    return stream if stream and stream.metadata.traits.is_training else None
