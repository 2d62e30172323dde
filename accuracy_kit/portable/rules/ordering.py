"""Operators that compare elements. Devices differ on ties, on which zero is the greater, and on NaN's bits."""

import math
from functools import partial
from typing import Any

import torch

from accuracy_kit.portable.rules.registry import aten, formula, is_integral, operator_named, promoted, rule
from accuracy_kit_kernels import pointwise
from accuracy_kit_kernels.grid import narrow
from accuracy_kit_kernels.pointwise import Value
from accuracy_kit_kernels.pointwise.tracing import where

Bound = torch.Tensor | float | None


def settled(x: torch.Tensor) -> torch.Tensor:
    """Make all zeros alike, and all NaNs."""
    return narrow(x + 0.0, x.dtype) if x.is_floating_point() else x


@rule(aten.sort.default, aten.sort.stable)
def sort(
    x: torch.Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Among equal values the lower index comes first."""
    indices = settled(x).sort(dim=dim, descending=descending, stable=True).indices
    return x.gather(dim, indices), indices


@rule(aten.topk.default)
def top_k(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    if not x.ndim:
        return x.topk(k)
    indices = settled(x).sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k).contiguous()
    return x.gather(dim, indices), indices


def _extreme(operator: Any, *args: Any, **kwargs: Any) -> Any:
    result = operator(*args, **kwargs)
    return tuple(map(settled, result)) if isinstance(result, tuple) else settled(result)


for _operator in map(operator_named, ("amax", "amin", "aminmax", "max", "min", "max.dim", "min.dim")):
    rule(_operator)(partial(_extreme, _operator))


@formula(aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor, rounds=False)
def maximum(x: Value, other: Value) -> Value:
    return where(x < other, other, where(other.equals(other), x, other))


@formula(aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor, rounds=False)
def minimum(x: Value, other: Value) -> Value:
    return where(x > other, other, where(other.equals(other), x, other))


def _between(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


@rule(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: torch.Tensor, low: Bound = None, high: Bound = None) -> torch.Tensor:
    if is_integral([x, low, high]) or (low is None and high is None):
        return aten.clamp(x, low, high)
    operands = [x, -math.inf if low is None else low, math.inf if high is None else high]
    return pointwise.compute(_between, operands, promoted(operands))


@rule(aten.allclose.default)
def all_close(
    x: torch.Tensor, y: torch.Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    x, y = x.double(), y.double()
    distance = (x - y).abs()
    is_close = (x == y) | (distance.isfinite() & (distance <= y.abs() * rtol + atol))
    return bool((is_close | (x.isnan() & y.isnan() & equal_nan)).all())
