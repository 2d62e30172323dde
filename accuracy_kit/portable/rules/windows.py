"""Sliding windows, and the operators that unfold a tensor into them and fold it back."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from accuracy_kit.portable.rules.planes import boxes, per_axis, require_planes, within
from accuracy_kit.portable.rules.registry import Sizes, aten, float_dtype, require, rule
from accuracy_kit_kernels.grid import narrow


class Slide(NamedTuple):
    """How some windows of `kernel` taps lie along an axis of `size` elements."""

    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    windows: int

    @property
    def padded_size(self) -> int:
        reach = (self.windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return max(reach, self.padding + self.size)


def slides(
    size: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool = False
) -> list[Slide]:
    """Fit as many windows as there is room for along each axis."""
    settings = [per_axis(values, len(size)) for values in (kernel, stride, padding, dilation)]
    described = "a kernel {}, stride {}, padding {} and dilation {}".format(*settings)
    result = []
    for length, taps, step, margin, spacing in zip(size, *settings, strict=True):
        require(min(taps, step, spacing) > 0 and margin >= 0, f"{described} make no windows")
        room = length + 2 * margin - (taps - 1) * spacing - 1
        count = (-(-room // step) if ceil_mode else room // step) + 1
        if ceil_mode and (count - 1) * step >= length + margin:
            count -= 1  # the last window may not start in the padding
        require(count > 0, f"an input of size {list(size)} is too small for {described}")
        result.append(Slide(length, taps, step, margin, spacing, count))
    return result


class Windows:
    """The windows over a tensor's last axes, seen as (..., *kernel, *counts)."""

    def __init__(self, axes: Sequence[Slide]) -> None:
        self.axes = axes
        self.kernel = tuple(axis.kernel for axis in axes)
        self.counts = tuple(axis.windows for axis in axes)

    def over(self, x: torch.Tensor) -> torch.Tensor:
        margins = [
            margin for axis in self.axes[::-1] for margin in (axis.padding, axis.padded_size - axis.size - axis.padding)
        ]
        return self._view(torch.constant_pad_nd(x, margins) if any(margins) else x)

    def new_sums(self, leading: Sizes, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return FP64 zeros, and the windows over them."""
        padded = torch.zeros(*leading, *(axis.padded_size for axis in self.axes), dtype=torch.float64, device=device)
        inside = [slice(axis.padding, axis.padding + axis.size) for axis in self.axes]
        return within(padded, inside), self._view(padded)

    def add(self, windows: torch.Tensor, terms: torch.Tensor) -> None:
        """`windows += terms`. Each element gets its terms in the order of the taps, so every device rounds alike."""
        dims = len(self.axes)
        # So many neighbouring taps never meet on one element.
        apart = [axis.stride // math.gcd(axis.stride, axis.dilation) for axis in self.axes]
        for taps in boxes(terms.shape[-2 * dims : -dims], apart):
            chosen = (*taps, *[slice(None)] * dims)
            within(windows, chosen).add_(within(terms, chosen))

    def fold(self, terms: torch.Tensor) -> torch.Tensor:
        dtype = float_dtype("a sum of windows", terms)
        sums, windows = self.new_sums(terms.shape[: -2 * len(self.axes)], terms.device)
        self.add(windows, terms)
        return narrow(sums.contiguous(), dtype)

    def _view(self, padded: torch.Tensor) -> torch.Tensor:
        first = padded.ndim - len(self.axes)
        steps = list(zip(self.axes, padded.stride()[first:], strict=True))
        strides = [axis.dilation * step for axis, step in steps] + [axis.stride * step for axis, step in steps]
        shape = (*padded.shape[:first], *self.kernel, *self.counts)
        return padded.as_strided(shape, (*padded.stride()[:first], *strides))


@rule(aten.im2col.default)
def unfold(x: torch.Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> torch.Tensor:
    require_planes("unfold", x.shape, 2)
    windows = Windows(slides(x.shape[-2:], kernel, stride, padding, dilation))
    return windows.over(x).clone(memory_format=torch.contiguous_format).flatten(-2).flatten(-4, -2)


@rule(aten.col2im.default)
def fold(x: torch.Tensor, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> torch.Tensor:
    require_planes("fold", x.shape, 1)
    windows = Windows(slides(per_axis(size, 2), kernel, stride, padding, dilation))
    channels, rest = divmod(x.shape[-2], math.prod(windows.kernel))
    require(
        not rest and x.shape[-1] == math.prod(windows.counts),
        f"a tensor of shape {list(x.shape)} does not hold {list(windows.counts)} windows of {list(windows.kernel)}",
    )
    return windows.fold(x.reshape(*x.shape[:-2], channels, *windows.kernel, *windows.counts))


@rule(aten.unfold_backward.default)
def fold_along(gradient: torch.Tensor, shape: Sizes, dim: int, size: int, step: int) -> torch.Tensor:
    """The backward of `Tensor.unfold`."""
    if not shape or not size:
        return gradient.reshape(shape).clone() if size else gradient.new_zeros(shape)
    dim %= len(shape)
    windows = Windows(slides([shape[dim]], [size], [step], [0], [1]))
    return windows.fold(gradient.movedim(dim, -1)).movedim(-1, dim).contiguous()
