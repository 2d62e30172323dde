"""Matrix products of factors that are first rounded to 20 bits below their row's or column's largest.

Such a product is exact, so every way to work it out gives the same bits.
"""

from typing import NamedTuple

import torch

from accuracy_kit_kernels import backends
from accuracy_kit_kernels.grid.reference import LONGEST_LINE, PIECE, SUM_BITS

__all__ = ["BITS", "Affine", "fused", "is_fused"]

BITS = SUM_BITS // 2
NARROWEST_IN_DIGITS = 64
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Smaller products are over long before a kernel has been compiled for them.
_WORTH_COMPILING = 1 << 22


class Affine(NamedTuple):
    """`product * alpha + bias * beta + 0.0`, in FP64. The bias broadcasts."""

    alpha: float = 1.0
    bias: torch.Tensor | None = None
    beta: float = 1.0


def is_fused(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether `fused` takes these factors, and gains by it."""
    if not left.is_cuda or right.device != left.device or not 2 <= left.ndim == right.ndim <= 3:
        return False
    *batch, rows, depth = left.shape
    return (
        list(right.shape[:-1]) == [*batch, depth]
        and left.dtype in _DTYPES
        and right.dtype in _DTYPES
        and left.numel() * right.shape[-1] >= _WORTH_COMPILING
        and depth <= (LONGEST_LINE if min(rows, right.shape[-1]) >= NARROWEST_IN_DIGITS else PIECE)
        and backends.resolve(left.device) == "triton"
        and backends.load(__name__, left.device).is_supported(left.device)
    )


def fused(left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype, affine: Affine) -> torch.Tensor:
    """On a GPU, with no FP64 copy of a factor. The result is rounded as `grid.narrow` does it."""
    return backends.load(__name__, left.device).product(left, right, dtype, affine)
