"""Turn a checkpoint into a record, with the digests that a live run would give."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.capture.tensors import dtype_name
from accuracy_kit.errors import RecordError, listed
from accuracy_kit.readers.checkpoints import folders, rank_pieces, tensor_files
from accuracy_kit.readers.checkpoints.differences import HeldTensor
from accuracy_kit.readers.checkpoints.folders import CheckpointFiles
from accuracy_kit.readers.checkpoints.stored import Opaque, RawFile, Stored, leaves
from accuracy_kit.records import digests, entry_names, limits, redaction
from accuracy_kit.records.rows import Box, Columns, Join, Numbers, Piece
from accuracy_kit.records.schema import PLAIN, SCHEMA, Metadata, Record
from accuracy_kit.records.traits import Traits
from accuracy_kit_kernels.digest import lane_count, summarize

_MOST_NAMED = 100


def read(path: Path, found: CheckpointFiles) -> Record:
    """The weights keep their own names, and the entries of a folder's other files are named FILE:ENTRY."""
    entries: dict[str, Any] = {}
    foreign: set[str] = set()
    folder, notes = found.folder or path, list(found.notes)
    for prefix, weights in _weights(found):
        _gather(entries, path, ((prefix + name, entry) for name, entry in weights.entries))
        foreign |= weights.foreign
        notes += weights.notes + [rank_pieces.ONE_RANK] * weights.holds_pieces
    if missing := [name for name in found.promised if name not in entries]:
        raise RecordError(f"the index of {path} lists {missing[0]}, which no shard holds. Copy the checkpoint again.")
    _require_tensors(path, entries, foreign)

    is_compared, uncounted = {}, dict[str, str]()
    for file in sorted([*found.companions, *found.others]):
        # A DCP folder has one label, however it was saved.
        named = file.with_name(folders.DCP_METADATA) if folders.is_dcp_metadata(file) else file
        label = _printable(named.relative_to(folder).as_posix())
        contents = tensor_files.read(file)
        is_compared[label] = contents.is_worth_comparing
        if is_compared[label]:
            _gather(entries, path, ((f"{label}:{name}", entry) for name, entry in contents.entries))
            foreign |= contents.foreign
            notes += contents.notes
            uncounted |= {f"{label}:{name}": value for name, value in contents.uncounted.items()}
    remarks = {
        "not compared, since they are pickles without a tensor": [
            file for file in is_compared if not is_compared[file]
        ],
        "compared by their bytes": [name for name, entry in entries.items() if isinstance(entry, RawFile)],
        "the text in objects of these classes is not compared": sorted(map(_printable, foreign)),
    }
    notes = [*dict.fromkeys(notes), *(f"{remark}: {listed(names)}" for remark, names in remarks.items() if names)]
    if names := [_printable(file.relative_to(folder).as_posix()) for file in found.passed_over]:
        notes.append(f"not compared, since they are text, logs or the like: {listed(names, _MOST_NAMED)}")
    traits = Traits(
        "a checkpoint",
        ["checkpoint"],
        has_steps=False,
        is_folder=path.is_dir(),
        overridden_by=found.overridden_by,
        has_all_settings=True,
        **weights.traits,
    )
    record = _record(path, entries, Metadata("", form="checkpoint", notes=notes, companions=is_compared), traits)
    return replace(record, uncounted=uncounted)


def _weights(found: CheckpointFiles) -> Iterator[tuple[str, tensor_files.Contents]]:
    """Yield the contents of the weights' files, each with the prefix of its names."""
    if found.is_deepspeed:
        yield "", tensor_files.read_deepspeed(found.files)
    elif found.is_in_pieces:
        yield "", tensor_files.read_pieces(found.files)
    elif found.is_numpy:
        yield "", tensor_files.read_arrays(found.files[0])
    elif found.is_per_rank:
        for file in found.files:
            yield f"{file.parent.name}.", tensor_files.read_megatron_rank(file, len(found.files))
    else:
        for file in found.files[:1] if found.is_distributed else found.files:
            yield "", tensor_files.read(file)


def of_entries(
    path: Path, nested: Mapping[str, Any], form: str, description: str, notes: Sequence[str], needs_tensors: bool = True
) -> Record:
    entries: dict[str, Any] = {}
    _gather(entries, path, leaves("", nested, {}))
    for name, entry in entries.items():
        # Any other object would be known by its repr, which may leave out what differs.
        if not isinstance(entry, Stored | int | float | complex | str | bytes | None):
            raise RecordError(
                f"the reader of {path} gave a {type(entry).__name__} for {name}. Give tensors, arrays, numbers or text."
            )
    if needs_tensors:
        _require_tensors(path, entries, set())
    traits = Traits(description, ["checkpoint"], has_steps=False, is_folder=path.is_dir(), has_all_settings=True)
    return _record(path, entries, Metadata("", form=form, notes=list(notes)), traits)


def _require_tensors(path: Path, entries: Mapping[str, Any], foreign: set[str]) -> None:
    if any(isinstance(entry, RawFile) for entry in entries.values()):
        raise RecordError(
            f"{path} is damaged, cut short, TorchScript or a pickle that only its own library can load. "
            "Save its state_dict() with torch.save."
        )
    if not any(isinstance(entry, Stored) for entry in entries.values()):
        objects = f", only {listed(sorted(foreign))}" if foreign else ""
        raise RecordError(
            f"the checkpoint {path} holds no tensors{objects}, so there is nothing to compare. Save it again."
        )


def _gather(entries: dict[str, Any], path: Path, named: Iterable[tuple[str, Any]]) -> None:
    for name, entry in named:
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


def _record(path: Path, entries: Mapping[str, Any], metadata: Metadata, traits: Traits) -> Record:
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Stored)}
    plain = {name: _without_credential(name, entry) for name, entry in entries.items() if name not in tensors}
    others = [_other_row(name, entry) for name, entry in plain.items()]
    rows = pa.concat_tables([pa.Table.from_pydict(_columns(tensors), SCHEMA), pa.Table.from_pylist(others, SCHEMA)])
    held = {name: HeldTensor(stored) for name, stored in tensors.items()}
    suspects = rows.filter(pc.field("non_finite") > 0)["name"].to_pylist()
    texts = {name: str(entry) for name, entry in plain.items() if entry_names.may_be_stored(name, entry)}
    metadata = replace(metadata, with_nan=[name for name in suspects if tensors[name].has_nan()], texts=texts)
    return Record(rows, metadata.as_foreign(traits), path, held, plain=plain)


def _without_credential(name: str, entry: Any) -> Any:
    """Not even its digest is kept, against which guesses could be tried."""
    if entry is None or isinstance(entry, bool) or not entry_names.is_credential(name):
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
