"""Layer norm. RMS norm is among the composites."""

import math
from collections.abc import Sequence

import torch

from accuracy_kit.portable.rules.reductions import squared_distance
from accuracy_kit.portable.rules.registry import aten, result_dtype, rule
from accuracy_kit_kernels import grid, pointwise
from accuracy_kit_kernels.pointwise import Value, elementary

Optional = torch.Tensor | None


def require_normalized_shape(x: torch.Tensor, shape: Sequence[int], *parameters: Optional) -> None:
    for found in (x.shape[x.ndim - len(shape) :], *(item.shape for item in parameters if item is not None)):
        if list(found) != list(shape):
            raise RuntimeError(f"a norm over {list(shape)} got an input or a parameter of shape {list(found)}")


def _rows(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return x.reshape(x.shape[: x.ndim - len(shape)].numel(), math.prod(shape))


def _statistics(total: Value, squares: Value, share: Value, eps: Value) -> tuple[Value, ...]:
    """Twice: in FP64 for the forward, and rounded for the backward."""
    return (total * share, 1.0 / elementary.sqrt(squares * share + eps)) * 2


def _normalized(x: Value, mean: Value, factor: Value, weight: Value, bias: Value) -> Value:
    return (x - mean) * factor * weight + bias


@rule(aten.native_layer_norm.default)
def layer_norm(
    x: torch.Tensor, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> tuple[torch.Tensor, ...]:
    require_normalized_shape(x, shape, weight, bias)
    dtype, rows = result_dtype("layer_norm", x.dtype), _rows(x, shape).contiguous()
    total, share = grid.total(rows, 1), 1 / max(rows.shape[1], 1)
    squares = grid.total(pointwise.compute(squared_distance, [rows, total, share], torch.float32), 1)
    dtypes = [torch.float64] * 2 + [torch.float32] * 2
    mean, factor, *saved = pointwise.compute_all(_statistics, [total, squares, share, eps], dtypes)
    affine = [1.0 if weight is None else weight.flatten(), 0.0 if bias is None else bias.flatten()]
    result = pointwise.compute(_normalized, [rows, mean, factor, *affine], dtype)
    kept = (*x.shape[: x.ndim - len(shape)], *[1] * len(shape))
    return result.view(x.shape), *(statistic.view(kept) for statistic in saved)


def _terms(gradient: Value, x: Value, mean: Value, factor: Value, weight: Value) -> tuple[Value, ...]:
    along = gradient * ((x - mean) * factor)
    return gradient * weight, along * weight, along


def _input_gradient(weighted: Value, x: Value, mean: Value, factor: Value, *sums: Value) -> Value:
    total, along, share = sums
    return (weighted - (total + (x - mean) * factor * along) * share) * factor


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    shape: Sequence[int],
    mean: torch.Tensor,
    factor: torch.Tensor,
    weight: Optional,
    bias: Optional,
    wanted: Sequence[bool],
) -> tuple[Optional, ...]:
    upstream = _rows(gradient, shape).contiguous()
    inputs = [_rows(x, shape), mean.reshape(-1, 1), factor.reshape(-1, 1)]
    scale = 1.0 if weight is None else weight.flatten()
    weighted, weighted_along, along = pointwise.compute_all(_terms, [upstream, *inputs, scale], [torch.float32] * 3)
    sums: list[pointwise.Operand] = [
        grid.total(weighted, 1),
        grid.total(weighted_along, 1),
        1 / max(upstream.shape[1], 1),
    ]
    of_x = pointwise.compute(_input_gradient, [weighted, *inputs, *sums], x.dtype).view(x.shape) if wanted[0] else None
    return of_x, *(
        grid.narrow(grid.total(terms, 0), parameter.dtype).view(shape) if is_wanted and parameter is not None else None
        for terms, parameter, is_wanted in zip((along, upstream), (weight, bias), wanted[1:], strict=True)
    )
