"""Losses. Each element's is worked out in FP64 and rounded to FP32, and those are added on the grid."""

from functools import partial
from typing import Any

import torch

from accuracy_kit.portable.rules.registry import Optional, aten, operator_named, promoted, require, result_dtype, rule
from accuracy_kit_kernels import grid, pointwise
from accuracy_kit_kernels.grid import narrow
from accuracy_kit_kernels.pointwise import Formula, Value
from accuracy_kit_kernels.pointwise.elementary import at_least, at_most, log, log1p, softplus
from accuracy_kit_kernels.pointwise.tracing import where

_NONE, _MEAN = 0, 1


def _reduced(loss: Formula, operands: list[Any], reduction: int) -> torch.Tensor:
    dtype = result_dtype("the loss", promoted(operands))
    losses = pointwise.compute(loss, operands, dtype if reduction == _NONE else torch.float32)
    if reduction == _NONE:
        return losses
    total = grid.total(losses.reshape(-1), 0)[0]
    return narrow(total / torch.full_like(total, losses.numel()) if reduction == _MEAN else total, dtype)


def _gradient(slope: Formula, gradient: torch.Tensor, operands: list[Any], reduction: int) -> torch.Tensor:
    share = 1 / max(operands[0].numel(), 1) if reduction == _MEAN else 1.0
    return pointwise.compute(slope, [*operands, gradient, share], operands[0].dtype)


def _huber(x: Value, target: Value, delta: Value) -> Value:
    distance = abs(x - target)
    return where(distance < delta, distance * distance * 0.5, (distance - delta * 0.5) * delta)


def _huber_slope(x: Value, target: Value, delta: Value, gradient: Value, share: Value) -> Value:
    return at_most(at_least(x - target, -delta), delta) * (gradient * share)


def _smooth_l1(x: Value, target: Value, beta: Value) -> Value:
    return where(beta > 0.0, _huber(x, target, beta) / beta, abs(x - target))


def _smooth_l1_slope(x: Value, target: Value, beta: Value, gradient: Value, share: Value) -> Value:
    return at_most(at_least((x - target) / beta, -1.0), 1.0) * (gradient * share)


_DISTANCES: dict[str, tuple[Formula, Formula]] = {
    "mse_loss": (lambda x, y: (x - y) * (x - y), lambda x, y, gradient, share: (x - y) * (gradient * share * 2.0)),
    "huber_loss": (_huber, _huber_slope),
    "smooth_l1_loss": (_smooth_l1, _smooth_l1_slope),
}


def _distance(name: str, x: torch.Tensor, target: torch.Tensor, reduction: int = _MEAN, width: float = 1) -> Any:
    if width < 0:
        raise RuntimeError(f"{name} needs a width that is not negative, but got {width}")
    return _reduced(_DISTANCES[name][0], [x, target] if name == "mse_loss" else [x, target, width], reduction)


def _distance_backward(name: str, gradient: torch.Tensor, x: Any, target: Any, reduction: int, *width: float) -> Any:
    return _gradient(_DISTANCES[name][1], gradient, [x, target, *width], reduction)


for _name in _DISTANCES:
    rule(operator_named(_name))(partial(_distance, _name))
    rule(operator_named(f"{_name}_backward"))(partial(_distance_backward, _name))


def _binary(p: Value, target: Value, weight: Value) -> Value:
    return ((target - 1.0) * at_least(log1p(-p), -100.0) - target * at_least(log(p), -100.0)) * weight


def _binary_slope(p: Value, target: Value, weight: Value, gradient: Value, share: Value) -> Value:
    return (p - target) / at_least((1.0 - p) * p, 1e-12) * weight * (gradient * share)


def _binary_of_logits(x: Value, target: Value, weight: Value, positive_weight: Value) -> Value:
    return ((1.0 - target) * softplus(x) + target * positive_weight * softplus(-x)) * weight


def _or_one(weight: Optional) -> torch.Tensor | float:
    return 1.0 if weight is None else weight


@rule(aten.binary_cross_entropy.default)
def binary(p: torch.Tensor, target: torch.Tensor, weight: Optional = None, reduction: int = _MEAN) -> torch.Tensor:
    for item in (p, target):
        require(not ((item < 0) | (item > 1)).any(), "binary cross-entropy needs inputs and targets between 0 and 1")
    return _reduced(_binary, [p, target, _or_one(weight)], reduction)


@rule(aten.binary_cross_entropy_backward.default)
def binary_backward(
    gradient: torch.Tensor, p: torch.Tensor, target: torch.Tensor, weight: Optional = None, reduction: int = _MEAN
) -> torch.Tensor:
    return _gradient(_binary_slope, gradient, [p, target, _or_one(weight)], reduction)


@rule(aten.binary_cross_entropy_with_logits.default)
def binary_of_logits(
    x: torch.Tensor, target: torch.Tensor, weight: Optional = None, positive: Optional = None, reduction: int = _MEAN
) -> torch.Tensor:
    return _reduced(_binary_of_logits, [x, target, _or_one(weight), _or_one(positive)], reduction)


def _weights(target: torch.Tensor, weight: Optional, ignore_index: int) -> torch.Tensor:
    """Each target's, in FP64."""
    counts = target != ignore_index
    return counts.double() if weight is None else weight.double()[(target * counts).long()] * counts


def _count(target: torch.Tensor, weight: Optional, ignore_index: int) -> torch.Tensor:
    if weight is None:
        return (target != ignore_index).sum().double()
    return grid.total(_weights(target, weight, ignore_index).reshape(-1), 0)[0]


def _likelihood(
    operator: Any, x: torch.Tensor, target: torch.Tensor, weight: Optional, reduction: int, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    # Without weights and a reduction, torch's kernel only selects and negates.
    losses, count = operator(x, target, None, _NONE, ignore_index)
    if weight is not None:
        if weight.shape != (x.shape[min(x.ndim - 1, 1)],):
            raise RuntimeError(f"class weights of shape {list(weight.shape)} do not fit an input {list(x.shape)}")
        losses = losses.double() * _weights(target, weight, ignore_index)
    if reduction == _NONE:
        return narrow(losses, x.dtype), count
    total, count = grid.total(losses.reshape(-1), 0)[0], _count(target, weight, ignore_index)
    return narrow(total / count if reduction == _MEAN else total, result_dtype("nll_loss", x.dtype)), count.to(x.dtype)


def _likelihood_backward(operator: Any, gradient: torch.Tensor, x: torch.Tensor, *rest: Any) -> torch.Tensor:
    target, weight, reduction, ignore_index, count = rest
    wide = gradient.double() if weight is None else gradient.double() * _weights(target, weight, ignore_index)
    if reduction == _MEAN:
        wide = wide / _count(target, weight, ignore_index)
    return operator(narrow(wide, x.dtype).expand(target.shape), x, target, None, _NONE, ignore_index, count)


for _name in ("nll_loss", "nll_loss2d"):
    _forward, _backward = operator_named(f"{_name}_forward"), operator_named(f"{_name}_backward")
    rule(_forward)(partial(_likelihood, _forward))
    rule(_backward)(partial(_likelihood_backward, _backward))
