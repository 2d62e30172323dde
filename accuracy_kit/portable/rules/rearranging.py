"""Padding and shuffles. Their forwards only copy, but torch lays the results out by device."""

from functools import partial

import torch

from accuracy_kit.portable import exact
from accuracy_kit.portable.rules.planes import laid_out_as, require_planes
from accuracy_kit.portable.rules.registry import Sizes, aten, float_dtype, operator_named, require, rule
from accuracy_kit_kernels.grid import narrow


def _sources(reflects: bool, dims: int, x: torch.Tensor, margins: Sizes) -> torch.Tensor:
    """Tell for each element of a padded plane which element of the plane it copies."""
    require_planes("padding", x.shape, dims)
    misfit = f"a padding of {list(margins)} does not fit a tensor of shape {list(x.shape)}"
    require(len(margins) == 2 * dims, misfit)
    sources = torch.zeros((), dtype=torch.int64, device=x.device)
    for size, before, after in zip(x.shape[-dims:], margins[-2::-2], margins[::-2], strict=True):
        require(size + before + after > 0 and not (reflects and max(before, after) >= size), misfit)
        places, last = torch.arange(-before, size + after, device=x.device), size - 1
        sources = sources[..., None] * size + (
            last - (last - places.abs()).abs() if reflects else places.clamp(0, last)
        )
    return sources


def _pad(reflects: bool, dims: int, x: torch.Tensor, margins: Sizes) -> torch.Tensor:
    sources = _sources(reflects, dims, x, margins)
    return laid_out_as(x.flatten(-dims).index_select(-1, sources.flatten()).unflatten(-1, sources.shape), x)


def _pad_backward(reflects: bool, dims: int, gradient: torch.Tensor, x: torch.Tensor, margins: Sizes) -> torch.Tensor:
    dtype, sources = float_dtype("padding", gradient), _sources(reflects, dims, x, margins).flatten()
    sums = exact.grouped_total(gradient.reshape(-1, len(sources)).T, sources, x.shape[-dims:].numel())
    return laid_out_as(narrow(sums.T.contiguous(), dtype).view(x.shape), x)


for _kind in ("reflection", "replication"):
    for _dims in (1, 2, 3):
        rule(operator_named(f"{_kind}_pad{_dims}d"))(partial(_pad, _kind == "reflection", _dims))
        rule(operator_named(f"{_kind}_pad{_dims}d_backward"))(partial(_pad_backward, _kind == "reflection", _dims))


def _copied(view: torch.Tensor, shape: Sizes, model: torch.Tensor) -> torch.Tensor:
    return laid_out_as(view.clone(memory_format=torch.contiguous_format).view(shape), model)


@rule(aten.pixel_shuffle.default)
def pixel_shuffle(x: torch.Tensor, factor: int) -> torch.Tensor:
    fits = x.ndim > 2 and factor > 0 and not x.shape[-3] % factor**2
    require(fits, f"the channels of {list(x.shape)} cannot be spread over squares of {factor} pixels a side")
    *batch, channels, height, width = x.shape
    squares = x.reshape(*batch, channels // factor**2, factor, factor, height, width).movedim((-4, -3), (-3, -1))
    return _copied(squares, (*batch, channels // factor**2, height * factor, width * factor), x)


@rule(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: torch.Tensor, factor: int) -> torch.Tensor:
    fits = x.ndim > 2 and factor > 0 and not x.shape[-2] % factor and not x.shape[-1] % factor
    require(fits, f"the planes of {list(x.shape)} cannot be cut into squares of {factor} pixels a side")
    *batch, channels, height, width = x.shape
    squares = x.reshape(*batch, channels, height // factor, factor, width // factor, factor).movedim((-3, -1), (-4, -3))
    return _copied(squares, (*batch, channels * factor**2, height // factor, width // factor), x)


@rule(aten.channel_shuffle.default)
def channel_shuffle(x: torch.Tensor, groups: int) -> torch.Tensor:
    fits = x.ndim > 2 and groups > 0 and not x.shape[1] % groups
    require(fits, f"the channels of {list(x.shape)} cannot be shuffled in {groups} groups")
    return _copied(x.unflatten(1, (groups, x.shape[1] // groups)).transpose(1, 2), x.shape, x)
