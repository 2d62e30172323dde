"""Evenly spaced numbers, and counts over evenly spaced bins."""

import math
from typing import Any

import torch

from accuracy_kit.portable.rules.arithmetic import cast
from accuracy_kit.portable.rules.registry import aten, is_integral, rule


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(*bounds: float, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    dtype = dtype or (torch.int64 if is_integral(bounds) else torch.get_default_dtype())
    if not dtype.is_floating_point or all(bound == int(bound) for bound in bounds):
        return torch.arange(*map(int, bounds), **options).to(dtype)
    if len(bounds) == 1:
        bounds = (0, *bounds)
    start, end, step = (*bounds, 1)[:3]
    places = torch.arange(math.ceil((end - start) / step), **options).double()
    return cast(places * step + start, dtype=dtype)


@rule(aten.linspace.default)
def linspace(start: float, end: float, steps: int, *, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    """Count from the nearer end, so that both ends are met exactly."""
    places = torch.arange(steps, **options).double()
    step = (end - start) / max(steps - 1, 1)
    values = torch.where(places * 2 < steps, places * step + start, (places - (steps - 1)) * step + end)
    return cast(values, dtype=dtype or torch.get_default_dtype())


@rule(aten.histc.default)
def histogram(x: torch.Tensor, bins: int = 100, low: float = 0, high: float = 0) -> torch.Tensor:
    """Count integers and floats alike: mixtures of experts pass one or the other, by device."""
    values = x.double().flatten()
    if low == high and len(values):
        low, high = values.min().item(), values.max().item()
    if low == high:
        low, high = low - 1, high + 1
    places = (values - low) * bins / torch.full_like(values, high - low)
    places = places.clamp(max=bins - 1).where((values >= low) & (values <= high), bins).long()
    return places.new_zeros(bins + 1).scatter_add_(0, places, torch.ones_like(places))[:bins].to(x.dtype)
