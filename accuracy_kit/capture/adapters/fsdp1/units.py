"""Where the model's weights lie in the flat parameter of an FSDP unit, and in this rank's shard of it."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import Piece, UnknownInsides, flat_shards
from accuracy_kit.capture.tensors import is_freed
from accuracy_kit.errors import RecordError
from accuracy_kit_kernels.digest import Shard


class Member(NamedTuple):
    """One of the model's weights."""

    slot: modules.Slot
    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    """Its dimensions as they lie in memory, if that is not row-major, as with `channels_last`."""
    in_whole: slice
    in_shard: slice
    start: int
    """The first of its elements that the shard has."""

    def boxes(self, flat: torch.Tensor, start: int) -> Iterator[Shard]:
        if self.order is None:
            yield from flat_shards(flat, self.shape, start)
            return
        back = [self.order.index(dim) for dim in range(len(self.shape))]
        for local, _, offset in flat_shards(flat, [self.shape[dim] for dim in self.order], start):
            yield Shard(local.permute(back), self.shape, tuple(offset[dim] for dim in back))


class Unit:
    def __init__(self, handle: Any) -> None:
        self.handle, flat = handle, handle.flat_param
        self.flat: Any = flat
        if any(extension is not None for extension in flat._param_extensions):
            raise UnknownInsides("it flattens weights that tensor parallelism has cut")
        if any(hasattr(item, "_in_backward_optimizers") for item in (flat, *self.originals)):
            raise UnknownInsides("its optimizers step within the backward pass")
        self.members = list(_members_of(flat))
        self.shared = [
            ((id(info.prim_module), info.prim_param_name), (id(info.module), info.param_name))
            for info in flat._shared_param_infos
        ]
        """The slot that a tied weight has first, and another of its slots."""
        self.names: list[str] = []
        """Of the members."""
        # A release that lacks one of these must fail here, where there is still a fallback.
        _ = handle._fwd_bwd_param_dtype, handle._force_full_precision, handle.uses_sharded_strategy, flat._sharded_size

    @property
    def originals(self) -> list[torch.Tensor]:
        """With `use_orig_params`, the members as the optimizer has them: each a view of its part of the shard."""
        return self.flat._params or []

    def compute_dtype(self) -> torch.dtype | None:
        """Without mixed precision there is a copy only while a gather is kept, which an update leaves stale."""
        gathered = vars(self.flat).get("_full_param_padded")
        is_kept = gathered is not None and not is_freed(gathered)
        return self.handle._fwd_bwd_param_dtype if is_kept or self.handle._uses_param_mixed_precision else None

    def trained_in_whole(self, whole: torch.Tensor) -> Iterator[Piece]:
        """The pieces of the gathered flat parameter, or of a gradient of it, without the frozen members."""
        whole = whole.detach()
        holders = self.originals or itertools.repeat(self.flat)
        for name, member, holder in zip(self.names, self.members, holders, strict=False):
            if holder.requires_grad:
                yield from ((name, box) for box in member.boxes(whole[member.in_whole], 0))

    def split_flat(self, tensor: torch.Tensor) -> Iterator[Piece]:
        """The pieces of a tensor that is laid out like the flat parameter."""
        self._require(tensor, self.flat._sharded_size.numel(), self.names[0])
        tensor = tensor.detach()
        for name, member in zip(self.names, self.members, strict=True):
            yield from ((name, box) for box in member.boxes(tensor[member.in_shard], member.start))

    def split_original(self, index: int, tensor: torch.Tensor) -> Iterator[Piece]:
        name, member = self.names[index], self.members[index]
        if tensor.shape == member.shape:
            yield name, tensor
        else:
            self._require(tensor, member.in_shard.stop - member.in_shard.start, name)
            yield from ((name, box) for box in member.boxes(tensor.detach().reshape(-1), member.start))

    def _require(self, tensor: torch.Tensor, count: int, name: str) -> None:
        if tensor.numel() != count:
            raise RecordError(
                f"FSDP's shard with {name} should have {count:,} elements on this rank, but has {tensor.numel():,}. "
                "Record and update outside of summon_full_params, and end a step's backward passes outside of no_sync."
            )


def _members_of(flat: Any) -> Iterator[Member]:
    ends = itertools.accumulate(flat._numels_with_padding)
    spans = [
        slice(end - count, end)
        for end, count, is_padding in zip(ends, flat._numels_with_padding, flat._is_padding_mask, strict=True)
        if not is_padding
    ]
    columns = (flat._param_infos, flat._shapes, flat._strides, flat._contiguities, spans, flat._shard_param_infos)
    for info, shape, strides, is_contiguous, span, held in zip(*columns, strict=True):
        order = None if is_contiguous else tuple(sorted(range(len(shape)), key=strides.__getitem__, reverse=True))
        first = held.offset_in_shard or 0
        in_shard = slice(first, first + (held.numel_in_shard or 0))
        slot = (id(info.module), info.param_name)
        yield Member(slot, tuple(shape), order, span, in_shard, held.intra_param_start_idx or 0)
