"""Average and max pooling. Among equal values the first in a window wins, and so does the first NaN."""

import functools
import math
from functools import partial
from typing import Any

import torch

from accuracy_kit.portable import exact
from accuracy_kit.portable.rules.planes import laid_out_as, per_axis, piece_elements, require_planes
from accuracy_kit.portable.rules.registry import Sizes, float_dtype, operator_named, require, rule, unsupported
from accuracy_kit.portable.rules.separable import Axis, Taps, resample, whole_numbers
from accuracy_kit.portable.rules.windows import Slide, slides
from accuracy_kit_kernels.grid import narrow


def _sliding_taps(axis: Slide, counts_padding: bool, divisor: int | None) -> Taps:
    sources = whole_numbers(axis.kernel)[:, None] * axis.dilation + whole_numbers(axis.windows) * axis.stride
    sources -= axis.padding
    is_inside = (sources >= 0) & (sources < axis.size)
    divisors = (sources < axis.size + axis.padding if counts_padding else is_inside).sum(0).clamp_(min=1)
    return Taps(sources, is_inside.double() / (divisors.fill_(divisor) if divisor else divisors))


def _adaptive_taps(size: int, count: int) -> Taps:
    starts = whole_numbers(count) * size // count
    ends = ((whole_numbers(count) + 1) * size + count - 1) // count
    sources = whole_numbers(int((ends - starts).max()))[:, None] + starts
    return Taps(sources, (sources < ends).double() / (ends - starts))


def _sliding(
    dims: int,
    x: torch.Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> list[Axis]:
    require_planes("pooling", x.shape, dims)
    require(divisor != 0, "the divisor of a pooling cannot be 0")
    axes = slides(x.shape[-dims:], kernel, stride or kernel, padding, dilation, ceil_mode)
    require(all(axis.padding <= axis.kernel // 2 for axis in axes), "a pooling's padding is at most half its kernel")
    divisors = [divisor] + [divisor and 1] * (dims - 1)
    return [
        Axis(axis.size, _sliding_taps, (axis, counts_padding, own)) for axis, own in zip(axes, divisors, strict=True)
    ]


def _adaptive(dims: int, x: torch.Tensor, counts: Sizes) -> list[Axis]:
    require_planes("adaptive pooling", x.shape, dims)
    if min(counts) < 1:
        raise unsupported(f"adaptive pooling to the size {list(counts)}")
    pairs = zip(x.shape[-dims:], per_axis(counts, dims), strict=True)
    return [Axis(size, _adaptive_taps, (size, count)) for size, count in pairs]


def _averaging(
    dims: int, x: torch.Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), *options: Any
) -> list[Axis]:
    return _sliding(dims, x, kernel, stride, padding, (1,), *options)


def _average(axes_of: Any, dims: int, x: torch.Tensor, *settings: Any) -> torch.Tensor:
    return resample("average pooling", x, axes_of(dims, x, *settings))


def _average_backward(dims: int, gradient: torch.Tensor, x: torch.Tensor, *settings: Any) -> torch.Tensor:
    return resample("average pooling", gradient, _averaging(dims, x, *settings), is_backward=True)


def _adaptive_average_backward(dims: int, gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return resample("average pooling", gradient, _adaptive(dims, x, gradient.shape[-dims:]), is_backward=True)


@functools.lru_cache(maxsize=128)
def _candidates(axis: Axis, device: torch.device) -> torch.Tensor:
    """List each window's elements. A tap outside the input repeats the first of them, which cannot change a maximum."""
    sources, weights = axis.taps(*axis.arguments)
    is_inside = weights != 0
    if not is_inside.any(0).all():
        raise unsupported("max pooling with a window that holds only padding")
    first = sources.masked_fill(~is_inside, axis.size).amin(0)
    return sources.where(is_inside, first).T.contiguous().to(device)


def _maximum(axes_of: Any, dims: int, x: torch.Tensor, *settings: Any) -> tuple[torch.Tensor, ...]:
    """Return the maxima and their places in a plane. The last axis goes first, so that ties go to the lowest place."""
    tables = [_candidates(axis, x.device) for axis in axes_of(dims, x, *settings)]
    sizes, counts = x.shape[-dims:], [len(table) for table in tables]
    largest = math.prod(map(max, sizes, counts)) * max(table.shape[1] for table in tables)
    maxima, indices = [], []
    for values in x.reshape(-1, *sizes).split(max(piece_elements(x.device) // largest, 1)):
        places = torch.arange(sizes.numel(), device=x.device).view(sizes).expand_as(values)
        for dim, table in reversed(list(enumerate(tables, 1))):
            winners = values.index_select(dim, table.flatten()).unflatten(dim, table.shape).argmax(dim + 1)
            windows = torch.arange(len(table), device=x.device).view(-1, *[1] * (dims - dim))
            sources = table[windows, winners]
            values, places = values.gather(dim, sources), places.gather(dim, sources)
        maxima.append(values)
        indices.append(places)
    shape = (*x.shape[:-dims], *counts)
    return tuple(laid_out_as(torch.cat(parts).reshape(shape), x) for parts in (maxima, indices))


def _maximum_backward(dims: int, gradient: torch.Tensor, x: torch.Tensor, *rest: Any) -> torch.Tensor:
    """The indices come last, and say all that the settings before them could."""
    dtype = float_dtype("max pooling", gradient)
    starts = torch.arange(0, x.numel(), x.shape[-dims:].numel(), device=x.device)
    places = rest[-1] + starts.view(*x.shape[:-dims], *[1] * dims)
    sums = exact.grouped_total(gradient.flatten(), places.flatten(), x.numel())
    return laid_out_as(narrow(sums, dtype).view(x.shape), x)


_RULES: dict[str, Any] = {
    "avg_pool{}d": partial(_average, _averaging),
    "avg_pool{}d_backward": _average_backward,
    "_adaptive_avg_pool{}d": partial(_average, _adaptive),
    "_adaptive_avg_pool{}d_backward": _adaptive_average_backward,
    "max_pool{}d_with_indices": partial(_maximum, _sliding),
    "max_pool{}d_with_indices_backward": _maximum_backward,
    "adaptive_max_pool{}d": partial(_maximum, _adaptive),
    "adaptive_max_pool{}d_backward": _maximum_backward,
}
for _name, _function in _RULES.items():
    for _dims in (2, 3):  # torch pools one dimension as two
        rule(operator_named(_name.format(_dims)))(partial(_function, _dims))
