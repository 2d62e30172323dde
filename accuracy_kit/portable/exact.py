"""Sums and matrix products that do not depend on the order of addition.

The inputs are first rounded to a grid below the largest magnitude of their row. Every partial sum
is then a whole number of grid steps below 2^53, so FP64 adds it without error: any BLAS, thread
count or split over ranks gives the same result.
"""

from collections.abc import Iterable
from typing import Protocol

import torch

PRODUCT_BITS = 20
SUM_BITS = 40
PIECE = 2 ** (53 - SUM_BITS)
"""How many terms FP64 can add exactly. Deeper sums go in pieces."""

_EXPONENT = 0x7FF << 52


class Split(Protocol):
    """The ranks that share the depth of a product."""

    @property
    def size(self) -> int: ...

    def max(self, tensor: torch.Tensor, label: str) -> torch.Tensor: ...

    def sum(self, tensor: torch.Tensor, label: str) -> torch.Tensor: ...


def scales(values: torch.Tensor, dim: int) -> torch.Tensor:
    """The power of two at or below the largest finite magnitude along `dim`, in FP64."""
    if not values.shape[dim]:
        return values.sum(dim, keepdim=True, dtype=torch.float64)
    peaks = values.abs().nan_to_num_(0.0, 0.0).amax(dim, keepdim=True)
    return (peaks.double().view(torch.int64) & _EXPONENT).view(torch.float64)


def snap(values: torch.Tensor, scale: torch.Tensor, bits: int) -> torch.Tensor:
    """Round to multiples of `2 * scale / 2^bits`, in FP64. Infinities and NaN stay."""
    magic = scale * (3.0 * 2.0 ** (52 - bits))
    return (values.double() + magic).sub_(magic)


def total(values: torch.Tensor, dim: int) -> torch.Tensor:
    """The FP64 sum along `dim`, which is kept. An empty or zero sum is +0."""
    scale = scales(values, dim)
    snapped = snap(values, scale, SUM_BITS)
    if values.shape[dim] <= PIECE:
        return snapped.sum(dim, keepdim=True)
    high, low = _add_pieces((piece.sum(dim, keepdim=True) for piece in snapped.split(PIECE, dim)), scale)
    return high + low


def product(left: torch.Tensor, right: torch.Tensor, split: Split | None = None, label: str = "") -> torch.Tensor:
    """`left @ right` in FP64. With `split`, each rank has an equal part of the depth and gets the whole."""
    rows, columns = scales(left, -1), scales(right, -2)
    ranks = split.size if split else 1
    if split and ranks > 1:
        agreed = split.max(torch.cat([rows.flatten(), columns.flatten()]), f"scales of {label}")
        rows, columns = agreed[: rows.numel()].view(rows.shape), agreed[rows.numel() :].view(columns.shape)
    left, right = snap(left, rows, PRODUCT_BITS), snap(right, columns, PRODUCT_BITS)
    if left.shape[-1] * ranks <= PIECE:
        result = left @ right
        return (split.sum(result, label) if split else result).add_(0.0)  # -0 + 0 is +0
    pieces = (a @ b for a, b in zip(left.split(PIECE, -1), right.split(PIECE, -2), strict=True))
    halves = torch.stack(_add_pieces(pieces, 2 * rows * columns))
    high, low = split.sum(halves, label) if split else halves
    return (high + low).add_(0.0)


def _add_pieces(pieces: Iterable[torch.Tensor], scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Add 53-bit pieces exactly, as sums of their upper and lower halves."""
    high = low = scale.new_zeros(())
    for piece in pieces:
        upper = snap(piece, scale, SUM_BITS - 26)
        high, low = high + upper, low + (piece - upper).nan_to_num_(0.0)
    return high, low
