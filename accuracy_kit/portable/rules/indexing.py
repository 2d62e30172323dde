"""Writes and sums at indices that may repeat. The last write wins, and sums are exact on a grid."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from accuracy_kit.portable import exact
from accuracy_kit.portable.rules.arithmetic import multiply
from accuracy_kit.portable.rules.ordering import settled
from accuracy_kit.portable.rules.registry import aten, is_integral, result_dtype, rule, unsupported
from accuracy_kit_kernels.grid import narrow

Indices = Sequence[torch.Tensor | None]


def _add_at(base: torch.Tensor, places: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """`base[places[i]] += terms[i]` for a contiguous `base`, in place."""
    if is_integral([base]):
        return base.index_add_(0, places, terms)
    dtype = result_dtype("a sum at indices", base.dtype)
    if base.is_cuda:  # `unique` would wait for the GPU, so every use of a place writes its sum
        touched, groups = places, torch.searchsorted(places.sort().values, places.contiguous())
        sums = exact.grouped_total(terms, groups, len(places))[groups]
    else:
        touched, groups = places.unique(return_inverse=True)
        sums = exact.grouped_total(terms, groups, len(touched))
    return base.index_copy_(0, touched, narrow(sums.add_(base.index_select(0, touched)), dtype))


def _reduce_at(
    reduce: str, include_self: bool, base: torch.Tensor, places: torch.Tensor, terms: torch.Tensor
) -> torch.Tensor:
    touched, groups, counts = places.unique(return_inverse=True, return_counts=True)
    own = base[touched]
    if reduce in ("amax", "amin"):
        results = settled(own.scatter_reduce_(0, groups, terms, reduce, include_self=include_self))
    elif reduce in ("sum", "mean"):
        dtype = result_dtype("scatter_reduce", base.dtype)
        sums = exact.grouped_total(terms, groups, len(touched)) + (own if include_self else 0.0)
        results = narrow(sums if reduce == "sum" else sums / (counts + include_self), dtype)
    else:
        raise unsupported(f"scatter_reduce with {reduce!r} on floats", "Use sum, mean, amax or amin")
    return base.index_copy_(0, touched, results)


def _write_at(base: torch.Tensor, places: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    touched, groups = places.unique(return_inverse=True)
    uses = torch.arange(len(places), device=places.device)
    return base.index_copy_(0, touched, values[torch.zeros_like(touched).scatter_reduce_(0, groups, uses, "amax")])


def _require_same_dtype(x: torch.Tensor, source: torch.Tensor) -> None:
    if source.dtype != x.dtype:
        raise RuntimeError(f"the source must have the target's dtype {x.dtype}, but has {source.dtype}")


def _along(combine: Any, x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    _require_same_dtype(x, source)
    base, rows = (torch.atleast_1d(item).movedim(dim, 0) for item in (x, source))
    if rows.shape != (index.numel(), *base.shape[1:]):
        raise RuntimeError(f"a source {list(source.shape)} and {index.numel()} indices do not fit {list(x.shape)}")
    result = combine(base.clone(memory_format=torch.contiguous_format), index.reshape(-1).long(), rows)
    return torch.empty_like(x).copy_(result.movedim(0, dim).view(x.shape) if not x.ndim else result.movedim(0, dim))


rule(aten.index_copy.default)(partial(_along, _write_at))


@rule(aten.index_add.default)
def index_add(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, *, alpha: float = 1) -> Any:
    return _along(_add_at, x, dim, index, source if alpha == 1 else multiply(source, alpha))


def _at_elements(combine: Any, x: torch.Tensor, select: Any, values: torch.Tensor) -> torch.Tensor:
    """`select` picks from a tensor of x's shape the elements that the values go to."""
    places = torch.zeros((), dtype=torch.int64, device=x.device)
    for dim, size in enumerate(x.shape):
        steps = torch.arange(size, device=x.device) * math.prod(x.shape[dim + 1 :])
        places = places + select(steps.view(-1, *[1] * (x.ndim - dim - 1)).expand(x.shape))
    values = values[(0,) * max(values.ndim - places.ndim, 0)].to(x.device).expand(places.shape)
    result = x.clone(memory_format=torch.contiguous_format)
    combine(result.view(-1), places.reshape(-1), values.reshape(-1))
    return result if x.is_contiguous() else torch.empty_like(x).copy_(result)


@rule(aten.index_put.default)
def index_put(x: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool = False) -> torch.Tensor:
    cannot_clash = values.numel() == 1 or all(index is None or index.dtype == torch.bool for index in indices)
    if is_integral([x]) if accumulate else cannot_clash:
        return aten.index_put.default(x, indices, values, accumulate)
    _require_same_dtype(x, values)
    combine = _add_at if accumulate else _write_at
    rows = indices[0]
    if len(indices) == 1 and rows is not None and rows.dtype in (torch.int64, torch.int32):
        rows, shape = rows.to(x.device), (*rows.shape, *x.shape[1:])
        values = values[(0,) * max(values.ndim - len(shape), 0)].to(x.device).expand(shape)
        return _along(combine, x, 0, rows.where(rows >= 0, rows + len(x)), values.reshape(rows.numel(), *x.shape[1:]))
    return _at_elements(combine, x, lambda every: aten.index.Tensor(every, indices), values)


@rule(aten.scatter.src)
def scatter(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if not index.ndim or not index.numel():
        return x.scatter(dim, index, source)
    along = [-1 if axis == dim % index.ndim else 1 for axis in range(index.ndim)]
    uses = torch.arange(index.shape[dim], device=x.device).view(along).expand_as(index)
    last = torch.zeros_like(x, dtype=torch.int64).scatter_reduce_(dim, index, uses, "amax").gather(dim, index)
    return x.scatter(dim, index, source.gather(dim, last))


@rule(aten.scatter_add.default)
def scatter_add(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if is_integral([x]) or not index.numel():
        return x.scatter_add(dim, index, source)
    return _scattered(_add_at, x, dim, index, source)


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, reduce: str, *, include_self: bool = True
) -> torch.Tensor:
    if is_integral([x]) or not index.numel():
        return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)
    return _scattered(partial(_reduce_at, reduce, include_self), x, dim, index, source)


def _scattered(combine: Any, x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    _require_same_dtype(x, source)
    used = source[tuple(map(slice, index.shape))]
    return _at_elements(combine, x, lambda every: every.gather(dim, index), used)


@rule(aten.embedding_dense_backward.default)
def embedding_backward(
    gradient: torch.Tensor, indices: torch.Tensor, rows: int, padding_index: int, scales_by_frequency: bool
) -> torch.Tensor:
    if scales_by_frequency:
        raise unsupported("an embedding with scale_grad_by_freq", "Turn that off")
    width = gradient.shape[-1]
    terms = gradient.reshape(indices.numel(), width)
    result = _add_at(gradient.new_zeros(rows, width), indices.reshape(-1).long(), terms)
    if padding_index >= 0:
        result[padding_index] = 0
    return result
