"""Batch norm, group norm and layer norm. RMS norm is among the composites.

The first two see their input as rows, each of which has one weight and one bias. Statistics are FP64 in the forward,
and are kept in FP32 for the backward, whatever the input's dtype.
"""

import math
from collections.abc import Sequence

import torch

from accuracy_kit.portable.rules.planes import laid_out_as
from accuracy_kit.portable.rules.reductions import squared_distance
from accuracy_kit.portable.rules.registry import Optional, Sizes, aten, float_dtype, require, result_dtype, rule
from accuracy_kit_kernels import grid, pointwise
from accuracy_kit_kernels.pointwise import Value, elementary


def _inverse_root(variance: Value, eps: Value) -> Value:
    return 1.0 / elementary.sqrt(variance + eps)


def _normalized(x: Value, mean: Value, gain: Value, bias: Value) -> Value:
    return (x - mean) * gain + bias


def _along(gradient: Value, x: Value, mean: Value, factor: Value) -> Value:
    return gradient * ((x - mean) * factor)


def _input_gradient(gradient: Value, x: Value, mean: Value, gain: Value, offset: Value, slope: Value) -> Value:
    return gradient * gain - (offset + (x - mean) * slope)


def _moments(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's mean and biased variance."""
    total, share = grid.total(rows, 1), 1 / max(rows.shape[1], 1)
    squares = grid.total(pointwise.compute(squared_distance, [rows, total, share], torch.float32), 1)
    return total * share, squares * share


def _factor(variance: torch.Tensor, eps: float) -> torch.Tensor:
    return pointwise.compute(_inverse_root, [variance, eps], torch.float64)


def _column(values: Optional, rows: torch.Tensor, default: float = 0.0) -> torch.Tensor:
    """Give each row its channel's value, in FP64."""
    if values is None:
        return rows.new_full((len(rows), 1), default, dtype=torch.float64)
    return values.double().reshape(-1, 1).repeat(len(rows) // max(values.numel(), 1), 1)


def _normalize(
    rows: torch.Tensor, mean: torch.Tensor, factor: torch.Tensor, weight: Optional, bias: Optional
) -> torch.Tensor:
    operands = [rows, mean, factor * _column(weight, rows, 1.0), _column(bias, rows)]
    return pointwise.compute(_normalized, operands, rows.dtype)


def _row_sums(
    gradient: torch.Tensor, rows: torch.Tensor, mean: torch.Tensor, factor: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's part in the gradients of its weight and its bias."""
    along = pointwise.compute(_along, [gradient, rows, mean, factor], torch.float32)
    return grid.total(along, 1), grid.total(gradient, 1)


def _of_parameters(sums: Sequence[torch.Tensor], weight: Optional, wanted: Sequence[bool]) -> list[Optional]:
    dtype = torch.float32 if weight is None else weight.dtype
    pairs = zip(sums, wanted[1:], strict=True)
    return [grid.narrow(values.flatten(), dtype) if is_wanted else None for values, is_wanted in pairs]


def _require_per_channel(name: str, x: torch.Tensor, *parameters: Optional) -> None:
    dtype = float_dtype(name, x)
    require(x.ndim > 1, f"{name} needs a batch and channels, but got the shape {list(x.shape)}")
    for item in (item for item in parameters if item is not None):
        require(
            item.numel() == x.shape[1] and item.dtype in (dtype, torch.float32),
            f"{name} of {dtype} {list(x.shape)} got a parameter or statistic of {item.dtype} {list(item.shape)}",
        )


def _by_channel(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(0, 1).flatten(1).contiguous()


def _by_sample(rows: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return laid_out_as(rows.view(x.shape[1], len(x), *x.shape[2:]).transpose(0, 1), x)


@rule(aten.native_batch_norm.default)
def batch_norm(
    x: torch.Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[torch.Tensor, ...]:
    _require_per_channel("batch norm", x, weight, bias, running_mean, running_variance)
    require((running_mean is None) == (running_variance is None), "batch norm needs both running statistics or neither")
    require(training or running_mean is not None, "batch norm needs running statistics outside training")
    rows = _by_channel(x)
    mean, variance = _moments(rows) if training else (_column(running_mean, rows), _column(running_variance, rows))
    if training and running_mean is not None and running_variance is not None:
        count = rows.shape[1]
        unbiased = variance * (count / (count - 1) if count > 1 else torch.nan)
        for running, seen in ((running_mean, mean), (running_variance, unbiased)):
            blend = running.double() * (1 - momentum) + seen.view(running.shape) * momentum
            running.copy_(grid.narrow(blend, running.dtype))
    factor = _factor(variance, eps)
    saved = (grid.narrow(statistic.flatten(), torch.float32) for statistic in (mean, factor))
    return _by_sample(_normalize(rows, mean, factor, weight, bias), x), *saved


@rule(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: Optional,
    running_mean: Optional,
    running_variance: Optional,
    saved_mean: Optional,
    saved_factor: Optional,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Optional, ...]:
    dtype, upstream, rows = float_dtype("batch norm", x), _by_channel(gradient), _by_channel(x)
    mean = _column(saved_mean if training else running_mean, rows)
    factor = _column(saved_factor, rows) if training else _factor(_column(running_variance, rows), eps)
    along, total = _row_sums(upstream, rows, mean, factor)
    gain, of_x = factor * _column(weight, rows, 1.0), None
    if wanted[0] and training:
        share = gain * (1 / max(rows.shape[1], 1))
        operands = [upstream, rows, mean, gain, total * share, along * share * factor]
        of_x = _by_sample(pointwise.compute(_input_gradient, operands, dtype), x)
    elif wanted[0]:
        of_x = _by_sample(grid.narrow(upstream * gain, dtype), x)
    return of_x, *_of_parameters([along, total], weight, wanted)


@rule(aten.native_group_norm.default)
def group_norm(
    x: torch.Tensor, weight: Optional, bias: Optional, batch: int, channels: int, length: int, groups: int, eps: float
) -> tuple[torch.Tensor, ...]:
    """Channels never go last in its results: on a GPU, torch has moved them before the rule sees them."""
    _require_per_channel("group norm", x, weight, bias)
    rows, size = x.reshape(batch * channels, length).contiguous(), channels // groups
    mean, variance = _moments(rows.view(batch * groups, size * length))
    factor = _factor(variance, eps)
    result = _normalize(rows, _for_rows(mean, size), _for_rows(factor, size), weight, bias)
    saved = (grid.narrow(statistic.view(batch, groups), torch.float32) for statistic in (mean, factor))
    return result.view(x.shape), *saved


def _for_rows(of_groups: torch.Tensor, size: int) -> torch.Tensor:
    return of_groups.double().reshape(-1, 1).repeat(1, size).view(-1, 1)


@rule(aten.native_group_norm_backward.default)
def group_norm_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    mean: torch.Tensor,
    factor: torch.Tensor,
    weight: Optional,
    batch: int,
    channels: int,
    length: int,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Optional, ...]:
    dtype, size = float_dtype("group norm", x), channels // groups
    upstream, rows = (item.reshape(batch * channels, length).contiguous() for item in (gradient, x))
    mean, factor = _for_rows(mean, size), _for_rows(factor, size)
    sums, of_x = _row_sums(upstream, rows, mean, factor), None
    if wanted[0]:
        gain, share = factor * _column(weight, rows, 1.0), 1 / max(size * length, 1)
        along, total = (_for_rows(grid.total((part * gain).view(batch * groups, size), 1), size) for part in sums)
        operands = [upstream, rows, mean, gain, total * share, along * share * factor]
        of_x = pointwise.compute(_input_gradient, operands, dtype).view(x.shape)
    return of_x, *_of_parameters([grid.total(part.view(batch, channels), 0) for part in sums], weight, wanted)


def require_normalized_shape(x: torch.Tensor, shape: Sizes, *parameters: Optional) -> None:
    for found in (x.shape[x.ndim - len(shape) :], *(item.shape for item in parameters if item is not None)):
        if list(found) != list(shape):
            raise RuntimeError(f"a norm over {list(shape)} got an input or a parameter of shape {list(found)}")


def _rows(x: torch.Tensor, shape: Sizes) -> torch.Tensor:
    return x.reshape(x.shape[: x.ndim - len(shape)].numel(), math.prod(shape))


def _statistics(total: Value, squares: Value, share: Value, eps: Value) -> tuple[Value, ...]:
    """Twice: in FP64 for the forward, and rounded for the backward."""
    return (total * share, _inverse_root(squares * share, eps)) * 2


def _layer_normalized(x: Value, mean: Value, factor: Value, weight: Value, bias: Value) -> Value:
    return (x - mean) * factor * weight + bias


@rule(aten.native_layer_norm.default)
def layer_norm(x: torch.Tensor, shape: Sizes, weight: Optional, bias: Optional, eps: float) -> tuple[torch.Tensor, ...]:
    require_normalized_shape(x, shape, weight, bias)
    dtype, rows = result_dtype("layer_norm", x.dtype), _rows(x, shape).contiguous()
    total, share = grid.total(rows, 1), 1 / max(rows.shape[1], 1)
    squares = grid.total(pointwise.compute(squared_distance, [rows, total, share], torch.float32), 1)
    dtypes = [torch.float64] * 2 + [torch.float32] * 2
    mean, factor, *saved = pointwise.compute_all(_statistics, [total, squares, share, eps], dtypes)
    affine = [1.0 if weight is None else weight.flatten(), 0.0 if bias is None else bias.flatten()]
    result = pointwise.compute(_layer_normalized, [rows, mean, factor, *affine], dtype)
    kept = (*x.shape[: x.ndim - len(shape)], *[1] * len(shape))
    return result.view(x.shape), *(statistic.view(kept) for statistic in saved)


def _terms(gradient: Value, x: Value, mean: Value, factor: Value, weight: Value) -> tuple[Value, ...]:
    along = _along(gradient, x, mean, factor)
    return gradient * weight, along * weight, along


def _layer_input_gradient(weighted: Value, x: Value, mean: Value, factor: Value, *sums: Value) -> Value:
    total, along, share = sums
    return (weighted - (total + (x - mean) * factor * along) * share) * factor


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    shape: Sizes,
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
    share = 1 / max(upstream.shape[1], 1)
    sums: list[pointwise.Operand] = [grid.total(weighted, 1), grid.total(weighted_along, 1), share]
    of_x = (
        pointwise.compute(_layer_input_gradient, [weighted, *inputs, *sums], x.dtype).view(x.shape)
        if wanted[0]
        else None
    )
    return of_x, *(
        grid.narrow(grid.total(terms, 0), parameter.dtype).view(shape) if is_wanted and parameter is not None else None
        for terms, parameter, is_wanted in zip((along, upstream), (weight, bias), wanted[1:], strict=True)
    )
