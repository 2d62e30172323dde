"""Operators that torch takes apart before any rule sees them, differently by device or version."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accuracy_kit.portable.attention import attention
from accuracy_kit.portable.rules.norms import require_normalized_shape
from accuracy_kit.portable.rules.registry import aten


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


COMPOSITES: dict[Any, Callable[..., torch.Tensor]] = {
    aten.linear.default: linear,
    aten.dropout.default: dropout,
    aten.rms_norm.default: rms_norm,
    aten._weight_norm.default: weight_norm,
    aten.scaled_dot_product_attention.default: attention,
}
