"""The samples' hashes in Triton, with a program for each sample."""

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.sample_hashes.reference import IGNORED
from accuracy_kit_kernels.triton_tools import Value, launch

_IGNORED, _BLOCK = tl.constexpr(IGNORED), tl.constexpr(4096)
_INCREMENT, _FIRST, _SECOND = map(tl.constexpr, (splitmix.INCREMENT, *splitmix.MULTIPLIERS))


def add_hashes(totals: torch.Tensor, row: int, batch: torch.Tensor, mask: torch.Tensor | None, count_bits: int) -> None:
    kept, positions = (None, 1) if mask is None else (mask.contiguous(), mask.shape[1])
    arguments = totals, row, batch.contiguous(), batch.shape[1:].numel(), kept, positions
    launch(_add, batch.shape[0], totals.device, *arguments, COUNT_BITS=count_bits, num_warps=16)


@triton.jit(do_not_specialize=["row", "width", "positions"])
def _add(
    totals: Value, row: Value, batch: Value, width: Value, mask: Value, positions: Value, COUNT_BITS: tl.constexpr
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    first, sums = width.to(tl.int64), tl.zeros([_BLOCK], tl.uint64)
    for start in range(0, width.to(tl.int64), _BLOCK):
        places = start + tl.arange(0, _BLOCK)
        is_kept = places < width
        words = tl.load(batch + sample * width + places, is_kept, 0)
        if words.dtype == tl.int64:
            is_kept &= words != _IGNORED
        if mask is not None:
            is_kept &= tl.load(mask + sample * positions + places // (width // positions), places < width, 0)
        if first == width:
            first = tl.min(tl.where(is_kept, places, first))
        sums += tl.where(is_kept, words.to(tl.int64), 0).to(tl.uint64) * (_output(1, places - first + 1) | 1)
    if first < width:
        tl.atomic_add(totals + row, (_output(2, tl.sum(sums)) << COUNT_BITS).to(tl.int64) + 1, sem="relaxed")


@triton.jit
def _output(seed: tl.constexpr, position: Value) -> Value:
    state = (position + 1).to(tl.uint64) * _INCREMENT + seed
    state = (state ^ (state >> 30)) * _FIRST
    state = (state ^ (state >> 27)) * _SECOND
    return state ^ (state >> 31)
