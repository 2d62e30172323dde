"""Operators that torch takes apart before any rule sees them, differently by device or version."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from accuracy_kit.portable.dtensors import any_attention
from accuracy_kit.portable.linear import linear
from accuracy_kit.portable.recurrent import RECURRENT
from accuracy_kit.portable.rules.norms import require_normalized_shape
from accuracy_kit.portable.rules.reductions import running_product
from accuracy_kit.portable.rules.registry import Optional, aten, require

_SUM, _MEAN, _MAX = range(3)


def dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    if not 0 <= p <= 1:
        raise RuntimeError(f"a dropout probability must be between 0 and 1, but got {p}")
    return torch.native_dropout(x, p, True)[0] if train and p and x.numel() else x


def rms_norm(x: torch.Tensor, shape: Sequence[int], weight: Optional = None, eps: float | None = None) -> torch.Tensor:
    require_normalized_shape(x, shape, weight)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean_square = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    result = wide * (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (result if weight is None else result * weight).to(x.dtype)


def weight_norm(direction: torch.Tensor, length: torch.Tensor, dim: int = 0) -> torch.Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def batch_norm(x: torch.Tensor, weight: Optional, bias: Optional, *settings: Any) -> torch.Tensor:
    """Never cuDNN's. The last setting says whether that is enabled."""
    if x.numel():
        return torch.native_batch_norm(x, weight, bias, *settings[:-1])[0]
    # An empty batch leaves the statistics alone, and gives the parameters gradients of zero.
    result = x.clone() if weight is None else x * weight[0]
    return result if bias is None else result + bias[0]


def instance_norm(
    x: torch.Tensor, weight: Optional, bias: Optional, mean: Optional, variance: Optional, *settings: Any
) -> torch.Tensor:
    """A batch norm with a channel for each sample's channel. The running statistics move by the samples' mean."""
    wide = torch.promote_types(x.dtype, torch.float32)
    repeated = [None if item is None else item.to(wide).repeat(len(x)) for item in (weight, bias, mean, variance)]
    result = batch_norm(x.reshape(1, x.shape[:2].numel(), *x.shape[2:]), *repeated, *settings)
    is_training = settings[0]
    for running, of_samples in zip((mean, variance), repeated[2:], strict=True):
        if is_training and x.numel() and running is not None and of_samples is not None:
            running.detach().copy_(of_samples.view(len(x), -1).mean(0))
    return result.reshape(x.shape)


def max_pool1d(x: torch.Tensor, *settings: Any) -> torch.Tensor:
    """Without gradients, torch's CPU runs a kernel here that no rule would see."""
    return torch.max_pool1d_with_indices(x, *settings)[0]


def cumulative_product(x: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Differentiate the rule's own steps, since torch has several derivatives to choose from."""
    target = dtype or x.dtype
    if x.requires_grad and torch.is_grad_enabled() and (target.is_floating_point or target.is_complex):
        x = x.to(target, copy=True)
        return running_product(x, dim).to(target)
    with torch._C._AutoDispatchBelowAutograd():
        return torch.cumprod(x, dim, dtype=dtype)


def embedding_bag(
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    scales_by_frequency: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    weights: Optional = None,
    has_last_offset: bool = False,
    padding_index: int | None = None,
) -> tuple[torch.Tensor, ...]:
    """What torch keeps for its backward differs by device.

    Return the bags, the bag of each index, and the bags' sizes, twice: torch's callers read only the first.
    """
    require(table.ndim == 2 and offsets.ndim == 1, "embedding bags need a matrix and a vector of offsets")
    require(weights is None or (mode == _SUM and weights.dtype == table.dtype), "weights need sums, and their dtype")
    count, offsets, indices = len(offsets) - has_last_offset, offsets.long().contiguous(), indices.flatten()
    is_ordered = (offsets[:1] == 0).all() & (offsets[:-1] <= offsets[1:]).all() & (offsets <= len(indices)).all()
    require(count >= 0 and is_ordered, f"the offsets of embedding bags must rise from 0 to at most {len(indices)}")
    bags = torch.searchsorted(offsets, torch.arange(len(indices), device=indices.device), right=True) - 1
    is_used = (bags >= 0) & (bags < count)
    if padding_index is not None:
        require(-len(table) <= padding_index < len(table), f"a table of {len(table)} has no row {padding_index}")
        is_used &= indices != padding_index % len(table)
    used = is_used.nonzero()[:, 0]
    bags = bags[used]
    sizes = bags.new_zeros(count).index_add(0, bags, torch.ones_like(bags))
    rows = functional.embedding(indices[used], table, scale_grad_by_freq=scales_by_frequency, sparse=is_sparse)
    rows = rows.to(torch.promote_types(table.dtype, torch.float32))
    if weights is not None:
        rows = rows * weights.flatten()[used, None].to(rows.dtype)
    if mode == _MAX:
        result = _largest(rows, bags, count)
    else:
        result = rows.new_zeros(count, rows.shape[1]).index_add(0, bags, rows)
    if mode == _MEAN:
        result = result / sizes.clamp(min=1)[:, None].to(rows.dtype)
    return result.to(table.dtype), bags, sizes, sizes.clone()


def _largest(rows: torch.Tensor, bags: torch.Tensor, count: int) -> torch.Tensor:
    """The first of equal values, or the first NaN, gets the whole gradient. An empty bag takes a row of zeros."""
    values, places, shape = rows.detach(), bags[:, None].expand_as(rows), (count, rows.shape[1])
    peaks = values.new_zeros(shape).scatter_reduce(0, places, values, "amax", include_self=False)
    is_peak = (values == peaks[bags]) | values.isnan()
    candidates = torch.arange(len(rows), device=rows.device)[:, None].expand_as(rows).masked_fill(~is_peak, len(rows))
    first = bags.new_full(shape, len(rows)).scatter_reduce(0, places, candidates, "amin")
    return functional.pad(rows, [0, 0, 0, 1]).gather(0, first)


def linear_interpolation(x: torch.Tensor, *settings: Any) -> torch.Tensor:
    """Stand in for what `functional.interpolate` calls on a GPU under deterministic algorithms."""
    return (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)[x.ndim - 3].vec(x, *settings)


def replication_padding(x: torch.Tensor, margins: Sequence[int]) -> torch.Tensor:
    """Stand in for what `functional.pad` calls there."""
    return aten.pad(x, margins, "replicate")


COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.linear.default: linear,
    aten.dropout.default: dropout,
    aten.rms_norm.default: rms_norm,
    aten._weight_norm.default: weight_norm,
    aten.scaled_dot_product_attention.default: any_attention,
    aten.batch_norm.default: batch_norm,
    aten.instance_norm.default: instance_norm,
    aten.max_pool1d.default: max_pool1d,
    aten.cumprod.default: cumulative_product,
    aten.embedding_bag.default: embedding_bag,
    aten.embedding_bag.padding_idx: embedding_bag,
    **RECURRENT,
}
