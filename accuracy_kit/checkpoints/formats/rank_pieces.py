"""Put together the tensors of DCP's forms in which each rank describes only what it saved itself."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import safetensors
import torch

from accuracy_kit.checkpoints.stored import Entries, Stored, refusing
from accuracy_kit.errors import RecordError
from accuracy_kit.records import limits
from accuracy_kit.records.rows import covers_once
from accuracy_kit.text import start_of
from accuracy_kit_kernels.digest import Shard

_SHARDING_KEY = "DCP_SHARDING_INFO"
NO_SHAPES = (
    "the ranks' safetensors files do not state how many ranks there were, so the last ranks' files can be missing "
    "without an error"
)
ONE_RANK = "the weights are one rank's pieces of larger tensors, and the other ranks' pieces are not compared"


def offsets_in(metadata: Mapping[str, str] | None) -> dict[str, tuple[int, ...]]:
    """Return where each tensor of a safetensors file starts in the whole, if DCP wrote the file."""
    sharding = json.loads((metadata or {}).get(_SHARDING_KEY, "{}"))
    return {name: tuple(place["saved_offsets"]) for name, place in sharding.items()}


def name_of_copy(name: str, rank: int) -> str:
    return f"{name}@rank{rank}"


def joined(name: str, dtype: torch.dtype, shape: tuple[int, ...], shards: Sequence[Shard]) -> Stored:
    if len(shape) > limits.DIMENSIONS:
        raise ValueError(f"{name} has more than {limits.DIMENSIONS} dimensions, which is the limit")
    if not math.prod(shape):
        return Stored.whole(torch.empty(shape, dtype=dtype))
    if any(shard.local.dtype != dtype for shard in shards):
        raise ValueError(f"its pieces of {name} have different dtypes")
    if not covers_once(shape, [(offset, local.shape) for local, _, offset in shards]):
        raise ValueError(f"its pieces of {name} do not cover the tensor exactly once")
    return Stored(dtype, shape, shards)


def with_differing_copies(
    name: str, dtype: torch.dtype, shape: tuple[int, ...], saved: Sequence[tuple[int, Shard]]
) -> Iterator[tuple[str, Stored]]:
    """Several ranks may have saved one piece. The lowest gives the tensor, and a copy that differs is an entry too."""
    firsts: dict[tuple[tuple[int, ...], ...], Shard] = {}
    for rank, shard in saved:
        is_of_whole = tuple(shard.shape) == shape  # a tensor that is a rank's own may have any size
        first = firsts.setdefault((tuple(shard.offset), tuple(shard.local.shape)), shard) if is_of_whole else None
        copy = Stored.whole(shard.local)
        if first is None or (first is not shard and not copy.is_same(Stored.whole(first.local))):
            yield name_of_copy(name, rank), copy
    yield name, joined(name, dtype, shape, list(firsts.values()))


def open_safetensors(file: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return a file's tensors, which are mapped, and the text in its header."""
    require_only_tensors(file)
    with refusing(f"{file} is a damaged or cut safetensors file"), safetensors.safe_open(file, "pt") as opened:
        offsets_in(header := opened.metadata() or {})  # which may be damaged too
        return {name: opened.get_tensor(name) for name in list(opened.keys())}, header


def read_safetensors(files: Sequence[Path]) -> Entries:
    """Read the files of HuggingFaceStorageWriter(save_distributed=True). A tensor ends where its last piece does."""
    pieces = defaultdict(list)
    for tensors, header in map(open_safetensors, files):
        offsets = offsets_in(header)
        for name, local in tensors.items():
            pieces[name].append((local, offsets.get(name, (0,) * local.ndim)))
    with refusing(f"the checkpoint {files[0].parent} is not whole", "Copy all ranks' files, and no others"):
        return [(name, _up_to_last_piece(name, found)) for name, found in pieces.items()]


def _up_to_last_piece(name: str, pieces: Sequence[tuple[torch.Tensor, tuple[int, ...]]]) -> Stored:
    ends = [[start + size for start, size in zip(offset, local.shape, strict=True)] for local, offset in pieces]
    shape = tuple(map(max, zip(*ends, strict=True)))
    shards = [Shard(local, shape, offset) for local, offset in pieces if local.numel()]
    return joined(name, pieces[0][0].dtype, shape, shards)


def require_only_tensors(file: Path) -> None:
    """HuggingFaceStorageWriter pickles any other entry, without its name, into the start of the file."""
    starts_with_pickle = file.suffix == ".safetensors" and start_of(file).startswith(b"PK")
    if starts_with_pickle and _SHARDING_KEY.encode() in start_of(file, 1 << 24):
        raise RecordError(
            f"{file} was saved with entries that are no tensors, which leaves a file that torch cannot load either. "
            "Give HuggingFaceStorageWriter tensors alone, or save with FileSystemWriter."
        )
