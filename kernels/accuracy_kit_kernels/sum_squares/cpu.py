"""The sum of squares in Numba.

A block's squares are split exactly into two 51-bit integers below a power of two, which add as
vectors. The power is guessed from the block before, so that one pass over memory is enough. A
block whose squares do not fit the window is added up by exponent instead.
"""

from typing import Any

import numpy as np
import torch

from accuracy_kit_kernels import numba_tools as tools
from accuracy_kit_kernels.numba_tools import array_at, helper, kernel
from accuracy_kit_kernels.sum_squares import DTYPES
from accuracy_kit_kernels.sum_squares.layout import DIGITS, ELEMENTS, INFINITIES, NANS, SIZE, UNIT_EXPONENT, Launches
from accuracy_kit_kernels.sum_squares.reference import finish

__all__ = ["finish", "sum_squares"]

_BLOCK = 2048  # 2^11 slices of 51 bits fit an int64
_STRETCH = 512  # elements between prefetches
_SLICE_BITS = 51
_HEADROOM = 8
_BINS = 256
_LOW = 0xFFFFFFFF


def sum_squares(launches: Launches, device: torch.device) -> torch.Tensor:
    total = np.zeros(SIZE, np.int64)
    for dtype, tensors in launches:
        counts = list(map(torch.Tensor.numel, tensors))
        table = np.array([list(map(torch.Tensor.data_ptr, tensors)), counts], np.int64)
        for part in tools.in_parallel(_sum_range, sum(counts), sum(counts), table, DTYPES.index(dtype)):
            total += part
    _carry(total)
    return torch.from_numpy(total)


@kernel
def _sum_range(first: int, last: int, table: np.ndarray, code: int) -> np.ndarray:
    total = np.zeros(SIZE, np.int64)
    bins = np.zeros(_BINS + _BLOCK, np.int64)  # and room for a block's shifts and significands
    for row in range(table.shape[1]):
        address, count = table[0, row], table[1, row]
        start, stop = max(first, 0), min(last, count)
        first, last = first - count, last - count
        if start >= stop:
            continue
        if code == 0:
            _add(array_at(address, count, np.float32)[start:stop], tools.as_stored, total, bins)
        elif code == 1:
            _add(array_at(address, count, np.uint16)[start:stop], tools.as_stored, total, bins)
        else:
            _add(array_at(address, count, np.uint16)[start:stop], tools.float16_magnitude, total, bins)
        total[ELEMENTS] += stop - start
    for shift in range(254):
        _add_shifted(total, bins[shift], shift)
    _carry(total)
    return total


@helper
def _add(data: np.ndarray, widen: Any, total: np.ndarray, bins: np.ndarray) -> None:
    grid = 60  # the lower slice counts in 2^grid units; this suits values near 1 and below
    spread = False
    for start in range(0, len(data), _BLOCK):
        block = data[start : start + _BLOCK]
        if spread:
            spread = start % (64 * _BLOCK) != 0  # look now and then whether the window fits again
        else:
            for _attempt in range(2):
                upper, lower, top, bottom = _slice(block, widen, grid)
                spread = top >= 254 or top + 24 > grid + 2 * _SLICE_BITS or bottom < grid
                if not spread:
                    _add_shifted(total, upper, grid + _SLICE_BITS)
                    _add_shifted(total, lower, grid)
                    break
                grid = max(top + 24 + _HEADROOM - 2 * _SLICE_BITS, 0)
            if not spread:
                continue
        _add_by_exponent(block, widen, total, bins)


@helper
def _slice(block: np.ndarray, widen: Any, grid: int) -> tuple[Any, Any, Any, Any]:
    """The sums of both slices, and the last bit's place in the largest and smallest non-zero square."""
    lower_bits = ((1075 + UNIT_EXPONENT + grid) << 52) | (1 << 51)
    upper_bits = lower_bits + (_SLICE_BITS << 52)
    lower_magic, upper_magic = tools.float64_from_bits(lower_bits), tools.float64_from_bits(upper_bits)
    upper = lower = 0
    largest, smallest = np.uint32(0), np.uint32(_LOW)
    for start in range(0, len(block), _STRETCH):
        tools.prefetch_after(block, start, _STRETCH)
        for index in range(np.uint64(start), np.uint64(min(start + _STRETCH, len(block)))):
            value = widen(block[index])
            square = value * value
            bits = tools.float32_bits(square)
            largest = max(largest, bits)
            smallest = min(smallest, np.uint32(bits - 1))  # zero wraps around, and so drops out
            shifted = np.float64(square) + upper_magic
            upper += tools.float64_bits(shifted)
            lower += tools.float64_bits(np.float64(square) - (shifted - upper_magic) + lower_magic)
    top, bottom = max(np.int64(largest >> 23) - 1, 0), max(np.int64(smallest >> 23) - 1, 0)
    return upper - len(block) * upper_bits, lower - len(block) * lower_bits, top, bottom


@helper
def _add_by_exponent(block: np.ndarray, widen: Any, total: np.ndarray, bins: np.ndarray) -> None:
    """Only the additions to the bins cannot be done as vectors, so they get a loop of their own."""
    shifts = array_at(np.int64(bins.ctypes.data) + 8 * _BINS, _BLOCK, np.uint32)
    significands = array_at(np.int64(shifts.ctypes.data) + 4 * _BLOCK, _BLOCK, np.uint32)
    nans = others = np.uint32(0)
    for index in range(len(block)):
        value = widen(block[index])
        bits = np.uint32(tools.float32_bits(value * value) & 0x7FFFFFFF)
        nans = np.uint32(nans + np.uint32(bits > np.uint32(0x7F800000)))
        others = np.uint32(others + np.uint32(bits >= np.uint32(0x7F800000)))
        shift = np.uint32(np.uint32(bits >> 23) - np.uint32(bits >= np.uint32(1 << 23)))
        shifts[index], significands[index] = shift, np.uint32(bits - np.uint32(shift << 23))
    for index in range(len(block)):
        bins[shifts[index]] += significands[index]  # what is not finite goes to a bin that is never read
    total[NANS] += nans
    total[INFINITIES] += others - nans


@helper
def _add_shifted(total: np.ndarray, value: int, shift: int) -> None:
    place, bits = shift >> 5, shift & 31
    low, high = (value & _LOW) << bits, (value >> 32) << bits
    total[place] += low & _LOW
    total[place + 1] += (low >> 32) + (high & _LOW)
    total[place + 2] += high >> 32


@kernel
def _carry(total: np.ndarray) -> None:
    for place in range(DIGITS - 1):
        total[place + 1] += total[place] >> 32
        total[place] &= _LOW
