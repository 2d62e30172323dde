"""DCP folders. Each piece in them is a whole `torch.save` file, which is mapped and not loaded."""

import io
import mmap
import pickle
import struct
import warnings
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from accuracy_kit.errors import RecordError
from accuracy_kit.readers.checkpoints import dcp_metadata
from accuracy_kit.readers.checkpoints.stored import Opaque, Stored, leaves
from accuracy_kit.records import digests, limits
from accuracy_kit.records.rows import covers_once
from accuracy_kit_kernels.digest import Shard


def read(folder: Path) -> list[tuple[str, Any]]:
    metadata = dcp_metadata.read(folder)
    try:
        return list(_entries(folder, metadata))
    except FileNotFoundError as error:
        raise RecordError(
            f"the checkpoint {folder} lacks {Path(error.filename).name}. Copy all ranks' files."
        ) from None
    except Exception as error:
        raise RecordError(f"the checkpoint {folder} is damaged or cut short: {error}. Save or copy it again.") from None


def _entries(folder: Path, metadata: Any) -> Iterator[tuple[str, Any]]:
    files: dict[str, memoryview] = {}
    pieces: dict[str, dict[Any, memoryview]] = defaultdict(dict)
    for index, place in metadata.storage_data.items():
        if getattr(place, "transform_descriptors", None):
            raise ValueError(f"it was saved with the extensions {place.transform_descriptors}, which cannot be read")
        if place.relative_path not in files:
            with (folder / place.relative_path).open("rb") as file:
                files[place.relative_path] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if place.offset + place.length > len(files[place.relative_path]):
            raise ValueError(f"{place.relative_path} ends before {index.fqn} does")
        piece = files[place.relative_path][place.offset : place.offset + place.length]
        pieces[index.fqn][tuple(getattr(index, "offset", None) or ())] = piece
    for name, entry in metadata.state_dict_metadata.items():
        if not hasattr(entry, "chunks"):
            yield from _plain_values(name, bytes(*pieces[name].values()))
            continue
        shape, shards = tuple(entry.size), []
        if len(shape) > limits.DIMENSIONS:
            raise ValueError(f"{name} has more than {limits.DIMENSIONS} dimensions, which is the limit")
        for chunk in (chunk for chunk in entry.chunks if chunk.sizes.numel()):
            local = _mapped(pieces[name][tuple(chunk.offsets)])
            if local.dtype != entry.properties.dtype or local.numel() != chunk.sizes.numel():
                raise ValueError(f"a piece of {name} is not what the metadata says")
            shards.append(Shard(local.view(chunk.sizes), shape, tuple(chunk.offsets)))
        if entry.size.numel() and not covers_once(shape, [(offset, local.shape) for local, _, offset in shards]):
            raise ValueError(f"its pieces of {name} do not cover the tensor exactly once")
        yield name, Stored(entry.properties.dtype, shape, shards) if shards else _empty(shape, entry.properties.dtype)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Stored:
    return Stored.whole(torch.empty(shape, dtype=dtype))


def _plain_values(name: str, content: bytes) -> list[tuple[str, Any]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(leaves(name, torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)))
    except pickle.UnpicklingError:
        return [(name, Opaque(digests.of_bytes(content)))]


class _Window(io.RawIOBase):
    """Memory as a file, without the copy that BytesIO makes."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._position = memory, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, len(self._memory))[whence], 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        data = bytes(self._memory[self._position :][: None if size is None or size < 0 else size])
        self._position += len(data)
        return data


def _mapped(piece: memoryview) -> torch.Tensor:
    with zipfile.ZipFile(_Window(piece)) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        (dtype, key), offset, shape, strides = _TensorUnpickler(archive.open(members["data.pkl"])).load()
    data = members[f"data/{key}"]
    if data.compress_type != zipfile.ZIP_STORED:
        raise ValueError("a piece is compressed")
    # A member's data follows its header of 30 bytes, its name and its padding.
    start = data.header_offset + 30 + sum(struct.unpack_from("<HH", piece, data.header_offset + 26))
    with warnings.catch_warnings(action="ignore"):  # that the memory is read-only
        return torch.frombuffer(piece[start : start + data.file_size], dtype=dtype).as_strided(shape, strides, offset)


class _TensorUnpickler(pickle.Unpickler):
    """Gives a tensor's description. Nothing that the pickle names is called."""

    def persistent_load(self, saved: Any) -> tuple[torch.dtype, str]:
        return saved[1], saved[2]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *described: described[:4]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):
            return lambda storage, *described: ((described[5], storage[1]), *described[:3])
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.storage") and name.endswith("Storage"):
            return torch.storage._storage_type_to_dtype_map().get(name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        raise pickle.UnpicklingError(f"a piece names {module}.{name}, which is no part of a tensor")
