"""Open whatever a user names as a record: a run, a baseline, a checkpoint, or another tool's file."""

import sys
from pathlib import Path
from types import ModuleType

from accuracy_kit.errors import RecordError
from accuracy_kit.readers import alignment_log, curves, runs
from accuracy_kit.readers.checkpoints import folders
from accuracy_kit.records import gc_pause
from accuracy_kit.records.schema import Record

_KNOWN = "a run, a baseline, a checkpoint, an alignment log, golden values, or lines of a step and a loss"


def open_one(path: Path, name: str | None = None, micro_batches: int | None = None) -> Record:
    return runs.only_one(path, open_all(path, name, micro_batches))


def open_all(path: Path, name: str | None = None, micro_batches: int | None = None) -> list[Record]:
    """`name` is what the baseline is kept under, and `micro_batches` how many of a log's make a step."""
    records = []
    for record in _read(path):
        if micro_batches and record.metadata.form == "log":
            record = alignment_log.regrouped(record, micro_batches)
        records.append(record.named(name))
    return records


def _read(path: Path) -> list[Record]:
    if not path.exists():
        raise RecordError(f"{path} does not exist. Give the path of {_KNOWN}.")
    if not path.is_dir() and not path.is_file():
        raise RecordError(f"{path} is a pipe or a device, and cannot be read twice. Save its content to a file.")
    if path.is_dir():
        return _read_folder(path)
    if checkpoint := folders.checkpoint_at(path):
        return [checkpoint_reader().read(path, checkpoint)]
    start = folders.start_of(path)
    if start.startswith((b"PAR1", b"PK\x03", b"PK\x05")) or path.suffix == ".parquet":
        return runs.open_records(path)
    if start.startswith(b"\x1f\x8b"):
        raise RecordError(f"{path} is compressed with gzip. Unpack it first.")
    if start.startswith(folders.LFS_POINTER):
        raise RecordError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if record := alignment_log.read(path, [path]) or _read_json(path) or curves.read_losses(path):
        return [record]
    raise RecordError(f"{path} {'is of no known format' if start else 'is empty: nothing to compare'}. Give {_KNOWN}.")


def _read_folder(path: Path) -> list[Record]:
    if runs.is_run(path):
        return runs.open_records(path)
    files = sorted({file for pattern in alignment_log.FILES for file in path.glob(pattern) if file.is_file()})
    log, checkpoint = alignment_log.read(path, files), folders.checkpoint_at(path)
    if log and checkpoint:
        raise RecordError(
            f"{path} holds both alignment logs and a checkpoint. Name one file, such as {checkpoint.files[0]}, "
            "or keep the logs in a folder of their own."
        )
    return [log] if log else [checkpoint_reader().read(path, checkpoint)] if checkpoint else runs.open_records(path)


def _read_json(path: Path) -> Record | None:
    if not folders.is_json(path):
        return None
    document = curves.parse_json(path)
    if "weight_map" in document:
        return checkpoint_reader().read(path, folders.indexed_by(path, document))
    return curves.read_golden(path, document)


def checkpoint_reader() -> ModuleType:
    """It needs torch, so it is imported only for a checkpoint."""
    with gc_pause.paused() if "torch" in sys.modules else gc_pause.loading():
        from accuracy_kit.readers.checkpoints import reading
    return reading
