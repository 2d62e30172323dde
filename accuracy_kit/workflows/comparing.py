"""Open two sides and compare them, without loading large runs whole."""

import dataclasses
from pathlib import Path

from accuracy_kit.compare import baselines, streaming, verdict
from accuracy_kit.compare.comparison import Comparison
from accuracy_kit.compare.scope import Scope
from accuracy_kit.records import formats, store
from accuracy_kit.records.schema import SCHEMA, Record
from accuracy_kit.workflows.opening import open_one

_LARGE = 1 << 18


def compare_paths(
    run: Path, reference: Path | None, name: str | None, folder: Path, scope: Scope, in_full: bool = False
) -> Comparison:
    """Without a reference, the baseline in `folder` is taken. `in_full` keeps every difference, as a picture needs."""
    ours = None if in_full else _stream(run)
    if ours and ours.size > _LARGE:
        outline = Record(SCHEMA.empty_table(), ours.metadata, ours.path).named(name)
        other = reference or (baselines.locate(outline, folder) if ours.metadata.finished else None)
        if other and (theirs := _stream(other)):
            comparison = streaming.compare(ours, theirs, scope)
            return dataclasses.replace(comparison, run=comparison.run.named(name))
    record = open_one(run, name)
    return verdict.compare(record, open_one(reference) if reference else baselines.baseline_of(record, folder), scope)


def _stream(path: Path) -> store.Stream | None:
    file = path / store.FILE_NAME if path.is_dir() else path
    stream = store.Stream(file) if file.is_file() and formats.start_of(file).startswith(b"PAR1") else None
    return stream if stream and stream.metadata.form == "run" else None
