"""The activations in Numba, operation for operation as in the reference."""

from typing import Any

import numpy as np
import torch

from accuracy_kit_kernels import numba_tools as tools
from accuracy_kit_kernels.grid.cpu import line_exponent, line_total
from accuracy_kit_kernels.numba_tools import LIKE, helper, kernel, narrow, slice_at, widen
from accuracy_kit_kernels.pointwise.elementary import (
    ATANH_SERIES,
    EXP_LIMIT,
    EXP_SERIES,
    LN2,
    LOG2E,
    ROUNDER,
    SQRT_HALF_BITS,
)

_ONE = 1023 << 52
_COST = 8  # of an element, against one that is only read


def softmax(x: torch.Tensor, log: bool) -> torch.Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    arguments = (x.data_ptr(), out.data_ptr(), LIKE[x.dtype], width, log)
    tools.in_parallel(_softmax, x.numel() // width, _COST * x.numel(), *arguments)
    return out


def softmax_backward(gradient: torch.Tensor, output: torch.Tensor, log: bool) -> torch.Tensor:
    out, width = torch.empty_like(output), output.shape[-1]
    arguments = (gradient.data_ptr(), output.data_ptr(), out.data_ptr(), LIKE[out.dtype], width, log)
    tools.in_parallel(_softmax_backward, out.numel() // width, _COST * out.numel(), *arguments)
    return out


def silu(x: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    out = torch.empty_like(x)
    arguments = (x.data_ptr(), 0 if gradient is None else gradient.data_ptr(), out.data_ptr(), LIKE[x.dtype])
    tools.in_parallel(_silu, x.numel(), _COST * x.numel(), *arguments)
    return out


@helper
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    result = x * coefficients[-1]
    for power in range(len(coefficients) - 2, 0, -1):
        result = (result + coefficients[power]) * x
    return result + coefficients[0]


@helper
def _exp(x: Any) -> float:
    shifted = x * LOG2E + ROUNDER
    power = tools.float64_from_bits((tools.float64_bits(shifted) + 1023) << 52)
    result = _polynomial(EXP_SERIES, x - (shifted - ROUNDER) * LN2) * power
    return 0.0 if x < -EXP_LIMIT else np.inf if x > EXP_LIMIT else result


@helper
def _log_of_sum(x: float) -> float:
    """The sum is at least 1, or NaN."""
    exponent = (tools.float64_bits(x) - SQRT_HALF_BITS) >> 52
    fraction = tools.float64_from_bits(tools.float64_bits(x) - (exponent << 52))
    ratio = (fraction - 1.0) / (fraction + 1.0)
    return _polynomial(ATANH_SERIES, ratio * ratio) * ratio + exponent * LN2 if x == x else x


@kernel
def _softmax(first: int, last: int, source: int, target: int, like: Any, width: int, log: bool) -> None:
    powers = np.empty(width)
    for row in range(first, last):
        x, out = slice_at(source, row * width, width, like), slice_at(target, row * width, width, like)
        # Floats are ordered as these integers are. A NaN that loses still makes the sum NaN.
        key = np.int32(-(2**31))
        for index in range(width):
            bits = np.int32(tools.float32_bits(widen(x[index])))
            key = max(key, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
        largest = np.float64(tools.float32_from_bits(np.uint32(key ^ ((key >> 31) & 0x7FFFFFFF)))) + 0.0
        for index in range(width):
            powers[index] = _exp(widen(x[index]) - largest)
        total = line_total(powers, _ONE)
        if log:
            shift = _log_of_sum(total)
            for index in range(width):
                out[index] = narrow(widen(x[index]) - largest - shift, like)
        else:
            factor = 1.0 / total
            for index in range(width):
                out[index] = narrow(powers[index] * factor, like)


@kernel
def _softmax_backward(first: int, last: int, *arguments: Any) -> None:
    gradients, outputs, target, like, width, log = arguments
    terms = np.empty(width)
    for row in range(first, last):
        upstream, y = slice_at(gradients, row * width, width, like), slice_at(outputs, row * width, width, like)
        out = slice_at(target, row * width, width, like)
        if log:
            total = line_total(upstream, line_exponent(upstream))
            for index in range(width):
                out[index] = narrow(widen(upstream[index]) - _exp(np.float64(widen(y[index]))) * total, like)
        else:
            for index in range(width):
                terms[index] = np.float64(widen(upstream[index])) * widen(y[index])
            total = line_total(terms, line_exponent(terms))
            for index in range(width):
                out[index] = narrow(widen(y[index]) * (widen(upstream[index]) - total), like)


@kernel
def _silu(first: int, last: int, source: int, gradients: int, target: int, like: Any) -> None:
    x, out = slice_at(source, first, last - first, like), slice_at(target, first, last - first, like)
    if gradients:
        upstream = slice_at(gradients, first, last - first, like)
        for index in range(len(out)):
            wide = np.float64(widen(x[index]))
            gate = 1.0 / (_exp(-wide) + 1.0)
            out[index] = narrow(widen(upstream[index]) * (gate * (wide * (1.0 - gate) + 1.0)), like)
    else:
        for index in range(len(out)):
            wide = np.float64(widen(x[index]))
            out[index] = narrow(wide * (1.0 / (_exp(-wide) + 1.0)), like)
