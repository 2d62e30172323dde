"""Operators that choose among elements, where devices break ties differently."""

from typing import Any

import torch

from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable.rules.registry import aten, in_place, rule
from accuracy_kit_kernels.grid import narrow


@rule(aten.topk.default)
def top_k(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Among equal values the lower index comes first."""
    # A radix sort would tell the zeros apart, and NaNs by their sign.
    keys = narrow(x + 0.0, x.dtype) if x.is_floating_point() else x
    indices = keys.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k).contiguous()
    return x.gather(dim, indices), indices


@rule(aten.scatter.src)
def scatter(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Where an index repeats, its last use wins."""
    along = [-1 if axis == dim % index.ndim else 1 for axis in range(index.ndim)]
    uses = torch.arange(index.shape[dim], device=x.device).view(along).expand_as(index)
    last = torch.zeros_like(x, dtype=torch.int64).scatter_reduce_(dim, index, uses, "amax").gather(dim, index)
    return x.scatter(dim, index, source.gather(dim, last))


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step)
def whole_numbers(*bounds: float, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    if any(bound != int(bound) for bound in bounds):
        raise PortabilityError(f"arange{bounds} has no portable rule. Make a range of whole numbers and scale it.")
    if dtype is None and any(isinstance(bound, float) for bound in bounds):
        dtype = torch.get_default_dtype()
    return torch.arange(*map(int, bounds), **options).to(dtype or torch.int64)


in_place(aten.scatter_.src, scatter)
