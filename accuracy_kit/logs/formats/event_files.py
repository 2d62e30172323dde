"""Read TensorBoard's event files, through the tensorboard library."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accuracy_kit import text
from accuracy_kit.errors import RecordError, listed
from accuracy_kit.logs.entries import Entry, log_record, writer_of
from accuracy_kit.logs.metric_names import SUMMARY
from accuracy_kit.records import digests, entry_names
from accuracy_kit.records.schema import Record

_VERSION_EVENT = b"brain.Event:"
_TEXT = "/text_summary"
_NAMES = ("*tfevents*", "*/*tfevents*", "*/*/*tfevents*")


def read(path: Path) -> Record | None:
    is_event_file = path.is_file() and (_VERSION_EVENT in text.start_of(path, 48) or ".tfevents." in path.name)
    return _record(path, [path]) if is_event_file and b"\0" in text.start_of(path) else None


def read_folder(path: Path) -> Record | None:
    """Read the files of one run, which has a new one for each start."""
    files = sorted(file for name in _NAMES for file in path.glob(name) if file.is_file())
    folders = sorted({str(file.parent) for file in files})
    if len(folders) > 1:
        raise RecordError(f"{path} has event files in {len(folders)} folders: {listed(folders)}. Name one of them.")
    return _record(path, files) if files else None


def _record(path: Path, files: list[Path]) -> Record:
    entries: list[Entry] = []
    notes = [f"of the folder {path}, only the event files are read"] if path.is_dir() else []
    for entry in (entry for file in files for entry in entries_of(file)):
        if entry.fields:
            entries.append(entry)
        elif len(kept := [own for own in entries if int(own.step or 0) < int(entry.step or 0)]) < len(entries):
            notes.append(f"{path} declares {len(entries) - len(kept):,} values void, by a restart at step {entry.step}")
            entries = kept
    if all(label.startswith(SUMMARY) for entry in entries for label in entry.fields):
        raise RecordError(f"{path} holds no scalar: nothing to compare. Log the loss, and close the writer.")
    writer = writer_of(entries, is_dashboard=True)
    return log_record(path, entries, writer, form="tensorboard", description="a TensorBoard log", notes=notes)


def entries_of(file: Path) -> Iterator[Entry]:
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
