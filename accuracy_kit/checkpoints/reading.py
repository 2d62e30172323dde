"""Turn a checkpoint into a record, with the digests that a live run would give."""

import io
import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from accuracy_kit.capture.tensors import dtype_name
from accuracy_kit.checkpoints import file_kinds, folders, pickles
from accuracy_kit.checkpoints.differences import HeldTensor
from accuracy_kit.checkpoints.folders import CheckpointFiles
from accuracy_kit.checkpoints.formats import dcp, documents, tensor_files
from accuracy_kit.checkpoints.source import Checkpoint, Files
from accuracy_kit.checkpoints.stored import Entries, Opaque, RawFile, Stored, entries_of, refusing, values_of
from accuracy_kit.errors import RecordError, listed
from accuracy_kit.records import digests, entry_names, limits, redaction
from accuracy_kit.records.rows import Box, Columns, Join, Numbers, Piece
from accuracy_kit.records.schema import PLAIN, SCHEMA, Metadata
from accuracy_kit_kernels.digest import lane_count, summarize

_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PK")


def read(path: Path, found: CheckpointFiles) -> Checkpoint:
    """The weights keep their own names, and the entries of a folder's other files are named FILE:ENTRY."""
    entries: dict[str, Any] = {}
    annotations: dict[str, set[str]] = defaultdict(set)
    folder, notes = found.folder or path, list(found.notes)
    for file, weights in tensor_files.read_weights(found):
        _gather(entries, path, weights.entries)
        _gather(entries, path, _misplaced(found, file, weights))
        notes += [*weights.notes, *[dcp.ONE_RANK] * weights.holds_pieces]
        for key, text in weights.annotations.items():
            annotations[key].add(text)
    held = {name.partition(entry_names.UNPACKED)[0] for name in entries}
    if missing := [name for name in found.promised or () if name not in held]:
        raise RecordError(f"the index of {path} lists {missing[0]}, which no shard holds. Copy the checkpoint again.")
    _require_tensors(path, entries)
    _gather(entries, path, _annotations({key: " | ".join(sorted(texts)) for key, texts in annotations.items()}))
    _gather(entries, path, [("index:file", "missing")] * found.lacks_index)

    files = _labelled(folder, [*found.companions, *found.others])
    for label, file in files.items():
        contents = tensor_files.read(file)
        own = [*contents.entries, *_annotations(contents.annotations)] or [(entry_names.EMPTY, None)]
        _gather(entries, path, ((f"{label}:{name}", entry) for name, entry in own))
        notes += contents.notes
    notes = list(dict.fromkeys(notes))
    if names := [name for name, entry in entries.items() if isinstance(entry, RawFile)]:
        notes.append(f"compared by their bytes: {listed(names)}")
    if names := list(_labelled(folder, found.passed_over)):
        notes.append(f"not compared, since a file system, an editor or a profiler left them: {listed(names)}")
    pieces = [file for label, file in files.items() if file_kinds.is_consolidated_piece(label)]
    details = replace(weights.files, is_folder=path.is_dir(), overridden_by=found.overridden_by)
    details = replace(details, has_other_pieces=bool(pieces) and not _repeat(pieces, entries))
    metadata = Metadata("", form="checkpoint", notes=notes, companions=dict.fromkeys(files, True))
    return _record(path, entries, metadata.as_foreign("checkpoint", "a checkpoint", details))


def _labelled(folder: Path, files: Sequence[Path]) -> dict[str, Path]:
    labelled: dict[str, Path] = {}
    for file in sorted(files):
        # A DCP folder has one label, however it was saved.
        named = file.with_name(folders.DCP_METADATA) if folders.is_dcp_metadata(file) else file
        above, base = ("", folder) if file.is_relative_to(folder) else (file_kinds.ABOVE, folder.parent)
        label = documents.steady_label(_printable(above + named.relative_to(base).as_posix()), file)
        numbered = itertools.chain([label], (f"{label}#{number}" for number in itertools.count(2)))
        labelled[next(name for name in numbered if name not in labelled)] = file
    return labelled


def _annotations(texts: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(f"{entry_names.ANNOTATIONS}{key}", text) for key, text in texts.items()]


def _misplaced(found: CheckpointFiles, file: Path, weights: tensor_files.Contents) -> list[tuple[str, Any]]:
    """An index only repeats what its shards hold. Where it does not, a loader misses a tensor, so that is an entry."""
    if not found.index_file or not found.promised or found.is_in_pieces:
        return []
    places = {name: found.promised.get(name) for name, entry in weights.entries if isinstance(entry, Stored)}
    return [
        (f"index:{name}", place) for name, place in places.items() if found.index_file.parent / (place or "") != file
    ]


def _repeat(pieces: Sequence[Path], entries: Mapping[str, Any]) -> bool:
    """Tell whether the ranks' pieces, put together, are the consolidated weights."""
    try:
        joined = dcp.read_safetensors(pieces)
    except RecordError:
        return False
    return all(isinstance(entries.get(name), Stored) and whole.is_same(entries[name]) for name, whole in joined)


def values_in(file: Path) -> list[tuple[str, Any, str | None]]:
    return [(name, *_as_values(entry)) for name, entry in tensor_files.read(file).entries]


def _as_values(entry: Any) -> tuple[Any, str | None]:
    if not isinstance(entry, Stored) or entry.dtype.is_complex:
        return entry, None
    values = values_of(entry.tensor()).reshape(entry.shape)
    return values if entry.dtype.is_floating_point else values.astype("int64"), dtype_name(entry.dtype)


def tensors_of_dcp(folder: Path) -> dict[str, Stored]:
    entries = dict(dcp.read(dcp.read_metadata(folder / folders.DCP_METADATA)))
    return {name: entries[name] for name in sorted(entries) if isinstance(entries[name], Stored)}


def of_entries(
    path: Path, nested: Mapping[str, Any], form: str, description: str, notes: Sequence[str], needs_tensors: bool
) -> Checkpoint:
    entries: dict[str, Any] = {}
    _gather(entries, path, entries_of("", nested))
    for name, entry in entries.items():
        # Any other object would be known by its repr, which may leave out what differs.
        if not isinstance(entry, Stored | int | float | complex | str | bytes | None):
            raise RecordError(
                f"the reader of {path} gave a {type(entry).__name__} for {name}. Give tensors, arrays, numbers or text."
            )
    if needs_tensors:
        _require_tensors(path, entries)
    metadata = Metadata("", form=form, notes=list(notes))
    return _record(path, entries, metadata.as_foreign("checkpoint", description, Files(is_folder=path.is_dir())))


def _require_tensors(path: Path, entries: Mapping[str, Any]) -> None:
    if any(isinstance(entry, RawFile) for entry in entries.values()):
        raise RecordError(
            f"{path} is damaged, cut short, TorchScript or a pickle that only its own library can load. "
            "Save its state_dict() with torch.save."
        )
    if not any(isinstance(entry, Stored) for entry in entries.values()):
        classes = sorted({entry for name, entry in entries.items() if name.endswith("__class__")})
        objects = f", only {listed(classes)}" if classes else ""
        raise RecordError(
            f"the checkpoint {path} holds no tensors{objects}, so there is nothing to compare. Save it again."
        )


def _gather(entries: dict[str, Any], path: Path, named: Iterable[tuple[str, Any]]) -> None:
    for name, entry in (part for whole in named for part in _unpacked(*whole)):
        name = _printable(name)
        if name in entries:
            raise RecordError(
                f"{path} holds {name} twice. Give its entries distinct names, or name one file of the folder."
            )
        if len(entries) >= limits.CHECKPOINT_ENTRIES:
            raise RecordError(
                f"{path} holds more than {limits.CHECKPOINT_ENTRIES:,} entries, which is the limit. Save it in parts."
            )
        entries[name] = entry


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _record(path: Path, entries: Mapping[str, Any], metadata: Metadata) -> Checkpoint:
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Stored)}
    plain = {name: _without_credential(name, entry) for name, entry in entries.items() if name not in tensors}
    others = [_other_row(name, entry) for name, entry in plain.items()]
    rows = pa.concat_tables([pa.Table.from_pydict(_columns(tensors), SCHEMA), pa.Table.from_pylist(others, SCHEMA)])
    held = {name: HeldTensor(stored) for name, stored in tensors.items()}
    suspects = rows.filter(pc.field("non_finite") > 0)["name"].to_pylist()
    texts = {name: str(entry) for name, entry in plain.items() if entry_names.may_be_stored(name, entry)}
    metadata = replace(metadata, with_nan=[name for name in suspects if tensors[name].has_nan()], texts=texts)
    return Checkpoint(rows, metadata, path, held=held, plain=plain)


def _without_credential(name: str, entry: Any) -> Any:
    """Not even its digest is kept, against which guesses could be tried."""
    if entry is None or isinstance(entry, bool) or not entry_names.is_credential(name, isinstance(entry, str)):
        return entry
    return redaction.SECRET


def _columns(tensors: Mapping[str, Stored]) -> Columns:
    shards = [(name, shard) for name, stored in tensors.items() for shard in stored.shards]
    lanes, statistics = summarize([shard for _, shard in shards])
    assert statistics is not None
    pieces = [
        Piece(Box(name, dtype_name(local.dtype), lane_count(local.dtype), list(shape), list(offset), list(local.shape)))
        for name, (local, shape, offset) in shards
    ]
    return Join("checkpoint", pieces).columns(0, Numbers(lanes.numpy(), statistics.numpy()))


def _other_row(name: str, value: Any) -> dict[str, Any]:
    """An epoch, a learning rate or a scheduler's state belongs to a checkpoint as much as its tensors do."""
    row = {"step": 0, "kind": "checkpoint", "name": name, "shape": [], "replica": False}
    if isinstance(value, RawFile):
        return row | {"dtype": "bytes", "shape": [value.size], "digest": value.digest}
    if isinstance(value, float):
        content = struct.pack("<d", value)
    elif isinstance(value, set | frozenset):
        content = repr(sorted(map(repr, value))).encode()
    elif isinstance(value, int):
        content = hex(value).encode()
    else:
        content = ascii(value).encode()
    is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
    dtype = PLAIN + ("object" if isinstance(value, Opaque) else type(value).__name__)
    digest = digests.of_bytes(dtype.encode() + content)
    return row | {"dtype": dtype, "digest": digest, "value": float(value) if is_number else None}


def _unpacked(name: str, entry: Any) -> Entries:
    """Take apart a pickle that a state_dict keeps as bytes, as Transformer Engine does with its FP8 `_extra_state`.

    It names each of its tensors by an address, so its bytes differ between equal states.
    """
    if content := _pickled_in(entry):
        load = pickles.load_torch_save if content.startswith(b"PK") else pickles.load_plain_pickle
        with suppress(RecordError), refusing("it only starts like a pickle"):
            parts = entries_of("", load(io.BytesIO(content)))
            if any(isinstance(part, Stored) for _, part in parts):
                return [(f"{name}{entry_names.UNPACKED}{inner}", part) for inner, part in parts]
    return [(name, entry)]


def _pickled_in(entry: Any) -> bytes | None:
    if isinstance(entry, bytes | bytearray):
        return bytes(entry) if entry.startswith(_PICKLE_STARTS) else None
    if not isinstance(entry, Stored) or entry.dtype != torch.uint8 or len(entry.shape) != 1 or entry.size < 2:
        return None
    is_packed = entry.read((slice(0, 2),)).numpy().tobytes() in _PICKLE_STARTS
    return entry.tensor().numpy().tobytes() if is_packed else None
