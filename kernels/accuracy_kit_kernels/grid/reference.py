"""The specification of the grids."""

import math
from collections.abc import Iterable

import torch

SUM_BITS = 40
PIECE = 2 ** (53 - SUM_BITS)
"""How many terms of SUM_BITS bits FP64 can add exactly."""
LONGEST_LINE = 2 ** (62 - SUM_BITS)
"""How many int64 can."""
FRACTION_BITS = 40

_EXPONENT = 0x7FF << 52
_NAN_BITS = {
    torch.bfloat16: (torch.int16, 0x7FC0),
    torch.float16: (torch.int16, 0x7E00),
    torch.float32: (torch.int32, 0x7FC00000),
    torch.float64: (torch.int64, 0x7FF8 << 48),
}


def lines(values: torch.Tensor, dim: int) -> tuple[int, int, int]:
    """The shape as (before, along, after) `dim`."""
    shape = values.shape
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def one_for_each_line(values: torch.Tensor, dim: int) -> torch.Tensor:
    return values.new_empty((*values.shape[:dim], 1, *values.shape[dim + 1 :]), dtype=torch.float64)


def scales(values: torch.Tensor, dim: int) -> torch.Tensor:
    if not values.shape[dim]:
        return one_for_each_line(values, dim).zero_()
    peaks = values.abs().nan_to_num_(0.0, 0.0).amax(dim, keepdim=True)
    return (peaks.double().view(torch.int64) & _EXPONENT).view(torch.float64)


def snap(values: torch.Tensor, dim: int, bits: int, scale: torch.Tensor | None) -> torch.Tensor:
    magic = (scales(values, dim) if scale is None else scale) * (3.0 * 2.0 ** (52 - bits))
    return (values.double() + magic).sub_(magic)


def total(values: torch.Tensor, dim: int) -> torch.Tensor:
    scale = scales(values, dim)
    snapped = snap(values, dim, SUM_BITS, scale)
    if values.shape[dim] <= PIECE:
        return snapped.sum(dim, keepdim=True)
    high, low = add_pieces((piece.sum(dim, keepdim=True) for piece in snapped.split(PIECE, dim)), scale)
    return high + low


def add_pieces(pieces: Iterable[torch.Tensor], scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Add 53-bit sums of terms below `2 * scale` exactly, as the sums of their upper and lower halves."""
    high = low = scale.new_zeros(())
    for piece in pieces:
        upper = snap(piece, 0, SUM_BITS - 26, scale)
        high, low = high + upper, low + (piece - upper).nan_to_num_(0.0)
    return high, low


def narrow(values: torch.Tensor, dtype: torch.dtype, bias: torch.Tensor | float | None = None) -> torch.Tensor:
    if bias is not None:
        values = values.double() + 0.0 + (bias[:, None] if isinstance(bias, torch.Tensor) else bias)
    result = (values if dtype == torch.float64 else values.float()).to(dtype)
    integers, nan = _NAN_BITS[dtype]
    return result.view(integers).masked_fill(values.isnan(), nan).view(dtype)


def accumulate(sums: torch.Tensor, peaks: torch.Tensor, terms: torch.Tensor) -> None:
    torch.maximum(peaks, terms.abs().amax((1, 2)).nan_to_num_(math.inf, math.inf), out=peaks)
    scaled = terms * 2.0**FRACTION_BITS
    sums += scaled.round().where(scaled.abs() < 2.0**62, 0.0).long().sum(1).view(sums.shape)
