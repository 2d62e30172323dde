"""Turn a checkpoint into a record, with the digests that a live run would give."""

import itertools
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from accuracy_kit.capture.tensors import dtype_name
from accuracy_kit.errors import RecordError, listed
from accuracy_kit.readers.checkpoints import dcp, tensor_files
from accuracy_kit.readers.checkpoints.differences import HeldTensor
from accuracy_kit.readers.checkpoints.folders import CheckpointFiles
from accuracy_kit.readers.checkpoints.stored import Opaque, Stored
from accuracy_kit.records import digests, limits
from accuracy_kit.records.rows import Box, Columns, Join, Numbers, Piece
from accuracy_kit.records.schema import PLAIN, SCHEMA, Metadata, Record
from accuracy_kit_kernels.digest import lane_count, summarize


def read(path: Path, found: CheckpointFiles) -> Record:
    entries, loaded = _entries(path, found), {}
    for file in found.companions:
        label = _printable(file.name)
        try:
            _gather(entries, path, ((f"{label}:{name}", entry) for name, entry in tensor_files.read(file)))
            loaded[label] = True
        except tensor_files.UnloadableError:  # as the pickled arguments in most trainers' folders are
            loaded[label] = False
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Stored)}
    plain = [_plain_row(name, entry) for name, entry in entries.items() if name not in tensors]
    unread = {
        "not read": [_printable(str(file.relative_to(path))) for file in found.others],
        "not read, since weights_only cannot load them": [file for file in loaded if not loaded[file]],
    }
    notes = [f"{why}: {listed(names)}" for why, names in unread.items() if names]
    return Record(
        pa.concat_tables([pa.Table.from_pydict(_columns(tensors), SCHEMA), pa.Table.from_pylist(plain, SCHEMA)]),
        Metadata("", form="checkpoint", notes=notes, companions=loaded).as_foreign(),
        path,
        {name: HeldTensor(stored) for name, stored in tensors.items()},
    )


def _entries(path: Path, found: CheckpointFiles) -> dict[str, Any]:
    """Those of its companions are not among them."""
    named: Iterable[tuple[str, Any]] = itertools.chain.from_iterable(map(tensor_files.read, found.files))
    if found.is_distributed:
        named = dcp.read(found.files[0].parent)
    entries: dict[str, Any] = {}
    _gather(entries, path, named)
    if missing := [name for name in found.promised if name not in entries]:
        raise RecordError(f"the index of {path} lists {missing[0]}, which no shard holds. Copy the checkpoint again.")
    if not any(isinstance(entry, Stored) for entry in entries.values()):
        raise RecordError(f"the checkpoint {path} holds no tensors, so there is nothing to compare. Save it again.")
    return entries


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


def _columns(tensors: Mapping[str, Stored]) -> Columns:
    shards = [(name, shard) for name, stored in tensors.items() for shard in stored.shards]
    lanes, statistics = summarize([shard for _, shard in shards])
    assert statistics is not None
    pieces = [
        Piece(Box(name, dtype_name(local.dtype), lane_count(local.dtype), list(shape), list(offset), list(local.shape)))
        for name, (local, shape, offset) in shards
    ]
    return Join("checkpoint", pieces).columns(0, Numbers(lanes.numpy(), statistics.numpy()))


def _plain_row(name: str, value: Any) -> dict[str, Any]:
    """An epoch, a learning rate or a scheduler's state belongs to a checkpoint as much as its tensors do."""
    if isinstance(value, float):
        content = struct.pack("<d", value)
    elif isinstance(value, set | frozenset):
        content = repr(sorted(map(repr, value))).encode()
    else:
        content = (hex(value) if isinstance(value, int) else ascii(value)).encode()
    is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
    row = {"step": 0, "kind": "checkpoint", "name": name, "shape": [], "replica": False}
    dtype = f"{PLAIN}{'object' if isinstance(value, Opaque) else type(value).__name__}"
    digest = digests.of_bytes(dtype.encode() + content)
    return row | {"dtype": dtype, "digest": digest, "value": float(value) if is_number else None}
