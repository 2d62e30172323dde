"""Read torch.distributed.checkpoint (DCP) folders.

torch's own reader unpickles the metadata unguarded, and copies every tensor into memory. So the metadata is read
here, and each piece, which is a whole `torch.save` file, goes to torch's guarded loader as a part of a file mapping.
With safetensors as the format, the tensors of one file share a safetensors file that ends it.
"""

import io
import json
import math
import mmap
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import _weights_only_unpickler

from accuracy_kit.checkpoints import folders
from accuracy_kit.checkpoints.formats import rank_pieces
from accuracy_kit.checkpoints.stored import Opaque, entries_of
from accuracy_kit.errors import RecordError, gist
from accuracy_kit.records import digests
from accuracy_kit_kernels.digest import Shard

_METADATA_MODULES = (
    "torch.distributed.checkpoint.metadata",
    "torch.distributed.checkpoint.filesystem",
    # Megatron keeps its plans of the saving there too.
    "torch.distributed.checkpoint.planner",
    "megatron.core.dist_checkpointing.strategies.torch",
)

Unpack = Callable[[str, bytes], list[tuple[str, Any]]]
"""It takes apart an entry that is no tensor, given its name and its bytes."""


class _Piece(NamedTuple):
    file: Path
    mapping: torch.UntypedStorage
    start: int
    end: int
    is_raw: bool = False
    """Whether it is a tensor's elements alone, as safetensors keeps them."""

    def opened(self) -> mmap.mmap:
        """Return a stream that stands at the piece's start, and ends where the piece does."""
        with self.file.open("rb") as file:
            stream = mmap.mmap(file.fileno(), self.end, access=mmap.ACCESS_READ)
        stream.seek(self.start)
        return stream

    def content(self) -> bytes:
        with self.opened() as stream:
            return stream.read()

    def tensor(self, dtype: torch.dtype) -> torch.Tensor:
        if self.is_raw:
            return torch.empty(0, dtype=dtype).set_(self.mapping[self.start : self.end])
        # This is torch.load(mmap=True, weights_only=True), which itself takes only whole files.
        with self.opened() as stream, torch.serialization._open_zipfile_reader(stream) as archive:  # type: ignore[arg-type]
            storage = self.mapping[self.start : self.end]
            return torch.serialization._load(archive, "cpu", _weights_only_unpickler, overall_storage=storage)


_Pieces = dict[tuple[int, ...], _Piece]
"""The pieces of one entry, by their offsets in the tensor."""


def read(folder: Path, metadata: Any = None, unpack: Unpack | None = None) -> list[tuple[str, Any]]:
    metadata = metadata or read_metadata(folder)
    with _reading(folder):
        return list(_entries(metadata, _pieces(folder, metadata), unpack or _plain_values))


def read_by_rank(folder: Path) -> list[tuple[str, Any]]:
    """Read a folder that was saved with use_collectives=False, in which each rank has metadata of its own."""
    ranks = [read_metadata(folder, file.name) for file in folders.metadata_of_ranks(folder)]
    with _reading(folder):
        saved = defaultdict(list)
        for rank, metadata in enumerate(ranks):
            pieces = _pieces(folder, metadata)
            for name, entry in metadata.state_dict_metadata.items():
                saved[name].append((rank, entry, pieces[name]))
        return [entry for name, parts in saved.items() for entry in _of_ranks(name, parts)]


def _of_ranks(name: str, parts: Sequence[tuple[int, Any, _Pieces]]) -> Iterator[tuple[str, Any]]:
    (_, entry, pieces), *others = parts
    if hasattr(entry, "chunks"):
        saved = [(rank, shard) for rank, own, found in parts for shard in _shards(name, own, found)]
        yield from rank_pieces.with_differing_copies(name, entry.properties.dtype, tuple(entry.size), saved)
        return
    content = _content(pieces)
    yield from _plain_values(name, content)
    for rank, _, found in others:
        if (copy := _content(found)) != content:
            yield from _plain_values(rank_pieces.name_of_copy(name, rank), copy)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except FileNotFoundError as error:
        raise RecordError(
            f"the checkpoint {folder} lacks {Path(error.filename).name}. Copy all ranks' files."
        ) from None
    except Exception as error:
        raise RecordError(
            f"the checkpoint {folder} is damaged or cut short: {gist(error)}. Save or copy it again."
        ) from None


def _pieces(folder: Path, metadata: Any) -> dict[str, _Pieces]:
    mappings: dict[Path, Any] = {}
    spans: dict[tuple[Path, int], Any] = {}
    pieces: dict[str, _Pieces] = defaultdict(dict)
    for index, place in metadata.storage_data.items():
        if getattr(place, "transform_descriptors", None):
            raise ValueError(f"it was saved with the extensions {place.transform_descriptors}, which cannot be read")
        file = folder / place.relative_path
        if file not in mappings:
            mappings[file] = torch.UntypedStorage.from_file(str(file), False, file.stat().st_size)
        if (file, place.offset) not in spans:
            spans[file, place.offset] = _safetensors_spans(file, place.offset)
        offset = tuple(getattr(index, "offset", None) or ())
        start, end = place.offset, place.offset + place.length
        if shared := spans[file, place.offset]:
            if (index.fqn, offset) not in shared:
                raise ValueError(f"{file.name} lacks a piece of {index.fqn}, since safetensors keeps one to a name")
            start, end = shared[index.fqn, offset]
        if end > mappings[file].nbytes():
            raise ValueError(f"{place.relative_path} ends before {index.fqn} does")
        pieces[index.fqn][offset] = _Piece(file, mappings[file], start, end, is_raw=bool(shared))
    return pieces


def _safetensors_spans(file: Path, start: int) -> dict[tuple[str, tuple[int, ...]], tuple[int, int]]:
    """Return where each piece lies, if a safetensors file begins at `start`. Its library opens only whole files."""
    with file.open("rb") as stream:
        stream.seek(start)
        opening = stream.read(9)
        if not folders.starts_safetensors(opening):
            return {}
        size = int.from_bytes(opening[:8], "little")
        if start + 8 + size > file.stat().st_size:
            raise ValueError(f"{file.name} ends within its safetensors header")
        header = json.loads(opening[8:] + stream.read(size - 1))
    offsets, data = rank_pieces.offsets_in(header.pop("__metadata__", None)), start + 8 + size
    spans = {name: tensor["data_offsets"] for name, tensor in header.items()}
    return {(name, offsets[name]): (data + first, data + last) for name, (first, last) in spans.items()}


def _entries(metadata: Any, pieces: Mapping[str, _Pieces], unpack: Unpack) -> Iterator[tuple[str, Any]]:
    for name, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            shards = _shards(name, entry, pieces[name])
            yield name, rank_pieces.joined(name, entry.properties.dtype, tuple(entry.size), shards)
        else:
            yield from unpack(name, _content(pieces[name]))


def _content(pieces: _Pieces) -> bytes:
    (piece,) = pieces.values()
    return piece.content()


def _shards(name: str, entry: Any, pieces: _Pieces) -> list[Shard]:
    shape, dtype = tuple(entry.size), entry.properties.dtype
    shards = []
    # Megatron-FSDP gives the sizes as plain tuples.
    for chunk in (chunk for chunk in entry.chunks if math.prod(chunk.sizes)):
        local = pieces[tuple(chunk.offsets)].tensor(dtype).detach()
        if local.dtype != dtype or local.numel() != math.prod(chunk.sizes):
            raise ValueError(f"a piece of {name} is not what the metadata says")
        shards.append(Shard(local.view(chunk.sizes), shape, tuple(chunk.offsets)))
    return shards


def _plain_values(name: str, content: bytes) -> list[tuple[str, Any]]:
    try:
        return entries_of(name, torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
    except pickle.UnpicklingError:
        return [(name, Opaque(digests.of_bytes(content)))]


class _Described:
    """An inert stand-in for the classes of DCP's metadata."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        # A tensor's properties are pickled as a tuple that starts with the dtype.
        vars(self).update(state if isinstance(state, dict) else {"dtype": state[0]})


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        is_path = module in ("pathlib", "pathlib._local") and name.endswith("Path")
        if module in _METADATA_MODULES or is_path or (module, name) == ("torch.serialization", "_get_layout"):
            return type("Described", (_Described,), {})
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of DCP's format")


def read_metadata(folder: Path, name: str = folders.DCP_METADATA) -> Any:
    try:
        with (folder / name).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        files = {place.relative_path for place in metadata.storage_data.values()}
        outside = [name for name in files if Path(name).name != name]
    except FileNotFoundError:
        raise RecordError(f"{folder} is not a checkpoint: it has no .metadata. Give a finished run's folder.") from None
    except Exception as error:
        raise RecordError(f"{folder / name} cannot be read: {error}. Save the checkpoint again.") from None
    if outside:
        raise RecordError(f"the checkpoint {folder} points outside itself, to {outside[0]}. Save it again.")
    return metadata
