"""The grids in Numba."""

from typing import Any

import numpy as np
import torch

from accuracy_kit_kernels import numba_tools as tools
from accuracy_kit_kernels.grid.reference import FRACTION_BITS, SUM_BITS, lines, one_for_each_line
from accuracy_kit_kernels.numba_tools import LIKE, array_at, helper, kernel

_STRIP = 256  # how many neighbouring lines one task takes, when the lines run across memory


def scales(values: torch.Tensor, dim: int) -> torch.Tensor:
    scale = one_for_each_line(values, dim)
    _walk(values, dim, 0, scale_out=scale.data_ptr())
    return scale


def snap(values: torch.Tensor, dim: int, bits: int, scale: torch.Tensor | None) -> torch.Tensor:
    snapped = torch.empty_like(values, dtype=torch.float64)
    _walk(values, dim, bits, scale_in=0 if scale is None else scale.data_ptr(), snapped=snapped.data_ptr())
    return snapped


def total(values: torch.Tensor, dim: int) -> torch.Tensor:
    sums = one_for_each_line(values, dim)
    _walk(values, dim, SUM_BITS, sums=sums.data_ptr())
    return sums


def _walk(
    values: torch.Tensor, dim: int, bits: int, scale_in: int = 0, scale_out: int = 0, snapped: int = 0, sums: int = 0
) -> None:
    before, along, after = lines(values, dim)
    work, tasks = (_walk_rows, before) if after == 1 else (_walk_strips, before * -(-after // _STRIP))
    arguments = (values.data_ptr(), LIKE[values.dtype], along, after, bits, scale_in, scale_out, snapped, sums)
    tools.in_parallel(work, tasks, before * along * after, *arguments)


def narrow(values: torch.Tensor, dtype: torch.dtype, bias: torch.Tensor | float | None) -> torch.Tensor:
    out = torch.empty_like(values, dtype=dtype)
    count = out.numel()
    arguments = (values.data_ptr(), LIKE[values.dtype], out.data_ptr(), LIKE[dtype])
    if isinstance(bias, torch.Tensor):
        batch, rows, columns = values.shape
        tools.in_parallel(_narrow_biased, batch * rows, count, *arguments, bias.data_ptr(), rows, columns)
    else:
        tools.in_parallel(_narrow, count, count, *arguments, -0.0 if bias is None else 0.0)  # x + -0 is x
    return out


def accumulate(sums: torch.Tensor, peaks: torch.Tensor, terms: torch.Tensor) -> None:
    arguments = (sums.data_ptr(), terms.data_ptr(), *terms.shape)
    seen = peaks.numpy()
    for largest in tools.in_parallel(_accumulate, terms.shape[2], terms.numel(), *arguments):
        np.maximum(seen, largest, out=seen)


@helper
def finite_exponent(value: Any) -> Any:
    """The exponent bits of an FP64 value, which are those of its scale, or 0 if it is not finite."""
    exponent = tools.float64_bits(np.float64(value)) & (0x7FF << 52)
    return exponent if exponent != 0x7FF << 52 else 0


@helper
def magic_of(exponent: int, bits: int) -> Any:
    return tools.float64_from_bits(exponent) * (3.0 * np.float64(1 << (52 - bits)))


@helper
def line_total(line: np.ndarray, exponent: int) -> Any:
    """Steps of the grid add as integers, which may be reordered into vectors."""
    magic = magic_of(exponent, SUM_BITS)
    steps = others = 0
    for index in range(len(line)):
        value = np.float64(tools.widen(line[index]))
        steps += tools.float64_bits(value + magic) - tools.float64_bits(magic)
        others += not abs(value) < np.inf
    if not others:
        return steps * (tools.float64_from_bits(exponent) * 2.0 ** (1 - SUM_BITS))
    special = 0.0
    for index in range(len(line)):
        value = np.float64(tools.widen(line[index]))
        special += 0.0 if abs(value) < np.inf else value
    return special


@helper
def line_exponent(line: np.ndarray) -> int:
    exponent = 0
    for index in range(len(line)):
        exponent = max(exponent, finite_exponent(tools.widen(line[index])))
    return exponent


@kernel
def _walk_rows(first: int, last: int, *arguments: Any) -> None:
    address, like, along, _, bits, scale_in, scale_out, snapped, sums = arguments
    for row in range(first, last):
        line = tools.slice_at(address, row * along, along, like)
        exponent = array_at(scale_in, last, np.int64)[row] if scale_in else line_exponent(line)
        if scale_out:
            array_at(scale_out, last, np.int64)[row] = exponent
        if sums:
            array_at(sums, last, np.float64)[row] = line_total(line, exponent)
        if snapped:
            magic, out = magic_of(exponent, bits), tools.slice_at(snapped, row * along, along, 0.0)
            for index in range(along):
                out[index] = np.float64(tools.widen(line[index])) + magic - magic


@kernel
def _walk_strips(first: int, last: int, *arguments: Any) -> None:
    address, like, along, after, bits, scale_in, scale_out, snapped, sums = arguments
    exponents, steps = np.empty(_STRIP, np.int64), np.empty(_STRIP, np.int64)
    magics, specials = np.empty(_STRIP), np.empty(_STRIP)
    strips = -(-after // _STRIP)
    for task in range(first, last):
        block, column = task // strips, task % strips * _STRIP
        width, start, place = min(_STRIP, after - column), block * along * after + column, block * after + column
        for index in range(width):
            exponents[index] = tools.slice_at(scale_in, place, width, 0)[index] if scale_in else 0
        for row in range(0 if scale_in else along):
            line = tools.slice_at(address, start + row * after, width, like)
            for index in range(width):
                exponents[index] = max(exponents[index], finite_exponent(tools.widen(line[index])))
        for index in range(width):
            magics[index], steps[index], specials[index] = magic_of(exponents[index], bits), 0, 0.0
            if scale_out:
                tools.slice_at(scale_out, place, width, 0)[index] = exponents[index]
        for row in range(along if snapped else 0):
            line = tools.slice_at(address, start + row * after, width, like)
            out = tools.slice_at(snapped, start + row * after, width, 0.0)
            for index in range(width):
                out[index] = np.float64(tools.widen(line[index])) + magics[index] - magics[index]
        for row in range(along if sums else 0):
            line = tools.slice_at(address, start + row * after, width, like)
            for index in range(width):
                value = np.float64(tools.widen(line[index]))
                steps[index] += tools.float64_bits(value + magics[index]) - tools.float64_bits(magics[index])
                specials[index] += 0.0 if abs(value) < np.inf else value
        for index in range(width if sums else 0):
            step = tools.float64_from_bits(exponents[index]) * 2.0 ** (1 - SUM_BITS)
            tools.slice_at(sums, place, width, 0.0)[index] = steps[index] * step + specials[index]


@kernel
def _narrow(first: int, last: int, source: int, source_like: Any, target: int, like: Any, zero: float) -> None:
    values = tools.slice_at(source, first, last - first, source_like)
    out = tools.slice_at(target, first, last - first, like)
    for index in range(len(out)):
        out[index] = tools.narrow(values[index] + zero, like)


@kernel
def _narrow_biased(first: int, last: int, *arguments: Any) -> None:
    source, source_like, target, like, biases, rows, columns = arguments
    for row in range(first, last):
        values = tools.slice_at(source, row * columns, columns, source_like)
        bias = tools.slice_at(biases, row // rows * columns, columns, like)
        out = tools.slice_at(target, row * columns, columns, like)
        for index in range(columns):
            out[index] = tools.narrow(np.float64(values[index]) + 0.0 + tools.widen(bias[index]), like)


@kernel
def _accumulate(first: int, last: int, sums: int, terms: int, copies: int, count: int, size: int) -> np.ndarray:
    peaks = np.zeros(copies)
    for copy in range(copies):
        out, peak = tools.slice_at(sums, copy * size + first, last - first, 0), 0
        for term in range(count):
            values = tools.slice_at(terms, (copy * count + term) * size + first, last - first, 0.0)
            for index in range(len(out)):
                peak = max(peak, tools.float64_bits(abs(values[index])))
                scaled = values[index] * 2.0**FRACTION_BITS
                out[index] += np.int64(np.rint(scaled if abs(scaled) < 2.0**62 else 0.0))
        peaks[copy] = tools.float64_from_bits(min(peak, 0x7FF << 52))
    return peaks
