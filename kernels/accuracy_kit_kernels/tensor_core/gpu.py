"""The emulation in Triton, for a GPU whose tensor cores work otherwise."""

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.tensor_core import reference
from accuracy_kit_kernels.triton_tools import Value, launch, power_of_two, widen

_TILE = 32
_BLOCK, _FRACTION_BITS = tl.constexpr(reference.BLOCK), tl.constexpr(reference.FRACTION_BITS)
_LEAST_TOP, _OF_ZERO = tl.constexpr(reference.LEAST_TOP), tl.constexpr(reference.OF_ZERO)


def accumulate(left: torch.Tensor, right: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    (batch, rows, depth), columns = left.shape, right.shape[2]
    total = left.new_zeros(batch, rows, columns, dtype=torch.float32)
    if start is not None:
        total.copy_(start)
    tiles, factors = batch * -(-rows // _TILE) * -(-columns // _TILE), (left.mT.contiguous(), right.contiguous())
    least = reference.LEAST_EXPONENT[left.dtype]
    launch(_accumulate, tiles, left.device, *factors, total, rows, columns, depth, LEAST=least, TILE=_TILE)
    return total


@triton.jit
def _exponent(values: Value, least: tl.constexpr) -> Value:
    bits = values.to(tl.int32, bitcast=True)
    return tl.where((bits & 0x7FFFFFFF) == 0, _OF_ZERO, tl.maximum(((bits >> 23) & 255) - 127, least))


@triton.jit
def _cut(values: Value) -> Value:
    return tl.where(values < 0, tl.ceil(values), tl.floor(values))


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def _accumulate(
    left: Value,
    right: Value,
    result: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    LEAST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    across, down, tile = tl.cdiv(columns, TILE), tl.cdiv(rows, TILE), tl.program_id(0).to(tl.int64)
    matrix = tile // (across * down)
    row, column = tile // across % down * TILE + tl.arange(0, TILE), tile % across * TILE + tl.arange(0, TILE)
    places = result + (matrix * rows + row[:, None]) * columns + column[None, :]
    is_inside = (row[:, None] < rows) & (column[None, :] < columns)
    total = tl.load(places, is_inside, 0.0)
    for start in range(0, depth, _BLOCK):
        first, last = matrix * depth + start, matrix * depth + tl.minimum(start + _BLOCK, depth)
        top = tl.maximum(_exponent(total, -126), _LEAST_TOP)
        for at in range(first, last):
            ours = widen(tl.load(left + at * rows + row, row < rows, 0.0))
            theirs = widen(tl.load(right + at * columns + column, column < columns, 0.0))
            top = tl.maximum(top, _exponent(ours, LEAST)[:, None] + _exponent(theirs, LEAST)[None, :])
        up = power_of_two(_FRACTION_BITS - top)
        steps = _cut(total.to(tl.float64) * up)
        for at in range(first, last):
            ours = widen(tl.load(left + at * rows + row, row < rows, 0.0))
            theirs = widen(tl.load(right + at * columns + column, column < columns, 0.0))
            steps += _cut(ours.to(tl.float64)[:, None] * theirs.to(tl.float64)[None, :] * up)
        exact = steps * power_of_two(top - _FRACTION_BITS)
        last_place = tl.minimum(tl.maximum(((exact.to(tl.int64, bitcast=True) >> 52) & 2047) - 1023, -126), 200) - 23
        total = (_cut(exact * power_of_two(-last_place)) * power_of_two(last_place)).to(tl.float32)
        total = tl.where((total.to(tl.int32, bitcast=True) & 0x7FFFFFFF) == 0, 0.0, total)
    tl.store(places, total, is_inside)
