"""Operators that torch takes apart before any rule sees them, differently by device or version."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accuracy_kit.portable.bags import embedding_bag
from accuracy_kit.portable.dtensors import any_attention
from accuracy_kit.portable.recurrent import RECURRENT
from accuracy_kit.portable.rules.norms import require_normalized_shape
from accuracy_kit.portable.rules.registry import aten
from accuracy_kit.portable.rules.running_product import running_product

Optional = torch.Tensor | None


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Always one product over all rows, with the bias added before the rounding."""
    if weight.ndim != 2 or not x.ndim or (bias is not None and bias.ndim > 1):
        return x @ weight.t() if bias is None else x @ weight.t() + bias
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    result = torch.mm(rows, weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return aten._unsafe_view(result, (*x.shape[:-1], len(weight)))


def dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    if not 0 <= p <= 1:
        raise RuntimeError(f"a dropout probability must be between 0 and 1, but got {p}")
    return torch.native_dropout(x, p, True)[0] if train and p and x.numel() else x


def rms_norm(
    x: torch.Tensor, shape: Sequence[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> torch.Tensor:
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
