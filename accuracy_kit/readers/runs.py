"""Open our own records, wherever they are kept."""

import zipfile
import zlib
from pathlib import Path

from accuracy_kit.checkpoints import Checkpoint
from accuracy_kit.checks import Panel
from accuracy_kit.errors import RecordError
from accuracy_kit.logs import Curves, TokenLog
from accuracy_kit.records import large, limits, merge, parts, store
from accuracy_kit.records.schema import Record
from accuracy_kit.text import start_of

_SOURCES = {"checkpoint": Checkpoint, "curves": Curves, "token_losses": TokenLog}


def stored(path: Path) -> Record:
    """A record's file. A large run's rows stay there until they are needed."""
    return _typed(large.opened(path))


def _typed(record: Record) -> Record:
    if record.metadata.is_run:
        return record
    if (source := _SOURCES.get(record.metadata.holds)) is None:
        raise RecordError(f"{record.path} holds {record.metadata.holds!r}, which this release cannot. Upgrade it.")
    return source(record.rows, record.metadata, record.path)


def read(path: Path) -> list[Record] | None:
    is_ours = start_of(path).startswith((b"PAR1", b"PK\x03", b"PK\x05")) or path.suffix == ".parquet"
    return open_records(path) if is_ours and path.is_file() else None


def open_record(path: Path) -> Record:
    return only_one(path, open_records(path))


def only_one(path: Path, records: list[Record]) -> Record:
    if len(records) > 1:
        raise RecordError(
            f"{path} holds {len(records)} runs, and one is needed. Name one, such as {records[0].path.parent}."
        )
    return records[0]


def open_records(path: Path) -> list[Record]:
    """Open a record file, a run's folder, or a folder or zip file of runs, as CI hands them out."""
    if not path.exists():
        raise RecordError(f"{path} does not exist. Give a run's folder or a .parquet record.")
    if path.is_file():
        records = _unzip(path) if start_of(path).startswith(b"PK") else [stored(path)]
    elif (path / store.FILE_NAME).exists():
        records = [stored(path / store.FILE_NAME)]
    elif (path / parts.FOLDER).is_dir():
        records = [merge.merge(path, judge=Panel)]
    else:
        records = [record for run in runs_in(path) for record in open_records(run)]
    if not records:
        raise RecordError(
            f"{path} holds no {store.FILE_NAME}, checkpoint or alignment log, and no event file or MLflow metric. "
            "Give the folder of one, or name a log's file."
        )
    return records


def runs_in(folder: Path) -> list[Path]:
    names = (store.FILE_NAME, parts.FOLDER, "logs/rank-0.log", "logs/command.log")
    return sorted({folder / found.relative_to(folder).parts[0] for name in names for found in folder.glob(f"*/{name}")})


def is_run(path: Path) -> bool:
    """Tell whether this is surely one run or baseline, so that no other reader need be asked."""
    if path.is_dir():
        return (path / store.FILE_NAME).exists() or (path / parts.FOLDER).is_dir()
    if not start_of(path).startswith(b"PAR1"):
        return False
    try:
        store.Stream(path)
    except RecordError:
        return False
    return True


def _unzip(path: Path) -> list[Record]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if Path(name).name == store.FILE_NAME)
            if any(archive.getinfo(name).file_size > limits.ZIPPED_BYTES for name in names):
                raise RecordError(f"{path} holds a record of more than {limits.ZIPPED_BYTES:,} bytes. Unpack it first.")
            return [_typed(store.read(Path(f"{path}/{name}"), archive.read(name))) for name in names]
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError) as error:
        raise RecordError(f"{path} is a damaged zip file: {error}. Download it again.") from None
