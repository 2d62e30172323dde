"""Resizing. Coordinates and weights are FP64, except that the nearest neighbour is found in FP32, as torch finds it."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from accuracy_kit.portable.rules.planes import laid_out_as
from accuracy_kit.portable.rules.registry import Sizes, operator_named, require, rule
from accuracy_kit.portable.rules.separable import Axis, Taps, add_in_halves, resample, whole_numbers

Filter = Callable[[torch.Tensor], torch.Tensor]
Method = Callable[[int, int, float, bool], Taps]
"""It takes the sizes before and after, the distance between results, and whether the corners are aligned."""


def _triangle(distance: torch.Tensor) -> torch.Tensor:
    return (1.0 - distance).clamp_(min=0.0)


def _cubic(slope: float, distance: torch.Tensor) -> torch.Tensor:
    """Keys's filter, which has that slope at a distance of 1."""
    near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1.0
    far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * slope
    return near.where(distance < 1, far).masked_fill_(distance >= 2, 0.0)


def _nearest(shift: float, size: int, count: int, step: float, _: bool) -> Taps:
    step = 1.0 if size == count and not shift else step  # torch's exact method keeps to the scale factor
    places = (whole_numbers(count).float() + shift) * torch.tensor(step, dtype=torch.float32, device="cpu")
    sources = places.long().clamp_(max=size - 1)[None]
    return Taps(sources, torch.ones_like(sources, dtype=torch.float64))


def _filtered(weigh: Filter, reach: int, size: int, places: torch.Tensor) -> Taps:
    sources = places.floor().long() + (whole_numbers(2 * reach)[:, None] + 1 - reach)
    return Taps(sources.clamp(0, size - 1), weigh((sources - places).abs()))


def _places(count: int, step: float, aligns_corners: bool) -> torch.Tensor:
    results = whole_numbers(count).double()
    return results * step if aligns_corners else (results + 0.5) * step - 0.5


def _linear(size: int, count: int, step: float, aligns_corners: bool) -> Taps:
    places = _places(count, 1.0 if size == count else step, aligns_corners)
    return _filtered(_triangle, 1, size, places.clamp_(min=0.0))


def _bicubic(size: int, count: int, step: float, aligns_corners: bool) -> Taps:
    return _filtered(partial(_cubic, -0.75), 2, size, _places(count, step, aligns_corners))


def _antialiased(weigh: Filter, reach: int, size: int, count: int, step: float, _: bool) -> Taps:
    """The filter widens when it shrinks an image, and its weights inside the image add up to 1."""
    step = 1.0 if size == count else step
    width = max(step, 1.0)
    centres = (whole_numbers(count).double() + 0.5) * step
    first = (centres - reach * width + 0.5).long().clamp_(min=0)
    sources = first + whole_numbers(2 * math.ceil(reach * width) + 1)[:, None]
    weights = weigh((sources - centres + 0.5).abs() * (1 / width)).masked_fill_(sources >= size, 0.0)
    return Taps(sources, weights / add_in_halves(weights.clone(), 0))


def _axes(method: Method, dims: int, shape: Sizes, counts: Sizes, *settings: Any) -> list[Axis]:
    """The settings are `align_corners`, for the methods that have it, and then any scale factors."""
    require(
        len(shape) - 2 == len(counts) == dims and min(*shape[1:], *counts) > 0,
        f"cannot resize a tensor of shape {list(shape)} to {list(counts)} in {dims} dimensions",
    )
    aligns_corners, *factors = (False, *settings) if method in _COPYING else settings
    axes = []
    for size, count, factor in zip(shape[2:], counts, factors + [None] * dims, strict=False):
        if aligns_corners:
            step = (size - 1) / (count - 1) if count > 1 else 0.0
        else:
            step = 1 / factor if factor and factor > 0 else size / count
        axes.append(Axis(size, method, (size, count, step, aligns_corners)))
    return axes


@functools.lru_cache(maxsize=128)
def _neighbours(axis: Axis, device: torch.device) -> torch.Tensor:
    return axis.taps(*axis.arguments).sources[0].to(device)


def _resize(method: Method, dims: int, x: torch.Tensor, counts: Sizes, *settings: Any) -> torch.Tensor:
    axes = _axes(method, dims, x.shape, counts, *settings)
    if method not in _COPYING:
        return resample("interpolation", x, axes)
    result = x
    for dim, axis in reversed(list(enumerate(axes, 2))):
        result = result.index_select(dim, _neighbours(axis, x.device))
    return laid_out_as(result, x)


def _resize_backward(
    method: Method, dims: int, gradient: torch.Tensor, counts: Sizes, shape: Sizes, *settings: Any
) -> torch.Tensor:
    return resample("interpolation", gradient, _axes(method, dims, shape, counts, *settings), is_backward=True)


_COPYING = (partial(_nearest, 0.0), partial(_nearest, 0.5))
METHODS: dict[str, Method] = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _COPYING[0],
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": _COPYING[1],
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _bicubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, _triangle, 1),
    "_upsample_bicubic2d_aa": partial(_antialiased, partial(_cubic, -0.5), 2),
}
for _names, _method in METHODS.items():
    for _name in _names.split():
        _dims = int(_name.removesuffix("_aa")[-2])
        rule(operator_named(_name))(partial(_resize, _method, _dims))
        rule(operator_named(f"{_name}_backward"))(partial(_resize_backward, _method, _dims))
