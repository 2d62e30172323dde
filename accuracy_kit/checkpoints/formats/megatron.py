"""Make the entries of Megatron's checkpoints the same for equal runs, wherever and in whatever layout they saved."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from accuracy_kit.capture.adapters.base import flat_shards
from accuracy_kit.checkpoints import pickles
from accuracy_kit.checkpoints.formats import dcp
from accuracy_kit.checkpoints.source import Files
from accuracy_kit.checkpoints.stored import Entries, Stored, entries_of, refusing
from accuracy_kit.errors import RecordError
from accuracy_kit_kernels.digest import Shard

MODEL_NAMES = Files(
    is_rearranged=True,
    has_compute_weights=True,
    other_state=["optimizer.*", "chained_*.optimizer.*", "*rng_state*", "rerun_state_machine*", "*._extra_state/*"],
)
"""Of torch_dist, whose keys are the names that a run records."""
OWN_NAMES = Files(is_rearranged=True, has_model_names=False)
"""Of the other formats."""

_COMMON_STATE = "common_state/shard_0_1"
_STACKED_LAYERS = re.compile(r"(?:^|\.)(?:decoder|encoder)\.layers\.(?!\d)")
_BUCKET = re.compile(r"optimizer\.distributed\.dp_group_idx_\d+\.gbuf_idx_\d+\..*\.bucket_idx_\d+\.\w+$")
_ALIGNMENT = 64  # elements, at multiples of which the parameters start in a bucket


def unpack(name: str, content: bytes) -> Entries:
    """Take a pickled entry apart, since its bytes differ with paths and with which objects were shared."""
    value = pickles.load_torch_save(io.BytesIO(content))
    if "/shard_" in name and isinstance(value, list) and len(value) == 1:
        (value,) = value
    return entries_of("" if name == _COMMON_STATE else name, value)


def require_all_ranks(file: Path, entries: Entries, ranks: int) -> None:
    """Two copies that lack the same rank would otherwise pass as whole."""
    named = dict(entries)
    sizes = [named.get(f"args.{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "expert")]
    tensor, pipeline, expert = (size if isinstance(size, int) else 1 for size in sizes)
    # Experts may be spread over the tensor ranks.
    if ranks < (least := max(tensor, expert) * pipeline):
        raise RecordError(
            f"{file.parent.parent} has {ranks} mp_rank folders, and its arguments ask for at least {least}. "
            "Copy all ranks' folders."
        )


def as_logical(metadata: dcp.Metadata, entries: Entries) -> tuple[Entries, list[str]]:
    """Give a torch_dist checkpoint's tensors the model's shapes and each layer's number, and clear the padding."""
    logical, padding = [], 0
    with refusing(f"the checkpoint {metadata.folder} is damaged"):
        for name, entry in entries:
            if not isinstance(entry, Stored):
                logical.append((name, entry))
                continue
            if shape := (metadata.of_megatron or {}).get(name, {}).get("nd_reformulated_orig_global_shape"):
                entry = _unflattened(entry, tuple(shape))
            elif _BUCKET.search(name) and len(entry.shape) == 1:
                entry, cleared = _without_padding(entry, _writers(metadata.saved[name]))
                padding += cleared
            logical += _by_layer(name, entry)
    note = f"{padding:,} elements of the optimizer's buckets are padding, which Megatron saves uninitialised"
    return logical, [f"{note}, and count as zeros"] if padding else []


def _writers(bucket: dcp.Saved) -> dict[int, str]:
    """Return the rank that wrote each piece, by the piece's start. A file is named __RANK_N.distcp."""
    return {start: piece.file.name.rpartition("_")[0] for (start,), piece in bucket.pieces.items()}


def _without_padding(bucket: Stored, writers: Mapping[int, str]) -> tuple[Stored, int]:
    """Padding is saved as pieces of its own, and is known only by where they lie.

    Each parameter starts at an aligned place. So a piece that starts elsewhere is padding, unless it is the first of
    its rank, where it may continue a parameter. Such a piece is kept, as is all of a bucket that breaks the rule.
    """
    shards, cleared = [], 0
    is_padding, writer = False, None
    for shard in sorted(bucket.shards, key=lambda shard: shard.offset[0]):
        start, size = shard.offset[0], shard.local.numel()
        is_padding = start % _ALIGNMENT != 0 and (is_padding or writers[start] == writer)
        writer = writers[start]
        # Padding reaches the next aligned place, unless its rank's part ends first.
        due = -start % _ALIGNMENT
        if is_padding and (size > due or (size < due and writers.get(start + size) == writer)):
            return bucket, 0
        shards.append(Shard(torch.zeros_like(shard.local), bucket.shape, shard.offset) if is_padding else shard)
        cleared += size if is_padding else 0
    return Stored(bucket.dtype, bucket.shape, shards), cleared


def _unflattened(saved: Stored, shape: tuple[int, ...]) -> Stored:
    """Releases before 0.14 save the distributed optimizer's state as a grid of blocks, each of them flat."""
    *grid, elements = saved.shape
    block = tuple(size // count for size, count in zip(shape, grid, strict=True))
    if math.prod(block) != elements or math.prod(shape) != saved.size:
        raise ValueError(f"a tensor of the shape {list(shape)} cannot be saved as {list(saved.shape)}")
    shards = []
    for local, _, (*place, start) in saved.shards:
        if local.numel() != local.shape[-1]:
            raise ValueError(f"a piece of the shape {list(local.shape)} spans several blocks")
        for part, _, within in flat_shards(local.reshape(-1), block, start):
            offset = tuple(index * size + inner for index, size, inner in zip(place, block, within, strict=True))
            shards.append(Shard(part, shape, offset))
    return Stored(saved.dtype, shape, shards)


def _by_layer(name: str, tensor: Stored) -> Iterator[tuple[str, Stored]]:
    """Layers that are alike are saved as one tensor, with the layer's number as its first dimension."""
    found = _STACKED_LAYERS.search(name)
    if not (found and tensor.size and tensor.shape[1:]) or any(len(shard.local) != 1 for shard in tensor.shards):
        yield name, tensor
        return
    layers = defaultdict(list)
    for local, _, offset in tensor.shards:
        layers[offset[0]].append(Shard(local[0], tensor.shape[1:], tuple(offset[1:])))
    for layer, shards in sorted(layers.items()):
        yield f"{name[: found.end()]}{layer}.{name[found.end() :]}", Stored(tensor.dtype, tensor.shape[1:], shards)
