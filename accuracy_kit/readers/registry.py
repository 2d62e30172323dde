"""Open whatever a user names as a record: a run, a baseline, a checkpoint, or another tool's file."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path

from accuracy_kit import checkpoints, logs, text
from accuracy_kit.errors import AccuracyKitError, RecordError
from accuracy_kit.readers import generations, runs
from accuracy_kit.records import gc_pause
from accuracy_kit.records.schema import Record

Reader = Callable[[Path], Record | list[Record] | None]
"""It is given a file or a folder, and returns None if the content is not of its format."""

ENTRY_POINTS = "accuracy_kit.readers"

# The first to know a file reads it.
_OF_BITS: dict[str, Reader] = {"a checkpoint": checkpoints.read, "a run or a baseline": runs.read}
_OF_TEXT: dict[str, Reader] = {
    **logs.READERS,
    "an index of shards": checkpoints.read_index,
    "golden values of inference": generations.read,
    **logs.LAST_READERS,
}
BUILT_IN = _OF_BITS | _OF_TEXT


def open_one(path: Path, name: str | None = None, pattern: str | None = None) -> Record:
    return runs.only_one(path, open_all(path, name, pattern))


def open_all(path: Path, name: str | None = None, pattern: str | None = None) -> list[Record]:
    """`name` is what the baseline is kept under. A text file in which `pattern` matches is read by it."""
    with gc_pause.paused():
        return [record.named(name) for record in _read(path, pattern)]


def _read(path: Path, pattern: str | None) -> list[Record]:
    expression = None if pattern is None else logs.compiled_pattern(pattern)
    if runs.is_run(path):
        return runs.open_records(path)
    installed = _installed()
    choices = f"Give one of these: {', '.join([*BUILT_IN, *installed])}."
    if not path.exists():
        raise RecordError(f"{path} does not exist. {choices}")
    if not path.is_dir() and not path.is_file():
        raise RecordError(f"{path} is a pipe or a device, and cannot be read twice. Save its content to a file.")
    # A team's own readers come first, since their format may be a special case of one of ours.
    if records := _by_the_only_reader(path, installed):
        return records
    if path.is_dir():
        return _by_the_only_reader(path, BUILT_IN) or _metrics_or_runs(path)
    start = text.start_of(path)
    if start.startswith(b"\x1f\x8b"):
        raise RecordError(f"{path} is compressed with gzip. Unpack it first.")
    if start.startswith(checkpoints.LFS_POINTER):
        raise RecordError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if expression and not text.is_binary(path) and (record := logs.read_by_pattern(expression, path)):
        return [record]
    for _, records in _readings(path, _OF_BITS):
        return records
    text.require_json_size(path)
    for _, records in _readings(path, _OF_TEXT):
        return records
    if not start:
        raise RecordError(f"{path} is empty: nothing to compare. {choices}")
    if b"\0" in start:
        raise RecordError(f"{path} is of no known format. {choices} {text.SAVE_AS_UTF8}")
    if expression:
        raise RecordError(
            f"--pattern {pattern} matches no line of {path}, which is of no known format. Correct the pattern. "
            "Without that flag, a baseline's own is used."
        )
    hint = f"For any other log, describe its lines, as in {logs.EXAMPLE_PATTERN}."
    raise RecordError(f"{path} is of no known format. {choices} {hint}")


def _metrics_or_runs(folder: Path) -> list[Record]:
    log = None if runs.runs_in(folder) else logs.read_folder(folder)
    return [log] if log else runs.open_records(folder)


def _readings(path: Path, readers: Mapping[str, Reader]) -> Iterator[tuple[str, list[Record]]]:
    for what, reader in readers.items():
        if found := reader(path):
            yield what, found if isinstance(found, list) else [found]


def _by_the_only_reader(path: Path, readers: Mapping[str, Reader]) -> list[Record]:
    """Choosing between two readers would leave what the other sees uncompared."""
    readings = dict(_readings(path, readers))
    if len(readings) > 1:
        first, second, *_ = readings
        remedy = "Name one file, or keep each in a folder of its own" if path.is_dir() else "Uninstall one reader"
        raise RecordError(f"{path} holds both {first} and {second}. {remedy}.")
    return next(iter(readings.values()), [])


def _installed() -> dict[str, Reader]:
    return {
        f"the format {entry.name} ({entry.value})": partial(_read_with_plugin, entry)
        for entry in metadata.entry_points(group=ENTRY_POINTS)
    }


def _read_with_plugin(entry: metadata.EntryPoint, path: Path) -> Record | None:
    try:
        record = entry.load()(path)
        if not isinstance(record, Record | None):
            raise TypeError(f"it returned a {type(record).__name__}, where a Record or None is needed")
    except AccuracyKitError:
        raise
    except (Exception, SystemExit) as error:
        package = entry.dist.name if entry.dist else entry.module
        raise RecordError(
            f"the reader {entry.name} ({entry.value}) failed on {path}: {type(error).__name__}: {error}. "
            f"Check that file, or repair or uninstall the package {package}."
        ) from None
    return record
