"""The combine in Triton. An index beyond the rows is never followed: what it would have read is NaN."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.triton_tools import Value, launch, store_narrowed, widen

_BLOCK, _WARPS = 256, 1


def combine(rows: torch.Tensor, sources: torch.Tensor, biases: Sequence[torch.Tensor]) -> torch.Tensor:
    (tokens, slots), width = sources.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    first, second, *_ = (*((bias, *bias.stride()) for bias in biases), (None, 0, 0), (None, 0, 0))
    arguments = (out, width, rows, *rows.stride(), len(rows), sources.contiguous(), *first, *second)
    programs = tokens * -(-width // _BLOCK)
    launch(_combine, programs, rows.device, *arguments, SLOTS=slots, BLOCK=_BLOCK, num_warps=_WARPS)
    return out


def select_weights(weights: torch.Tensor, holders: torch.Tensor) -> torch.Tensor:
    out = weights.new_empty(holders.shape)
    arguments = (out, out.numel(), out.shape[1], weights, *weights.stride(), len(weights), holders.contiguous())
    launch(_select, -(-out.numel() // 256), weights.device, *arguments, BLOCK=256)
    return out


def spread(rows: torch.Tensor, sources: torch.Tensor, count: int) -> torch.Tensor:
    (tokens, slots), width = sources.shape, rows.shape[1]
    out = rows.new_empty(count, width)
    arguments = (out, width, rows, *rows.stride(), count, sources.contiguous())
    launch(_spread, tokens * -(-width // _BLOCK), rows.device, *arguments, SLOTS=slots, BLOCK=_BLOCK, num_warps=_WARPS)
    return out


@triton.jit
def _tile(width: Value, BLOCK: tl.constexpr) -> Value:
    blocks = tl.cdiv(width, BLOCK)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), columns.to(tl.int64), columns < width


@triton.jit(do_not_specialize=["count"])
def _combine(
    out: Value,
    width: Value,
    rows: Value,
    row_stride: Value,
    column_stride: Value,
    count: Value,
    sources: Value,
    first_bias: Value,
    first_row_stride: Value,
    first_column_stride: Value,
    second_bias: Value,
    second_row_stride: Value,
    second_column_stride: Value,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns, inside = _tile(width, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if first_bias is not None:
        total += widen(tl.load(first_bias + token * first_row_stride + columns * first_column_stride, inside))
    if second_bias is not None:
        total += widen(tl.load(second_bias + token * second_row_stride + columns * second_column_stride, inside))
    beyond = tl.zeros([], tl.int1)
    for slot in tl.static_range(SLOTS):
        source = tl.load(sources + token * SLOTS + slot)
        beyond |= source >= count
        # An empty slot adds +0, which changes nothing: a sum that starts at +0 is never -0.
        present = inside & (source >= 0) & (source < count)
        total += widen(tl.load(rows + source * row_stride + columns * column_stride, present, 0.0))
    store_narrowed(out + token * width + columns, tl.where(beyond, float("nan"), total), inside)


@triton.jit(do_not_specialize=["size", "count"])
def _select(
    out: Value,
    size: Value,
    slots: Value,
    weights: Value,
    row_stride: Value,
    column_stride: Value,
    count: Value,
    holders: Value,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(holders + places, places < size, -1)
    selected = tl.load(weights + rows * row_stride + places % slots * column_stride, (rows >= 0) & (rows < count), 0.0)
    tl.store(out + places, tl.where(rows < count, selected, float("nan")), places < size)


@triton.jit(do_not_specialize=["count"])
def _spread(
    out: Value,
    width: Value,
    rows: Value,
    row_stride: Value,
    column_stride: Value,
    count: Value,
    sources: Value,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns, inside = _tile(width, BLOCK)
    row = tl.load(rows + token * row_stride + columns * column_stride, inside)
    for slot in tl.static_range(SLOTS):
        target = tl.load(sources + token * SLOTS + slot)
        tl.store(out + target * width + columns, row, inside & (target >= 0) & (target < count))
