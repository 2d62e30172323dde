"""Matrix products and sums that do not depend on the order of addition.

Each row and column is first rounded to a grid below its largest magnitude. Every partial sum is
then a whole number of grid steps below 2^53, so FP64 adds it without error: any BLAS, thread count
or split over ranks gives the same result.

Under tensor-core numerics, a product of half floats has Hopper's order and roundings in place of all that.
"""

from typing import Protocol

import torch

from accuracy_kit.portable.numerics import uses_tensor_cores
from accuracy_kit_kernels import grid, pointwise, tensor_core
from accuracy_kit_kernels.pointwise import Value
from accuracy_kit_kernels.product import BITS, Affine, fused, is_fused


class Split(Protocol):
    """The ranks that share the depth of a product."""

    size: int

    def max(self, tensor: torch.Tensor, label: str) -> torch.Tensor: ...

    def sum(self, tensor: torch.Tensor, label: str) -> torch.Tensor: ...


def product(left: torch.Tensor, right: torch.Tensor, split: Split | None = None, label: str = "") -> torch.Tensor:
    """Compute `left @ right` in FP64. With `split`, each rank has an equal part of the depth and gets the whole.

    The sign of a zero is up to the BLAS. `grid.narrow` with a bias settles it.
    """
    ranks = split.size if split else 1
    if ranks == 1 and uses_tensor_cores(left, right):
        return tensor_core.accumulate(left, right).double()
    if ranks == 1 and is_fused(left, right):
        return fused(left, right, torch.float64, Affine())
    is_deep = left.shape[-1] * ranks > grid.PIECE
    if ranks == 1 and not is_deep:
        return grid.snap(left, -1, BITS) @ grid.snap(right, -2, BITS)
    rows, columns = grid.scales(left, -1), grid.scales(right, -2)
    if split:
        agreed = split.max(torch.cat([rows.flatten(), columns.flatten()]), f"scales of {label}")
        rows, columns = agreed[: rows.numel()].view(rows.shape), agreed[rows.numel() :].view(columns.shape)
    left, right = grid.snap(left, -1, BITS, rows), grid.snap(right, -2, BITS, columns)
    if split and not is_deep:
        return split.sum(left @ right, label)
    pieces = (a @ b for a, b in zip(left.split(grid.PIECE, -1), right.split(grid.PIECE, -2), strict=True))
    halves = torch.stack(grid.add_pieces(pieces, 2 * rows * columns))
    high, low = split.sum(halves, label) if split else halves
    return high + low


def rounded_product(
    left: torch.Tensor,
    right: torch.Tensor,
    dtype: torch.dtype,
    alpha: float = 1.0,
    bias: torch.Tensor | None = None,
    beta: float = 1.0,
) -> torch.Tensor:
    """Compute `left @ right * alpha + bias * beta` in FP64, and round it once. A zero is positive."""
    if uses_tensor_cores(left, right):
        return tensor_core.product(left, right, dtype, Affine(alpha, bias, beta))
    if is_fused(left, right) and (bias is None or bias.device == left.device):
        return fused(left, right, dtype, Affine(alpha, bias, beta))
    if alpha == 1 and bias is None:
        return grid.narrow(product(left, right), dtype, bias=0.0)
    return pointwise.compute(_affine, [product(left, right), alpha, 0.0 if bias is None else bias, beta], dtype)


def _affine(product: Value, alpha: Value, bias: Value, beta: Value) -> Value:
    return product * alpha + bias * beta + 0.0


def grouped_total(terms: torch.Tensor, groups: torch.Tensor, count: int) -> torch.Tensor:
    """Sum each of `count` groups of rows in FP64. Each element of a sum has a grid of its own."""
    shape = (count, *terms.shape[1:])
    magnitudes = terms.abs().float().nan_to_num_(0.0, 0.0)
    places = groups.view(-1, *[1] * (terms.ndim - 1)).expand(terms.shape)
    peaks = magnitudes.new_zeros(shape).scatter_reduce_(0, places, magnitudes, "amax")
    bits = min(grid.SUM_BITS, 62 - len(terms).bit_length())
    step = (peaks.double().view(torch.int64) & (0x7FF << 52)).view(torch.float64) * 2.0 ** (1 - bits)
    steps = (terms / step[groups]).round_().nan_to_num_(0.0, 0.0, 0.0).long()
    sums = steps.new_zeros(shape).index_add_(0, groups, steps) * step
    is_finite = terms.isfinite()
    if terms.is_cuda or not is_finite.all():  # asking a GPU takes longer than adding zeros
        sums.index_add_(0, groups, terms.double().masked_fill_(is_finite, 0.0))
    return sums
