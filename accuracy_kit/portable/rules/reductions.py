"""Sums, what is built on them, and the cumulative product."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from accuracy_kit.portable.rules.pointwise import power, square
from accuracy_kit.portable.rules.registry import RULES, aten, is_integral, result_dtype, rule
from accuracy_kit_kernels import grid, pointwise, sum_squares
from accuracy_kit_kernels.grid import narrow
from accuracy_kit_kernels.pointwise import Value, elementary

Dims = Sequence[int] | None


def _total(x: torch.Tensor, dims: Dims, keepdim: bool) -> tuple[torch.Tensor, int]:
    """Return the FP64 sums, and the number of terms in each."""
    if any(not -max(x.ndim, 1) <= dim < max(x.ndim, 1) for dim in dims or ()):
        raise IndexError(f"a tensor of shape {list(x.shape)} has no dimensions {dims}")
    reduced = sorted({dim % x.ndim for dim in dims} if dims and x.ndim else range(x.ndim))
    kept = [dim for dim in range(x.ndim) if dim not in reduced]
    shape = [1 if dim in reduced else size for dim, size in enumerate(x.shape) if keepdim or dim in kept]
    if reduced and reduced[-1] - reduced[0] == len(reduced) - 1:
        terms = x.flatten(reduced[0], reduced[-1])
        return grid.total(terms, reduced[0]).reshape(shape), terms.shape[reduced[0]]
    terms = x.permute(kept + reduced).unsqueeze(-1).flatten(len(kept))
    return grid.total(terms, -1).reshape(shape), terms.shape[-1]


def _sum_dtype(operator: str, dtype: torch.dtype) -> torch.dtype:
    """Scripts add up their metrics in FP64. They get the grid's 40 bits."""
    return dtype if dtype == torch.float64 else result_dtype(operator, dtype)


@rule(aten.sum.default, aten.sum.dim_IntList)
def total(
    x: torch.Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    target = dtype or x.dtype
    if not target.is_floating_point and not target.is_complex:
        return aten.sum.dim_IntList(x, dims, keepdim, dtype=dtype)
    return narrow(_total(x.to(_sum_dtype("sum", target)), dims, keepdim)[0], target)


@rule(aten.nansum.default)
def total_of_numbers(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return total(x.masked_fill(x.isnan(), 0), *args, **kwargs)


@rule(aten.mean.default, aten.mean.dim)
def mean(
    x: torch.Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    if is_integral([x]) and dtype is None:
        return x.mean()  # for torch's refusal
    target = _sum_dtype("mean", dtype or x.dtype)
    sums, count = _total(x.to(target), dims, keepdim)
    return narrow(sums * (1 / count if count else torch.nan), target)


def running_total(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Add up in FP64. Whole steps of the grid add as integers, in whatever order a device likes."""
    bits = min(grid.SUM_BITS, 62 - x.shape[dim].bit_length())
    snapped, step = grid.snap(x, dim, bits), grid.scales(x, dim) * 2.0 ** (1 - bits)
    steps = (snapped / step).nan_to_num_(0.0, 0.0, 0.0).long().cumsum(dim)
    return steps * step + snapped.where(~snapped.isfinite(), 0.0).cumsum(dim) + 0.0


@rule(aten.cumsum.default)
def cumulative_sum(x: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    x = x.to(dtype or x.dtype)
    if is_integral([x]):
        return x.cumsum(dim, dtype=dtype)
    return narrow(running_total(torch.atleast_1d(x), dim), result_dtype("cumsum", x.dtype)).view(x.shape)


def running_product(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Multiply in FP64. Each round doubles how many factors a product covers, so the length alone decides the order."""
    products, covered = torch.atleast_1d(x).to(torch.promote_types(x.dtype, torch.float64)).movedim(dim, 0), 1
    while covered < len(products):
        products = torch.cat([products[:covered], products[covered:] * products[:-covered]])
        covered *= 2
    return products.movedim(0, dim).contiguous().view(x.shape)


@rule(aten.cumprod.default)
def cumulative_product(x: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    x = x.to(dtype or x.dtype)
    if is_integral([x]):
        return x.cumprod(dim, dtype=dtype)
    dtype = result_dtype("cumprod", x.dtype)
    return narrow(running_product(x, dim), dtype)


def squared_distance(x: Value, total: Value, share: Value) -> Value:
    return (x - total * share) * (x - total * share)


@rule(aten.var.correction)
def variance(x: torch.Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return narrow(_variance(x, dims, correction, keepdim), x.dtype)


@rule(aten.std.correction)
def deviation(x: torch.Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return pointwise.compute(elementary.sqrt, [_variance(x, dims, correction, keepdim)], x.dtype)


def _with_mean(spread: Any, x: torch.Tensor, dims: Dims = None, **options: Any) -> Any:
    return spread(x, dims, **options), mean(x, dims, options.get("keepdim", False))


rule(aten.var_mean.correction)(partial(_with_mean, variance))
rule(aten.std_mean.correction)(partial(_with_mean, deviation))


def _variance(x: torch.Tensor, dims: Dims, correction: float | None, keepdim: bool) -> torch.Tensor:
    sums, count = _total(x.to(result_dtype("var", x.dtype)), dims, True)
    squares = pointwise.compute(squared_distance, [x, sums, 1 / max(count, 1)], torch.float64)
    freedom = count - (1 if correction is None else correction)
    return _total(squares, dims, keepdim)[0] * (1 / freedom if freedom > 0 else math.inf)


def _shifted_exp(x: Value, shift: Value) -> Value:
    return elementary.exp(x - shift)


def _shifted_log(x: Value, shift: Value) -> Value:
    return elementary.log(x) + shift


@rule(aten.logsumexp.default)
def log_sum_exp(x: torch.Tensor, dims: Sequence[int], keepdim: bool = False) -> torch.Tensor:
    dtype = result_dtype("logsumexp", x.dtype)
    shift = x.to(dtype).amax(list(dims), keepdim=True).nan_to_num_(0.0, 0.0, 0.0) if x.numel() else x.new_zeros(())
    sums = _total(pointwise.compute(_shifted_exp, [x, shift], torch.float64), dims, keepdim)[0]
    return pointwise.compute(_shifted_log, [sums, shift.reshape(sums.shape) if x.numel() else 0.0], dtype)


@rule(aten.linalg_vector_norm.default)
def vector_norm(
    x: torch.Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The 2-norm of a whole tensor is the reproducible norm."""
    if order == 2 and (dtype or x.dtype) == torch.float64 and x.is_floating_point():
        return power(total(power(x.double(), 2), dims, keepdim), 0.5)
    x = x.to(result_dtype("norm", dtype or x.dtype))
    if order == 2 and not dims:
        norm = sum_squares.root(sum_squares.sum_squares([x]))
        return narrow(norm, x.dtype).reshape([1] * x.ndim if keepdim else [])
    if order == 2:
        sums = _total(pointwise.compute(square, [x], torch.float64), dims, keepdim)[0]
        return pointwise.compute(elementary.sqrt, [sums], x.dtype)
    if math.isinf(order):
        return RULES[aten.amax.default if order > 0 else aten.amin.default](x.abs(), dims or [], keepdim)
    if order in (0, 1):
        return total(x.abs() if order else x != 0, dims, keepdim, dtype=x.dtype)
    sums = _total(pointwise.compute(elementary.power, [x.abs(), order], torch.float64), dims, keepdim)[0]
    return pointwise.compute(elementary.power, [sums, 1 / order], x.dtype)


@rule(aten._foreach_norm.Scalar)
def norm_of_each(tensors: Sequence[torch.Tensor], order: float = 2, dtype: torch.dtype | None = None) -> Any:
    """Clipping takes hundreds of norms, and one by one their launches would outlast them."""
    first = tensors[0]
    are_alike = all(item.dtype == (dtype or first.dtype) and item.device == first.device for item in tensors)
    if order == 2 and are_alike and first.dtype in sum_squares.DTYPES:
        return list(narrow(sum_squares.roots(tensors), first.dtype).unbind())
    return [vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


@rule(aten.norm.Scalar, aten.norm.ScalarOpt_dim)
def older_norm(x: torch.Tensor, order: float | None = 2, dims: Dims = None, keepdim: bool = False) -> torch.Tensor:
    """Distances and weight norm still call this one."""
    return vector_norm(x, 2 if order is None else order, dims, keepdim)
