"""Where a rank's parameters lie in the logical tensors, as Megatron's own checkpoint metadata says."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from accuracy_kit.capture.adapters.base import Piece, UnknownInsides, flat_shards, without_collectives
from accuracy_kit_kernels.digest import Shard

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_PLACES_IN_A_LAYER = 1 << 20


class Block(NamedTuple):
    """A run of a local tensor's elements, from `start`, which is a box of the logical tensor `name`."""

    name: str
    start: int
    size: tuple[int, ...]
    shape: tuple[int, ...]
    offset: tuple[int, ...]


class Placement:
    """For one rank's chunks of a model, which with virtual pipelining are several."""

    def __init__(self, chunks: Sequence[nn.Module], original: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """`original` gives the parameter as the model made it, where FSDP has put a shard in its place."""
        self.blocks: dict[int, list[Block]] = {}
        """By the identity of the original parameter or buffer."""
        self.positions: dict[str, int] = {}
        """Each name's place in the whole model, whichever stage holds it."""
        self.copies: dict[str, str] = {}
        """The names of later stages' copies of a tied weight, with the name of that weight."""
        for chunk in chunks:
            with _as_made(chunk, original), without_collectives():
                entries = chunk.sharded_state_dict(metadata={"non_homogeneous_layers": True})  # type: ignore[operator]
                self._add_chunk(chunk, entries)

    def _add_chunk(self, chunk: nn.Module, entries: dict[str, Any]) -> None:
        by_data = {id(getattr(entry, "data", None)): (key, entry) for key, entry in entries.items()}
        layer = place = 0
        for local_name, tensor in [*chunk.named_parameters(), *chunk.named_buffers()]:
            key, entry = by_data.get(id(tensor), (local_name, entries.get(local_name)))
            if entry is None and not isinstance(tensor, nn.Parameter):
                continue  # a buffer that is not persistent
            if entry is None or getattr(entry.data, "shape", None) != tensor.shape:
                raise UnknownInsides(f"its checkpoint has no entry of the shape of {local_name}")
            blocks = [self._named(block, key, entry) for block in _blocks_of(entry, tensor)]
            self.blocks[id(tensor)] = blocks
            for name in dict.fromkeys(block.name for block in blocks if block.name not in self.positions):
                number = int(found[1]) + 1 if (found := _LAYER.search(name)) else 0
                place = 0 if number > layer else place + 1
                layer = max(layer, number)
                self.positions[name] = layer * _PLACES_IN_A_LAYER + place

    def _named(self, block: Block, key: str, entry: Any) -> Block:
        """The first number of a replica's identity counts the pipeline stages that hold a tied weight."""
        stage = entry.replica_id[0] if isinstance(entry.replica_id, tuple) else 0
        if not stage:
            return block
        name = key if key != block.name else f"{key}.copy{stage}"
        self.copies[name] = block.name
        return block._replace(name=name)


@contextmanager
def _as_made(chunk: nn.Module, original: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """With the original parameters, and without the hooks by which FSDP exchanges them for a state dict."""
    with ExitStack() as undo:
        for module in chunk.modules():
            parameters = {key: item if item is None else original(item) for key, item in module._parameters.items()}
            for table, stand_in in (("_parameters", parameters), ("_state_dict_pre_hooks", {})):
                undo.callback(vars(module).__setitem__, table, vars(module)[table])
                vars(module)[table] = stand_in
        yield


def _blocks_of(entry: Any, tensor: torch.Tensor) -> list[Block]:
    """A factory, as for SwiGLU's first linear layer, cuts the tensor up. A stand-in without memory shows where."""
    if not hasattr(entry, "build_fn"):
        return _without_padding(_block(entry, 0), entry.prepend_axis_num, tensor)
    if getattr(tensor, "pad_length", 0):
        raise UnknownInsides(f"{entry.key} is both padded by GTP and cut up for its checkpoint")
    parts = entry.build_fn(entry.key, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), 0, None)
    parts = parts.values() if isinstance(parts, dict) else parts
    blocks = [_block(part, part.data.storage_offset()) for part in parts]
    position = 0
    for block, part in zip(blocks, parts, strict=True):
        position = position + math.prod(block.size) if block.start == position and part.data.is_contiguous() else -1
    if position != tensor.numel():
        raise UnknownInsides(f"its checkpoint does not keep {entry.key} as consecutive rows")
    return blocks


def _block(entry: Any, start: int) -> Block:
    """An axis that is put in front, such as the experts', is a dimension of the logical tensor like any other."""
    size = (1,) * entry.prepend_axis_num + tuple(entry.local_shape)
    return Block(entry.key, start, size, tuple(entry.global_shape), tuple(entry.global_offset))


def _without_padding(block: Block, axis: int, tensor: Any) -> list[Block]:
    """GTP pads the rows of each TP rank's part at their end, so that its peers get equally many."""
    padding = getattr(tensor, "pad_length", 0)
    if not padding:
        return [block]
    padded = block.size[axis] * tensor.group.size()
    real = padded - padding
    tp_rank, first = divmod(block.offset[axis], padded)

    def with_rows(values: tuple[int, ...], rows: int) -> tuple[int, ...]:
        return (*values[:axis], rows, *values[axis + 1 :])

    size = with_rows(block.size, min(block.size[axis], real - first))
    shape = with_rows(block.shape, block.shape[axis] // padded * real)
    offset = with_rows(block.offset, tp_rank * real + first)
    return [Block(block.name, 0, size, shape, offset)] if size[axis] > 0 else []


class Cutter:
    """Cuts tensors that hold a range of a parameter's elements into pieces. The arithmetic is done once."""

    def __init__(self, blocks: Sequence[Block], start: int, count: int) -> None:
        self._count = count
        self._cuts: list[tuple[str, slice, torch.Size, tuple[int, ...], tuple[int, ...]]] = []
        stand_in = torch.empty(count, device="meta")
        for block in blocks:
            skipped = start - block.start
            held = stand_in[max(-skipped, 0) : max(math.prod(block.size) - skipped, 0)]
            for local, _, within in flat_shards(held, block.size, max(skipped, 0)) if held.numel() else ():
                offset = tuple(outer + inner for outer, inner in zip(block.offset, within, strict=True))
                span = slice(local.storage_offset(), local.storage_offset() + local.numel())
                self._cuts.append((block.name, span, local.shape, block.shape, offset))
        self._is_whole = (
            len(self._cuts) == 1 and self._cuts[0][2] == self._cuts[0][3] and math.prod(blocks[0].shape) == count
        )

    def __call__(self, tensor: torch.Tensor) -> list[Piece]:
        if self._is_whole:
            name, _, size, _, _ = self._cuts[0]
            return [(name, tensor if tensor.shape == size else tensor.view(size))]
        flat = tensor.detach().reshape(self._count)
        return [(name, Shard(flat[span].view(size), shape, offset)) for name, span, size, shape, offset in self._cuts]
