"""Read torch.distributed.checkpoint (DCP) folders, and the safetensors files of each rank's pieces.

torch's own reader unpickles the metadata unguarded, and copies every tensor into memory. So the metadata is read
here, and each piece, which is a whole `torch.save` file, is loaded as a part of a file mapping. With safetensors as
the format, the tensors of one file share a safetensors file that ends it.
"""

import io
import json
import math
import mmap
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from accuracy_kit.checkpoints import file_kinds, pickles
from accuracy_kit.checkpoints.stored import Entries, Opaque, Stored, entries_of, refusing
from accuracy_kit.errors import RecordError
from accuracy_kit.records import digests, limits
from accuracy_kit.records.rows import covers_once
from accuracy_kit.text import start_of
from accuracy_kit_kernels.digest import Shard

# Megatron keeps its plans of the saving there too.
_OF_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem|planner)\.\w+|pathlib\.(_local\.)?\w*Path"
    r"|megatron\.core\.dist_checkpointing\.strategies\.torch\.\w+"
)
_SHARDING_KEY = "DCP_SHARDING_INFO"
NO_SHAPES = (
    "the ranks' safetensors files do not state how many ranks there were, so the last ranks' files can be missing "
    "without an error"
)
ONE_RANK = "the weights are one rank's pieces of larger tensors, and the other ranks' pieces are not compared"


class Piece(NamedTuple):
    file: Path
    mapping: torch.UntypedStorage
    start: int
    end: int
    is_raw: bool
    """Whether it is a tensor's elements alone, as safetensors keeps them."""

    def opened(self) -> mmap.mmap:
        """Return a stream that stands at the piece's start, and ends where the piece does."""
        with self.file.open("rb") as file:
            stream = mmap.mmap(file.fileno(), self.end, access=mmap.ACCESS_READ)
        stream.seek(self.start)
        return stream

    def tensor(self, dtype: torch.dtype) -> torch.Tensor:
        if self.is_raw:
            return torch.empty(0, dtype=dtype).set_(self.mapping[self.start : self.end])
        with self.opened() as stream:
            return pickles.load_torch_save(stream, self.mapping[self.start : self.end], admits=pickles.is_plain)


class Saved(NamedTuple):
    """One entry, as one file of metadata describes it."""

    description: dict[str, Any]
    pieces: dict[tuple[int, ...], Piece]
    """By their offsets in the tensor."""

    @property
    def is_tensor(self) -> bool:
        return "chunks" in self.description

    @property
    def form(self) -> tuple[torch.dtype, tuple[int, ...]]:
        properties = self.description["properties"].state  # a tuple, or in older releases a dictionary
        return properties["dtype" if isinstance(properties, dict) else 0], tuple(self.description["size"])

    def content(self) -> bytes:
        (piece,) = self.pieces.values()
        with piece.opened() as stream:
            return stream.read()

    def shards(self, name: str) -> Iterator[Shard]:
        dtype, shape = self.form
        for chunk in self.description["chunks"]:
            # Megatron-FSDP gives them as plain tuples.
            if math.prod(sizes := tuple(chunk.state["sizes"])):
                local = self.pieces[offset := tuple(chunk.state["offsets"])].tensor(dtype).detach()
                if local.dtype != dtype or local.numel() != math.prod(sizes):
                    raise ValueError(f"a piece of {name} is not what the metadata says")
                yield Shard(local.view(sizes), shape, offset)


class Metadata(NamedTuple):
    folder: Path
    saved: dict[str, Saved]
    of_megatron: Any


def read_metadata(file: Path) -> Metadata:
    folder = file.parent
    if not file.is_file():
        raise RecordError(f"{folder} is not a checkpoint: it has no .metadata. Give a finished run's folder.")
    with refusing(f"{file} cannot be read", "Save the checkpoint again"), file.open("rb") as stream:
        fields = pickles.load(stream, admits=lambda name: pickles.is_plain(name) or _OF_METADATA.fullmatch(name)).state
        saved = {name: Saved(entry.state or {}, {}) for name, entry in fields["state_dict_metadata"].items()}
    with _reading(folder):
        for name, offset, piece in _pieces(folder, fields["storage_data"]):
            if name in saved:
                saved[name].pieces[offset] = piece
    return Metadata(folder, saved, fields.get("mcore_data"))


def _reading(folder: Path) -> AbstractContextManager[None]:
    return refusing(f"the checkpoint {folder} is damaged or cut short")


def _pieces(folder: Path, places: dict[Any, Any]) -> Iterator[tuple[str, tuple[int, ...], Piece]]:
    mapping_of, spans_of = cache(_mapping), cache(_safetensors_spans)
    for index, stored in places.items():
        name, offset, place = index.state["fqn"], tuple(index.state.get("offset") or ()), stored.state
        if extensions := place.get("transform_descriptors"):
            raise ValueError(f"it was saved with the extensions {extensions}, which cannot be read")
        mapping, file = mapping_of(folder, place["relative_path"]), folder / place["relative_path"]
        start, end = place["offset"], place["offset"] + place["length"]
        if shared := spans_of(file, start):
            if (name, offset) not in shared:
                raise ValueError(f"{file.name} lacks a piece of {name}, since safetensors keeps one to a name")
            start, end = shared[name, offset]
        if end > mapping.nbytes():
            raise ValueError(f"{file.name} ends before {name} does")
        yield name, offset, Piece(file, mapping, start, end, is_raw=bool(shared))


def _mapping(folder: Path, name: str) -> torch.UntypedStorage:
    if Path(name).name != name:
        raise RecordError(f"the checkpoint {folder} points outside itself, to {name}. Save it again.")
    if not (folder / name).exists():
        raise RecordError(f"the checkpoint {folder} lacks {name}. Copy all ranks' files.")
    return pickles.mapped(folder / name)


def _safetensors_spans(file: Path, start: int) -> dict[tuple[str, tuple[int, ...]], tuple[int, int]]:
    """Return where each piece lies, if a safetensors file begins at `start`. Its library opens only whole files."""
    with file.open("rb") as stream:
        stream.seek(start)
        opening = stream.read(9)
        if not file_kinds.starts_safetensors(opening):
            return {}
        size = int.from_bytes(opening[:8], "little")
        if start + 8 + size > file.stat().st_size:
            raise ValueError(f"{file.name} ends within its safetensors header")
        header = json.loads(opening[8:] + stream.read(size - 1))
    offsets, data = offsets_in(header.pop("__metadata__", None)), start + 8 + size
    spans = {name: tensor["data_offsets"] for name, tensor in header.items()}
    return {(name, offsets[name]): (data + first, data + last) for name, (first, last) in spans.items()}


def _plain_values(name: str, content: bytes) -> Entries:
    try:
        return entries_of(name, pickles.load_torch_save(io.BytesIO(content), admits=pickles.is_plain))
    except pickle.UnpicklingError:
        return [(name, Opaque(digests.of_bytes(content)))]


def read(metadata: Metadata, unpack: Callable[[str, bytes], Entries] = _plain_values) -> Entries:
    """`unpack` takes apart an entry that is no tensor, given its name and its bytes."""
    entries: Entries = []
    with _reading(metadata.folder):
        for name, saved in metadata.saved.items():
            if saved.is_tensor:
                entries.append((name, _joined(name, *saved.form, list(saved.shards(name)))))
            else:
                entries += unpack(name, saved.content())
    return entries


def read_by_rank(files: Sequence[Path]) -> Entries:
    """Read a folder that was saved with use_collectives=False, in which each rank has metadata of its own."""
    copies = defaultdict[str, dict[int, Saved]](dict)
    for rank, metadata in enumerate(map(read_metadata, files)):
        for name, saved in metadata.saved.items():
            copies[name][rank] = saved
    with _reading(files[0].parent):
        return [entry for name, by_rank in copies.items() for entry in _of_ranks(name, by_rank)]


def _of_ranks(name: str, by_rank: dict[int, Saved]) -> Iterator[tuple[str, Any]]:
    """Several ranks may have saved one piece. The lowest gives the entry, and a copy that differs is an entry too."""
    (_, lowest), *others = by_rank.items()
    if not lowest.is_tensor:
        yield from _plain_values(name, content := lowest.content())
        for rank, saved in others:
            if (own := saved.content()) != content:
                yield from _plain_values(f"{name}@rank{rank}", own)
        return
    dtype, shape = lowest.form
    firsts: dict[tuple[tuple[int, ...], ...], Shard] = {}
    for rank, shard in ((rank, shard) for rank, saved in by_rank.items() for shard in saved.shards(name)):
        is_of_whole = tuple(shard.shape) == shape  # a tensor that is a rank's own may have any size
        first = firsts.setdefault((tuple(shard.offset), tuple(shard.local.shape)), shard) if is_of_whole else None
        copy = Stored.whole(shard.local)
        if first is None or (first is not shard and not copy.is_same(Stored.whole(first.local))):
            yield f"{name}@rank{rank}", copy
    yield name, _joined(name, dtype, shape, list(firsts.values()))


def offsets_in(metadata: Mapping[str, str] | None) -> dict[str, tuple[int, ...]]:
    """Return where each tensor of a safetensors file starts in the whole, if DCP wrote the file."""
    sharding = json.loads((metadata or {}).get(_SHARDING_KEY, "{}"))
    return {name: tuple(place["saved_offsets"]) for name, place in sharding.items()}


def _joined(name: str, dtype: torch.dtype, shape: tuple[int, ...], shards: Sequence[Shard]) -> Stored:
    if len(shape) > limits.DIMENSIONS:
        raise ValueError(f"{name} has more than {limits.DIMENSIONS} dimensions, which is the limit")
    if not math.prod(shape):
        return Stored.whole(torch.empty(shape, dtype=dtype))
    if any(shard.local.dtype != dtype for shard in shards):
        raise ValueError(f"its pieces of {name} have different dtypes")
    if not covers_once(shape, [(offset, local.shape) for local, _, offset in shards]):
        raise ValueError(f"its pieces of {name} do not cover the tensor exactly once")
    return Stored(dtype, shape, shards)


def open_safetensors(file: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return a file's tensors, which are mapped, and the text in its header."""
    require_only_tensors(file)
    with refusing(f"{file} is a damaged or cut safetensors file"), safetensors.safe_open(file, "pt") as opened:
        offsets_in(header := opened.metadata() or {})  # which may be damaged too
        return {name: opened.get_tensor(name) for name in list(opened.keys())}, header


def read_safetensors(files: Sequence[Path]) -> Entries:
    """Read the files of HuggingFaceStorageWriter(save_distributed=True). A tensor ends where its last piece does."""
    pieces, entries = defaultdict(list), []
    for tensors, header in map(open_safetensors, files):
        offsets = offsets_in(header)
        for name, local in tensors.items():
            pieces[name].append((local, offsets.get(name, (0,) * local.ndim)))
    with refusing(f"the checkpoint {files[0].parent} is not whole", "Copy all ranks' files, and no others"):
        for name, found in pieces.items():
            ends = [[start + size for start, size in zip(offset, local.shape, strict=True)] for local, offset in found]
            shape = tuple(map(max, zip(*ends, strict=True)))
            shards = [Shard(local, shape, offset) for local, offset in found if local.numel()]
            entries.append((name, _joined(name, found[0][0].dtype, shape, shards)))
    return entries


def require_only_tensors(file: Path) -> None:
    """HuggingFaceStorageWriter pickles any other entry, without its name, into the start of the file."""
    starts_with_pickle = file.suffix == ".safetensors" and start_of(file).startswith(b"PK")
    if starts_with_pickle and _SHARDING_KEY.encode() in start_of(file, 1 << 24):
        raise RecordError(
            f"{file} was saved with entries that are no tensors, which leaves a file that torch cannot load either. "
            "Give HuggingFaceStorageWriter tensors alone, or save with FileSystemWriter."
        )
