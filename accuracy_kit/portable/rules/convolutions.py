"""Convolutions, as exact products of the weights with the input's windows.

A product gives each row and each column a grid of its own. Pieces are cut between rows or columns,
never along the depth, so they change no bit.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from accuracy_kit.portable import exact
from accuracy_kit.portable.rules.planes import laid_out_as, memory_format, per_axis, piece_elements, pieces, within
from accuracy_kit.portable.rules.registry import Optional, Sizes, aten, float_dtype, require, rule
from accuracy_kit.portable.rules.windows import Windows, slides
from accuracy_kit_kernels import grid


class _Geometry(NamedTuple):
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool
    output_padding: Sizes
    groups: int

    def windows(self, x: torch.Tensor, weight: torch.Tensor) -> Windows:
        """They lie over the input, or over the output of a transposed convolution."""
        size, kernel, sliding = x.shape[2:], weight.shape[2:], (self.stride, self.padding, self.dilation)
        if not self.transposed:
            return Windows(slides(size, kernel, *sliding))
        settings = [per_axis(values, len(size)) for values in (*sliding, self.output_padding)]
        grown = []
        for count, taps, step, margin, spacing, extra in zip(size, kernel, *settings, strict=True):
            require(
                0 <= extra < max(step, spacing), "the output's padding must be less than the stride or the dilation"
            )
            grown.append((count - 1) * step + (taps - 1) * spacing + 1 - 2 * margin + extra)
        require(min(grown) > 0, f"a transposed convolution cannot have an output of size {grown}")
        axes = slides(grown, kernel, *sliding)
        return Windows([axis._replace(windows=count) for axis, count in zip(axes, size, strict=True)])


@rule(aten.convolution.default)
def convolution(x: torch.Tensor, weight: torch.Tensor, bias: Optional, *settings: Any) -> torch.Tensor:
    geometry = _Geometry(*settings)
    _require_fit(x, weight, bias, geometry.transposed, geometry.groups)
    return (_spread if geometry.transposed else _collect)(x, weight, bias, geometry.windows(x, weight), geometry.groups)


@rule(aten.convolution_backward.default)
def convolution_backward(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    _bias_shape, *settings, wanted = rest
    dtype, geometry = float_dtype("convolution", gradient), _Geometry(*settings)
    windows, transposed, groups = geometry.windows(x, weight), geometry.transposed, geometry.groups
    of_x = of_weight = of_bias = None
    if wanted[0]:
        of_x = (_collect if transposed else _spread)(gradient, weight, None, windows, groups)
    if wanted[1]:
        windowed, per_window = (gradient, x) if transposed else (x, gradient)
        of_weight = laid_out_as(_weight_gradient(windowed, per_window, windows, groups), weight)
    if wanted[2]:
        of_bias = grid.narrow(grid.total(gradient.transpose(0, 1).flatten(1), 1), dtype).view(-1)
    return of_x, of_weight, of_bias


def _require_fit(x: torch.Tensor, weight: torch.Tensor, bias: Optional, transposed: bool, groups: int) -> None:
    dtypes = [item.dtype for item in (x, weight, bias) if item is not None]
    require(len(set(dtypes)) == 1, f"a convolution needs one dtype, but got {dtypes}")
    float_dtype("convolution", x)
    misfit = f"a weight {list(weight.shape)} in {groups} groups does not fit an input {list(x.shape)}"
    require(x.ndim == weight.ndim > 2 and all(x.shape[1:]) and groups > 0 and not len(weight) % groups, misfit)
    channels = [weight.shape[1] * groups, len(weight)]
    inputs, outputs = channels[::-1] if transposed else channels
    require(x.shape[1] == inputs and outputs, misfit)
    require(bias is None or bias.shape == (outputs,), f"a convolution to {outputs} channels needs a bias for each")


def _by_group(x: torch.Tensor, groups: int, dims: int) -> torch.Tensor:
    """View (batch, channels, ..., *positions) as (groups, channels of a group, ..., batch, *positions)."""
    return x.unflatten(1, (groups, x.shape[1] // groups)).movedim(0, -dims - 1)


def _collect(x: torch.Tensor, weight: torch.Tensor, bias: Optional, windows: Windows, groups: int) -> torch.Tensor:
    """Multiply each window by the weights."""
    dims, shape = x.ndim - 2, (len(x), len(weight), *windows.counts)
    result = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(x, weight))
    filters = weight.reshape(groups, len(weight) // groups, -1)
    sources, targets = _by_group(windows.over(x), groups, dims), _by_group(result, groups, dims)
    for piece in pieces(targets.shape[2:], piece_elements(x.device) // (groups * max(filters.shape[1:]))):
        sums = exact.product(filters, within(sources, piece).reshape(groups, filters.shape[2], -1))
        if bias is not None:
            sums += bias.reshape(groups, -1, 1)
        target = within(targets, piece)
        target.copy_(grid.narrow(sums, x.dtype, bias=0.0).reshape(target.shape))
    return result


def _filter_pieces(shape: Sizes, per_window: torch.Tensor) -> Iterator[tuple[slice, ...]]:
    """Cut a group's channels and taps. Each piece snaps `per_window` anew, so it may be as large as that."""
    groups, _, positions = per_window.shape
    most = max(piece_elements(per_window.device), per_window.numel()) // max(groups * positions, 1)
    return pieces(shape, most)


def _spread(x: torch.Tensor, weight: torch.Tensor, bias: Optional, windows: Windows, groups: int) -> torch.Tensor:
    """Multiply each position by the weights, and add the products into its window."""
    dims = x.ndim - 2
    sums, targets = windows.new_sums((len(x), weight.shape[1] * groups), x.device)
    targets = targets.unflatten(1, (groups, weight.shape[1]))
    per_window = _by_group(x, groups, dims).flatten(2).contiguous()
    filters = weight.unflatten(0, (groups, -1))
    for piece in _filter_pieces(weight.shape[1:], per_window):
        chosen = filters[:, :, *piece]
        terms = exact.product(chosen.flatten(2).mT, per_window)
        terms = terms.reshape(groups, *chosen.shape[2:], len(x), *windows.counts)
        windows.add(targets[:, :, *piece], terms.movedim(-dims - 1, 0))
    if bias is not None:
        sums += bias.reshape(-1, *[1] * dims)
    return laid_out_as(grid.narrow(sums.contiguous(), x.dtype), x, weight)


def _weight_gradient(windowed: torch.Tensor, per_window: torch.Tensor, windows: Windows, groups: int) -> torch.Tensor:
    dims = windowed.ndim - 2
    sources = _by_group(windows.over(windowed), groups, dims)
    per_window = _by_group(per_window, groups, dims).flatten(2).contiguous()
    result = windowed.new_empty(*per_window.shape[:2], sources.shape[1], *windows.kernel)
    for piece in _filter_pieces(result.shape[2:], per_window):
        target = result[:, :, *piece]
        rows = sources[:, *piece].reshape(groups, math.prod(target.shape[2:]), per_window.shape[2])
        target.copy_(grid.narrow(exact.product(per_window, rows.mT), result.dtype, bias=0.0).reshape(target.shape))
    return result.flatten(0, 1)
