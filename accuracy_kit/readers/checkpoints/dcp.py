"""Read torch.distributed.checkpoint (DCP) folders.

torch's own reader unpickles the metadata unguarded, and copies every tensor into memory. So the metadata is read
here, and each piece, which is a whole `torch.save` file, goes to torch's guarded loader as a part of a file mapping.
"""

import io
import math
import mmap
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import _weights_only_unpickler

from accuracy_kit.errors import RecordError
from accuracy_kit.readers.checkpoints.stored import Opaque, Stored, leaves
from accuracy_kit.records import digests, limits
from accuracy_kit.records.rows import covers_once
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

    def opened(self) -> mmap.mmap:
        """Return a stream that stands at the piece's start, and ends where the piece does."""
        with self.file.open("rb") as file:
            stream = mmap.mmap(file.fileno(), self.end, access=mmap.ACCESS_READ)
        stream.seek(self.start)
        return stream

    def tensor(self) -> torch.Tensor:
        # This is torch.load(mmap=True, weights_only=True), which itself takes only whole files.
        with self.opened() as stream, torch.serialization._open_zipfile_reader(stream) as archive:  # type: ignore[arg-type]
            storage = self.mapping[self.start : self.end]
            return torch.serialization._load(archive, "cpu", _weights_only_unpickler, overall_storage=storage)


def read(folder: Path, metadata: Any = None, unpack: Unpack | None = None) -> list[tuple[str, Any]]:
    metadata = metadata or read_metadata(folder)
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(_entries(metadata, _pieces(folder, metadata), unpack or _plain_values))
    except FileNotFoundError as error:
        raise RecordError(
            f"the checkpoint {folder} lacks {Path(error.filename).name}. Copy all ranks' files."
        ) from None
    except Exception as error:
        cause = str(error).split("\n")[0].split(". ")[0]
        raise RecordError(f"the checkpoint {folder} is damaged or cut short: {cause}. Save or copy it again.") from None


def _pieces(folder: Path, metadata: Any) -> dict[str, dict[tuple[int, ...], _Piece]]:
    """Find each entry's pieces, by their offsets in the tensor."""
    mappings: dict[Path, Any] = {}
    pieces: dict[str, dict[tuple[int, ...], _Piece]] = defaultdict(dict)
    for index, place in metadata.storage_data.items():
        if getattr(place, "transform_descriptors", None):
            raise ValueError(f"it was saved with the extensions {place.transform_descriptors}, which cannot be read")
        file = folder / place.relative_path
        if file not in mappings:
            mappings[file] = torch.UntypedStorage.from_file(str(file), False, file.stat().st_size)
        end = place.offset + place.length
        if end > mappings[file].nbytes():
            raise ValueError(f"{place.relative_path} ends before {index.fqn} does")
        offset = tuple(getattr(index, "offset", None) or ())
        pieces[index.fqn][offset] = _Piece(file, mappings[file], place.offset, end)
    return pieces


def _entries(
    metadata: Any, pieces: Mapping[str, Mapping[tuple[int, ...], _Piece]], unpack: Unpack
) -> Iterator[tuple[str, Any]]:
    for name, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            yield name, _stored(name, entry, pieces[name])
        else:
            (piece,) = pieces[name].values()
            with piece.opened() as stream:
                content = stream.read()
            yield from unpack(name, content)


def _stored(name: str, entry: Any, pieces: Mapping[tuple[int, ...], _Piece]) -> Stored:
    shape, dtype = tuple(entry.size), entry.properties.dtype
    if len(shape) > limits.DIMENSIONS:
        raise ValueError(f"{name} has more than {limits.DIMENSIONS} dimensions, which is the limit")
    if not math.prod(shape):
        return Stored.whole(torch.empty(shape, dtype=dtype))
    shards = []
    # Megatron-FSDP gives the sizes as plain tuples.
    for chunk in (chunk for chunk in entry.chunks if math.prod(chunk.sizes)):
        local = pieces[tuple(chunk.offsets)].tensor().detach()
        if local.dtype != dtype or local.numel() != math.prod(chunk.sizes):
            raise ValueError(f"a piece of {name} is not what the metadata says")
        shards.append(Shard(local.view(chunk.sizes), shape, tuple(chunk.offsets)))
    if not covers_once(shape, [(offset, local.shape) for local, _, offset in shards]):
        raise ValueError(f"its pieces of {name} do not cover the tensor exactly once")
    return Stored(dtype, shape, shards)


def _plain_values(name: str, content: bytes) -> list[tuple[str, Any]]:
    try:
        return list(leaves(name, torch.load(io.BytesIO(content), map_location="cpu", weights_only=True), {}))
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


def read_metadata(folder: Path) -> Any:
    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        files = {place.relative_path for place in metadata.storage_data.values()}
        outside = [name for name in files if Path(name).name != name]
    except FileNotFoundError:
        raise RecordError(f"{folder} is not a checkpoint: it has no .metadata. Give a finished run's folder.") from None
    except Exception as error:
        raise RecordError(f"{folder / '.metadata'} cannot be read: {error}. Save the checkpoint again.") from None
    if outside:
        raise RecordError(f"the checkpoint {folder} points outside itself, to {outside[0]}. Save it again.")
    return metadata
