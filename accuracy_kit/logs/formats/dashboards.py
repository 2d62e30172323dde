"""Read what dashboards keep or export: TensorBoard's event files and JSON, and MLflow's metric files."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accuracy_kit import text
from accuracy_kit.errors import RecordError, listed
from accuracy_kit.logs.entries import NUMBER, Entry, log_record, writer_of
from accuracy_kit.logs.metric_names import SUMMARY, UNNAMED, common_metric
from accuracy_kit.logs.model import Writer
from accuracy_kit.records import digests, entry_names
from accuracy_kit.records.schema import Record

_VERSION_EVENT, _TEXT = b"brain.Event:", "/text_summary"
_EVENT_FILES = ("*tfevents*", "*/*tfevents*", "*/*/*tfevents*")
# A time, a value and a step, and in later releases the name and digest of a data set.
_MLFLOW_LINE = re.compile(rf"\d{{10,13}}\s+({NUMBER.pattern})\s+(\d+)(?: \S+ \S+)?", re.IGNORECASE | re.ASCII)


def label_of(path: Path) -> str:
    """A file's name may have been changed, so it counts only if it plainly names a metric."""
    tag = re.sub(r".*-tag-|\.(json|csv)$", "", path.name)
    return tag if common_metric(tag) else UNNAMED


def read_json_export(path: Path) -> Record | None:
    if not text.starts_json(path, r'\[\s*\[\s*[^\s,]+,\s*"?\d+"?,\s*[^\s,]+\s*\]'):
        return None
    entries, label = [], label_of(path)
    for number, point in enumerate(text.parse_json(path, "["), 1):
        if not isinstance(point, list) or len(point) != 3:
            raise RecordError(f"{path}, entry {number}: {point!r:.60} is not [time, step, value]. Export it again.")
        entries.append(Entry(f"{path}, entry {number}", str(point[1]), {label: str(point[2])}))
    writer = Writer(is_dashboard=True)
    return log_record(path, entries, writer, form="tensorboard-export", description="an export of TensorBoard")


def read_mlflow_file(path: Path) -> Record | None:
    return _mlflow_record(path, {label_of(path): path}) if _is_mlflow(path) else None


def read_folder(path: Path) -> Record | None:
    """Read what a dashboard keeps of one run. It often lies beside other things, so this is for a last try."""
    files = sorted(file for name in _EVENT_FILES for file in path.glob(name) if file.is_file())  # one for each start
    folders = sorted({str(file.parent) for file in files})
    if len(folders) > 1:
        raise RecordError(f"{path} has event files in {len(folders)} folders: {listed(folders)}. Name one of them.")
    if files:
        return _event_record(path, files)
    root = path / "metrics" if (path / "metrics").is_dir() else path
    if root.resolve().name != "metrics" and not any(map(_is_mlflow, root.iterdir())):
        return None
    # A name with slashes makes subfolders.
    metrics = {str(file.relative_to(root)): file for file in sorted(root.rglob("[!.]*")) if file.is_file()}
    return _mlflow_record(path, metrics) if any(map(_is_mlflow, metrics.values())) else None


def _is_mlflow(file: Path) -> bool:
    return any(_MLFLOW_LINE.fullmatch(line.strip()) for line in itertools.islice(text.lines(file), 5))


def _mlflow_record(path: Path, files: dict[str, Path]) -> Record:
    entries = []
    for label, file in files.items():
        own: list[Entry] = []
        for number, line in enumerate(text.lines(file), 1):
            if found := _MLFLOW_LINE.fullmatch(line.strip(" \t\n\xa0")):
                own.append(Entry(f"{file}, line {number}", found[2], {label: found[1]}))
            elif re.search(r"\d" if own else r"\d{10}", line):
                raise RecordError(f"{file}, line {number}: {line!a:.80} is not a time, a value and a step. Repair it.")
        if not own:
            raise RecordError(f"{file} is not a metric of MLflow. Move it out of {path}, or name one file.")
        # Without a step, MLflow writes 0.
        has_steps = len(own) == 1 or any(entry.step != "0" for entry in own)
        entries += own if has_steps else [entry._replace(step=None) for entry in own]
    notes = [f"of the folder {path}, only the metrics are read"] * path.is_dir()
    description = "MLflow's metrics" if path.is_dir() else "an MLflow metric"
    return log_record(path, entries, writer_of(entries, True), form="mlflow", description=description, notes=notes)


def read_event_file(path: Path) -> Record | None:
    is_event_file = path.is_file() and (_VERSION_EVENT in text.start_of(path, 48) or ".tfevents." in path.name)
    return _event_record(path, [path]) if is_event_file and b"\0" in text.start_of(path) else None


def _event_record(path: Path, files: list[Path]) -> Record:
    entries: list[Entry] = []
    notes = [f"of the folder {path}, only the event files are read"] if path.is_dir() else []
    for entry in (entry for file in files for entry in event_entries(file)):
        if entry.fields:
            entries.append(entry)
        elif len(kept := [own for own in entries if int(own.step or 0) < int(entry.step or 0)]) < len(entries):
            notes.append(f"{path} declares {len(entries) - len(kept):,} values void, by a restart at step {entry.step}")
            entries = kept
    if all(label.startswith(SUMMARY) for entry in entries for label in entry.fields):
        raise RecordError(f"{path} holds no scalar: nothing to compare. Log the loss, and close the writer.")
    writer = writer_of(entries, is_dashboard=True)
    return log_record(path, entries, writer, form="tensorboard", description="a TensorBoard log", notes=notes)


def event_entries(file: Path) -> Iterator[Entry]:
    """Yield one for each value, and one without fields where a writer purged what it had from that step on."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise RecordError(
            f"{file} is a TensorBoard event file, and the library that reads it is missing ({error}). "
            "Install it with: pip install tensorboard"
        ) from None
    # The library's loaders end quietly at a damaged record, since a training may still be writing it.
    reader, count = pywrap_tensorflow.PyRecordReader_New(str(file)), 0
    while True:
        count += 1
        try:
            reader.GetNext()
            event = Event.FromString(reader.record())
        except errors.OutOfRangeError:
            return
        except (errors.DataLossError, DecodeError):
            raise RecordError(
                f"{file} is cut short or damaged at event {count:,}. Copy it again once its training has ended."
            ) from None
        place, step = f"{file}, event {count:,}", str(event.step)
        if event.session_log.status == event.session_log.START:
            yield Entry(place, step, {})
        for value in event.summary.value:
            content = value.simple_value if value.HasField("simple_value") else None
            if value.HasField("tensor"):
                content = make_ndarray(value.tensor).tolist()
            if isinstance(content, int | float):
                yield Entry(place, step, {value.tag: repr(content)})
            elif value.tag.endswith(_TEXT) and isinstance(content, list):
                yield Entry(place, step, {SUMMARY + value.tag: _steady_text(value.tag.removesuffix(_TEXT), content)})
            elif value.WhichOneof("value") and not value.tag.startswith("_hparams_/"):
                yield Entry(place, step, {SUMMARY + value.tag: f"#{digests.of_bytes(value.SerializeToString())}"})


def _steady_text(tag: str, content: list[Any]) -> str:
    """Megatron writes each argument as a text, and `Trainer` all of them as one JSON object."""
    try:
        settings = dict(json.loads(content[0]))
    except (ValueError, TypeError, IndexError, RecursionError):
        settings = {tag: content}
    prefix = "config.json:" if tag == "model_config" else "args."
    return repr({key: item for key, item in settings.items() if not entry_names.is_incidental_text(prefix + str(key))})
