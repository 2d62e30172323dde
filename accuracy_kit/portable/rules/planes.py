"""What the rules for signals, images and volumes share: their arguments, their layout, and working in pieces."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from accuracy_kit.portable.rules.registry import Sizes, require

# How many elements of an unfolded tensor are worked on at a time. It changes no bit.
PIECE_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 26}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def require_planes(name: str, shape: Sizes, dims: int) -> None:
    """The batch is optional, and only it may be empty."""
    require(
        len(shape) - dims in (1, 2) and all(shape[-dims - 1 :]),
        f"{name} in {dims} dimensions cannot take a tensor of shape {list(shape)}",
    )


def per_axis(values: Sizes, dims: int) -> tuple[int, ...]:
    require(len(values) in (1, dims), f"expected one number or {dims}, but got {list(values)}")
    return tuple(values) * (dims // len(values))


def memory_format(*models: torch.Tensor) -> torch.memory_format:
    """Channels go last if they do in any of these. torch decides by device, and a layout can steer `matmul`."""
    for model in models:
        last = _CHANNELS_LAST.get(model.ndim)
        if last is not None and model.is_contiguous(memory_format=last) and not model.is_contiguous():
            return last
    return torch.contiguous_format


def laid_out_as(result: torch.Tensor, *models: torch.Tensor) -> torch.Tensor:
    return result.contiguous(memory_format=memory_format(*models))


def piece_elements(device: torch.device) -> int:
    return PIECE_ELEMENTS.get(device.type, PIECE_ELEMENTS["cpu"])


def pieces(shape: Sizes, most: int) -> Iterator[tuple[slice, ...]]:
    """Cut a shape into boxes of at most that many elements, but at least one, in the order of its elements."""
    if all(shape):
        yield from boxes(shape, [max(most // math.prod(shape[dim + 1 :]), 1) for dim in range(len(shape))])


def boxes(shape: Sizes, lengths: Sizes) -> Iterator[tuple[slice, ...]]:
    cuts = [
        [slice(start, start + length) for start in range(0, size, length)]
        for size, length in zip(shape, lengths, strict=True)
    ]
    return itertools.product(*cuts)


def within(x: torch.Tensor, box: Sequence[slice]) -> torch.Tensor:
    """View a box of the last axes."""
    return x[(slice(None),) * (x.ndim - len(box)) + tuple(box)]
