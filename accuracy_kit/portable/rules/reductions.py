"""Sums and means."""

from collections.abc import Sequence

import torch

from accuracy_kit.portable.rules.registry import aten, result_dtype, rule
from accuracy_kit_kernels import grid
from accuracy_kit_kernels.grid import narrow


def _total(x: torch.Tensor, dims: Sequence[int] | None, keepdim: bool) -> tuple[torch.Tensor, int]:
    """The FP64 sums, and the number of terms in each."""
    reduced = sorted({dim % x.ndim for dim in dims} if dims and x.ndim else range(x.ndim))
    kept = [dim for dim in range(x.ndim) if dim not in reduced]
    shape = [1 if dim in reduced else size for dim, size in enumerate(x.shape) if keepdim or dim in kept]
    if len(reduced) == 1:
        return grid.total(x, reduced[0]).reshape(shape), x.shape[reduced[0]]
    terms = x.permute(kept + reduced).unsqueeze(-1).flatten(len(kept))
    return grid.total(terms, -1).reshape(shape), terms.shape[-1]


@rule(aten.sum.default, aten.sum.dim_IntList)
def total(
    x: torch.Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    target = dtype or x.dtype
    if not target.is_floating_point and not target.is_complex:
        return aten.sum.dim_IntList(x, dims, keepdim, dtype=dtype)
    return narrow(_total(x.to(result_dtype("sum", target)), dims, keepdim)[0], target)


@rule(aten.mean.default, aten.mean.dim)
def mean(
    x: torch.Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    target = result_dtype("mean", dtype or x.dtype)
    sums, count = _total(x.to(target), dims, keepdim)
    return narrow(sums * (1 / count if count else torch.nan), target)
