"""The activations in Triton, operation for operation as in the reference."""

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.grid.gpu import add_steps, finite_magnitude, scale_of, tile_for_rows, total_of
from accuracy_kit_kernels.pointwise import elementary
from accuracy_kit_kernels.triton_tools import INFINITY, Value, launch, store_narrowed, widen

_LN2, _LOG2E, _ROUNDER = map(tl.constexpr, (elementary.LN2, elementary.LOG2E, elementary.ROUNDER))
_EXP_LIMIT, _SQRT_HALF_BITS = tl.constexpr(elementary.EXP_LIMIT), tl.constexpr(elementary.SQRT_HALF_BITS)
_EXP_SERIES, _EXP_DEGREE = tl.constexpr(elementary.EXP_SERIES), tl.constexpr(len(elementary.EXP_SERIES) - 1)
_ATANH_SERIES, _ATANH_DEGREE = tl.constexpr(elementary.ATANH_SERIES), tl.constexpr(len(elementary.ATANH_SERIES) - 1)


def softmax(x: torch.Tensor, log: bool) -> torch.Tensor:
    return _by_rows(_softmax, log, x)


def softmax_backward(gradient: torch.Tensor, output: torch.Tensor, log: bool) -> torch.Tensor:
    return _by_rows(_softmax_backward, log, output, gradient)


def _by_rows(kernel: Value, log: bool, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    count, (rows, length) = x.numel() // width, tile_for_rows(width)
    launch(kernel, -(-count // rows), x.device, x, *others, out, count, width, LOG=log, ROWS=rows, LENGTH=length)
    return out


def silu(x: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    out = torch.empty_like(x)
    launch(_silu, -(-x.numel() // 512), x.device, x, gradient, out, x.numel())
    return out


@triton.jit
def _exp(x: Value) -> Value:
    shifted = x * _LOG2E + _ROUNDER
    remainder = x - (shifted - _ROUNDER) * _LN2
    result = remainder * _EXP_SERIES[_EXP_DEGREE]
    for step in tl.static_range(1, _EXP_DEGREE):
        result = (result + _EXP_SERIES[_EXP_DEGREE - step]) * remainder
    power = ((shifted.to(tl.int64, bitcast=True) + 1023) << 52).to(tl.float64, bitcast=True)
    return tl.where(x < -_EXP_LIMIT, 0.0, tl.where(x > _EXP_LIMIT, INFINITY, (result + _EXP_SERIES[0]) * power))


@triton.jit
def _log_of_sum(x: Value) -> Value:
    """The sum is at least 1, or NaN."""
    exponent = (x.to(tl.int64, bitcast=True) - _SQRT_HALF_BITS) >> 52
    fraction = (x.to(tl.int64, bitcast=True) - (exponent << 52)).to(tl.float64, bitcast=True)
    ratio = (fraction - 1.0) / (fraction + 1.0)
    result = ratio * ratio * _ATANH_SERIES[_ATANH_DEGREE]
    for step in tl.static_range(1, _ATANH_DEGREE):
        result = (result + _ATANH_SERIES[_ATANH_DEGREE - step]) * (ratio * ratio)
    return tl.where(x == x, (result + _ATANH_SERIES[0]) * ratio + exponent.to(tl.float64) * _LN2, x)


@triton.jit
def _tile(count: Value, width: Value, ROWS: tl.constexpr, LENGTH: tl.constexpr) -> Value:
    """The first tile's offsets, which of its rows exist, and its places within a row."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    places = tl.arange(0, LENGTH)[None, :]
    return rows * width + places, rows < count, places


@triton.jit
def _load(pointers: Value, present: Value, other: tl.constexpr) -> Value:
    return tl.where(present, widen(tl.load(pointers, present)), other).to(tl.float64)


@triton.jit(do_not_specialize=["count"])
def _softmax(
    x: Value, out: Value, count: Value, width: Value, LOG: tl.constexpr, ROWS: tl.constexpr, LENGTH: tl.constexpr
) -> None:
    first, inside, places = _tile(count, width, ROWS, LENGTH)
    peaks = tl.full([ROWS, LENGTH], -INFINITY, tl.float32)
    for start in range(0, width, LENGTH):
        # A NaN that loses here still makes the sum NaN.
        peaks = tl.maximum(peaks, _load(x + first + start, inside & (start + places < width), -INFINITY).to(tl.float32))
    largest = tl.max(peaks, 1, keep_dims=True).to(tl.float64)
    largest = tl.where(largest == 0, 0.0, largest)
    one = tl.full([ROWS, 1], 1.0, tl.float64)
    steps, specials = tl.zeros([ROWS, LENGTH], tl.int64), tl.zeros([ROWS, LENGTH], tl.float64)
    powers = specials
    for start in range(0, width, LENGTH):
        powers = _exp(_load(x + first + start, inside & (start + places < width), -INFINITY) - largest)
        steps, specials = add_steps(steps, specials, powers, one)
    total = total_of(steps, specials, one)
    shift, factor = _log_of_sum(total), one / total
    last = width if LOG else (width - 1) // LENGTH * LENGTH
    if not LOG:  # the last tile's powers are still at hand
        store_narrowed(out + first + last, powers * factor, inside & (last + places < width))
    for start in range(0, last, LENGTH):
        present = inside & (start + places < width)
        centred = _load(x + first + start, present, 0.0) - largest
        store_narrowed(out + first + start, centred - shift if LOG else _exp(centred) * factor, present)


@triton.jit
def _terms(y: Value, upstream: Value, offsets: Value, present: Value, LOG: tl.constexpr) -> Value:
    terms = _load(upstream + offsets, present, 0.0)
    if not LOG:
        terms *= _load(y + offsets, present, 0.0)
    return terms


@triton.jit(do_not_specialize=["count"])
def _softmax_backward(
    y: Value,
    upstream: Value,
    out: Value,
    count: Value,
    width: Value,
    LOG: tl.constexpr,
    ROWS: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    first, inside, places = _tile(count, width, ROWS, LENGTH)
    peaks = tl.zeros([ROWS, LENGTH], tl.float64)
    for start in range(0, width, LENGTH):
        terms = _terms(y, upstream, first + start, inside & (start + places < width), LOG)
        peaks = tl.maximum(peaks, finite_magnitude(terms))
    scale = scale_of(tl.max(peaks, 1, keep_dims=True))
    steps, specials = tl.zeros([ROWS, LENGTH], tl.int64), tl.zeros([ROWS, LENGTH], tl.float64)
    for start in range(0, width, LENGTH):
        terms = _terms(y, upstream, first + start, inside & (start + places < width), LOG)
        steps, specials = add_steps(steps, specials, terms, scale)
    total = total_of(steps, specials, scale)
    for start in range(0, width, LENGTH):
        present = inside & (start + places < width)
        gradient, output = _load(upstream + first + start, present, 0.0), _load(y + first + start, present, 0.0)
        result = gradient - _exp(output) * total if LOG else output * (gradient - total)
        store_narrowed(out + first + start, result, present)


@triton.jit
def _silu(x: Value, upstream: Value, out: Value, count: Value) -> None:
    places = tl.program_id(0).to(tl.int64) * 512 + tl.arange(0, 512)
    wide = _load(x + places, places < count, 0.0)
    gate = 1.0 / (_exp(-wide) + 1.0)
    if upstream is None:
        result = wide * gate
    else:
        result = _load(upstream + places, places < count, 0.0) * (gate * (wide * (1.0 - gate) + 1.0))
    store_narrowed(out + places, result, places < count)
