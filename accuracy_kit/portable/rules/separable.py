"""Weighted sums of neighbours, one axis after another, which is what averaging and interpolation are.

Every step is one FP64 multiply or add, in an order that the shapes alone decide. The tables are made on the CPU.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from accuracy_kit.portable.rules.planes import laid_out_as, piece_elements
from accuracy_kit.portable.rules.registry import float_dtype
from accuracy_kit_kernels.grid import narrow


class Taps(NamedTuple):
    """Result i is the sum of `weights[t, i] * x[sources[t, i]]` over the taps t whose weight is not 0."""

    sources: torch.Tensor
    weights: torch.Tensor


class Axis(NamedTuple):
    """`taps(*arguments)` reads an axis of `size` elements. The tables are cached by these."""

    size: int
    taps: Callable[..., Taps]
    arguments: tuple[Any, ...]


def whole_numbers(count: int) -> torch.Tensor:
    return torch.arange(count, device="cpu")


def add_in_halves(terms: torch.Tensor, dim: int) -> torch.Tensor:
    """Sum along `dim` in a fixed order, overwriting the terms."""
    count = terms.shape[dim]
    while half := count // 2:
        count -= half
        terms.narrow(dim, 0, half).add_(terms.narrow(dim, count, half))
    return terms.select(dim, 0)


def resample(name: str, x: torch.Tensor, axes: Sequence[Axis], is_backward: bool = False) -> torch.Tensor:
    """Apply the taps to the last axes of `x`, or their transposes for the backward."""
    dtype, dims = float_dtype(name, x), len(axes)
    tables = [_table(axis, is_backward, x.device) for axis in axes]
    sizes, counts = x.shape[-dims:], [table.sources.shape[1] for table in tables]
    planes = x.reshape(-1, *sizes)
    result = x.new_empty(len(planes), *counts)
    largest = max(
        math.prod(sizes[:dim]) * table.sources.numel() * math.prod(counts[dim + 1 :])
        for dim, table in enumerate(tables)
    )
    length = max(piece_elements(x.device) // largest, 1)
    for values, target in zip(planes.split(length), result.split(length), strict=True):
        for dim, (sources, weights) in reversed(list(enumerate(tables, 1))):
            values = torch.constant_pad_nd(values, [0, 0] * (dims - dim) + [0, 1])
            terms = values.index_select(dim, sources.flatten()).unflatten(dim, sources.shape).double()
            values = add_in_halves(terms.mul_(weights.view(*weights.shape, *[1] * (dims - dim))), dim)
        target.copy_(narrow(values.contiguous(), dtype, bias=0.0))
    return laid_out_as(result.view(*x.shape[:-dims], *counts), x)


@functools.lru_cache(maxsize=128)
def _table(axis: Axis, is_backward: bool, device: torch.device) -> Taps:
    """Unused taps read a zero past the end, since 0 times a neighbour may be NaN."""
    taps = axis.taps(*axis.arguments)
    sources, weights = _transposed(taps, axis.size) if is_backward else taps
    end = taps.sources.shape[1] if is_backward else axis.size
    return Taps(sources.masked_fill(weights == 0, end).contiguous().to(device), weights.contiguous().to(device))


def _transposed(taps: Taps, size: int) -> Taps:
    is_used = taps.weights != 0
    readers = whole_numbers(is_used.shape[1]).expand_as(is_used)[is_used]
    sources, order = taps.sources[is_used].sort(stable=True)
    uses = sources.bincount(minlength=size)
    slots = whole_numbers(len(sources)) - (uses.cumsum(0) - uses)[sources]
    shape = (max(int(uses.max()), 1), size)
    result = Taps(sources.new_zeros(shape), taps.weights.new_zeros(shape))
    result.sources[slots, sources] = readers[order]
    result.weights[slots, sources] = taps.weights[is_used][order]
    return result
