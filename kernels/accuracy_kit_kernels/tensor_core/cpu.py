"""The emulation in Numba.

A product of two half floats is exact in FP32, and so is its scaling to whole steps, which then add up as 32-bit
integers. A block whose exponents lie too far out for that is worked out again in FP64, element by element.
"""

import math
from typing import Any

import numpy as np
import torch

from accuracy_kit_kernels import numba_tools as tools
from accuracy_kit_kernels.numba_tools import array_at, float32_bits, float32_from_bits, helper, kernel, select, slice_at
from accuracy_kit_kernels.tensor_core.reference import BLOCK, FRACTION_BITS, LEAST_EXPONENT, LEAST_TOP, OF_ZERO

_COLUMNS, _ROWS = 64, 32
"""A task's part of the result. With one block of the right factor, it fits the first cache."""
_NOT_FINITE = 8000
_NEAR = 100
"""Within 2^-100 and 2^100, no product that counts leaves FP32's normal range."""
_SINGLE, _SHORT = np.float32(0), np.int16(0)


def accumulate(left: torch.Tensor, right: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    (batch, rows, depth), columns = left.shape, right.shape[2]
    depth, panels = -(-depth // BLOCK) * BLOCK, -(-columns // _COLUMNS)
    total = left.new_zeros(batch, rows, panels * _COLUMNS, dtype=torch.float32)
    if start is not None:
        total[..., :columns] = start
    packed = [*_packed(left.mT, depth, 1), *_packed(right, depth, _COLUMNS), total]
    tasks, addresses = batch * panels * -(-rows // _ROWS), [item.data_ptr() for item in packed]
    tools.in_parallel(_multiply, tasks, total.numel() * depth // 4, *addresses, rows, depth, panels)
    return total[..., :columns].contiguous()


def _packed(factor: torch.Tensor, depth: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and exponents by matrix, panel of `width` columns, depth and column, padded with zeros."""
    if any(lacking := (0, -factor.shape[2] % width, 0, depth - factor.shape[1])):
        factor = torch.nn.functional.pad(factor, lacking)
    values = factor.unflatten(2, (-1, width)).transpose(1, 2).contiguous().float()
    exponents = torch.empty_like(values, dtype=torch.int16)
    count, least = values.numel(), LEAST_EXPONENT[factor.dtype]
    tools.in_parallel(_find_exponents, count, count, values.data_ptr(), exponents.data_ptr(), least)
    return values, exponents


@helper
def _exponent(value: Any, least: Any) -> Any:
    field = np.int32(float32_bits(value) >> 23 & 255)
    own = select(field == 255, np.int32(_NOT_FINITE), max(np.int32(field - 127), np.int32(least)))
    return select(value == 0, np.int32(OF_ZERO), own)


@kernel
def _find_exponents(first: int, last: int, source: int, target: int, least: int) -> None:
    values, exponents = slice_at(source, first, last - first, _SINGLE), slice_at(target, first, last - first, _SHORT)
    for place in range(last - first):
        exponents[place] = _exponent(values[place], least)


@kernel
def _multiply(first: int, last: int, *arguments: int) -> None:
    left, left_exponents, right, right_exponents, result, rows, depth, panels = arguments
    strips, size = -(-rows // _ROWS), BLOCK * _COLUMNS
    tops, ups = np.empty(_COLUMNS, np.int16), np.empty(_COLUMNS, np.float32)
    halves, before = np.empty(2 * _COLUMNS, np.int32), np.empty(_COLUMNS, np.float32)
    for task in range(first, last):
        matrix, panel, strip = task // (panels * strips), task // strips % panels, task % strips
        for start in range(0, depth, BLOCK):
            at = (task // strips * depth + start) * _COLUMNS
            theirs, their_exponents = (
                array_at(right + 4 * at, size, np.float32),
                array_at(right_exponents + 2 * at, size, np.int16),
            )
            for row in range(matrix * rows + strip * _ROWS, matrix * rows + min(strip * _ROWS + _ROWS, rows)):
                at = row * depth + start
                ours, our_exponents = (
                    array_at(left + 4 * at, BLOCK, np.float32),
                    array_at(left_exponents + 2 * at, BLOCK, np.int16),
                )
                total = array_at(result + 4 * (row * panels + panel) * _COLUMNS, _COLUMNS, np.float32)
                _find_tops(our_exponents, their_exponents, tops)
                is_far = _find_scales(total, tops, ups, before)
                _add_eight(ours, theirs, ups, halves, 0)
                _add_eight(ours, theirs, ups, halves, 1)
                _finish(total, ups, halves)
                for column in range(_COLUMNS if is_far else 0):
                    if abs(tops[column]) > _NEAR:
                        total[column] = _slowly(ours, theirs, column, before[column], tops[column])


@helper
def _find_tops(ours: Any, theirs: Any, tops: Any) -> None:
    for half in range(2):
        at = 8 * half
        a, b, c, d = ours[at], ours[at + 1], ours[at + 2], ours[at + 3]
        e, f, g, h = ours[at + 4], ours[at + 5], ours[at + 6], ours[at + 7]
        for column in range(_COLUMNS):
            low = max(_pair(a, b, theirs, at, column), _pair(c, d, theirs, at + 2, column))
            high = max(_pair(e, f, theirs, at + 4, column), _pair(g, h, theirs, at + 6, column))
            tops[column] = max(max(low, high), tops[column] if half else np.int16(OF_ZERO))


@helper
def _pair(one: Any, other: Any, theirs: Any, at: int, column: int) -> Any:
    place = np.uint64(at * _COLUMNS + column)
    return max(np.int16(one + theirs[place]), np.int16(other + theirs[place + np.uint64(_COLUMNS)]))


@helper
def _find_scales(total: Any, tops: Any, ups: Any, before: Any) -> Any:
    """Return whether any column must be worked out slowly."""
    farthest = np.int32(0)
    for column in range(_COLUMNS):
        before[column] = total[column]
        top = max(np.int32(tops[column]), _exponent(total[column], -126))
        top = select(top < OF_ZERO // 2, np.int32(0), top)  # there are only zeros
        tops[column], size = top, np.int32(abs(top))
        farthest = max(farthest, size)
        near = select(size > _NEAR, np.int32(0), top)
        ups[column] = float32_from_bits(np.uint32(127 + FRACTION_BITS - near << 23))
    return farthest > _NEAR


@helper
def _add_eight(ours: Any, theirs: Any, ups: Any, halves: Any, half: int) -> None:
    """Sixteen products and the total could overflow 32 bits."""
    at = 8 * half
    a, b, c, d = ours[at], ours[at + 1], ours[at + 2], ours[at + 3]
    e, f, g, h = ours[at + 4], ours[at + 5], ours[at + 6], ours[at + 7]
    for column in range(_COLUMNS):
        up = ups[column]
        low = np.int32(_steps(a, b, theirs, at, column, up) + _steps(c, d, theirs, at + 2, column, up))
        high = np.int32(_steps(e, f, theirs, at + 4, column, up) + _steps(g, h, theirs, at + 6, column, up))
        halves[np.uint64(half * _COLUMNS + column)] = low + high


@helper
def _steps(one: Any, other: Any, theirs: Any, at: int, column: int, up: Any) -> Any:
    place = np.uint64(at * _COLUMNS + column)
    first, second = one * theirs[place] * up, other * theirs[place + np.uint64(_COLUMNS)] * up
    return np.int32(tools.truncated(first) + tools.truncated(second))


@helper
def _finish(total: Any, ups: Any, halves: Any) -> None:
    for column in range(_COLUMNS):
        up = ups[column]
        steps = np.float64(np.int32(tools.truncated(total[column] * up) + halves[column])) + halves[_COLUMNS + column]
        cut = np.float32(tools.float64_from_bits(tools.float64_bits(steps) & -(1 << 29)))
        total[column] = cut * float32_from_bits(np.uint32((254 << 23) - float32_bits(up)))


@helper
def _slowly(ours: Any, theirs: Any, column: int, total: Any, top: Any) -> Any:
    up = math.ldexp(1.0, FRACTION_BITS - min(max(top, LEAST_TOP), 300))
    steps = np.trunc(np.float64(total) * up)
    for at in range(BLOCK):
        steps += np.trunc(np.float64(ours[at]) * np.float64(theirs[at * _COLUMNS + column]) * up)
    exact = steps / up
    step = math.ldexp(1.0, min(max((tools.float64_bits(exact) >> 52 & 2047) - 1023, -126), 200) - 23)
    return np.float32(np.trunc(exact / step) * step + 0.0)
