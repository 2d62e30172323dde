"""MFSDP: a group of parameters in flat buffers, placed over an outer and an inner axis."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from accuracy_kit.parallel.collectives import Group


class Placements(NamedTuple):
    """For (outer, inner), each of F (a flat slice), R (replicated) or P (partial, awaiting reduction)."""

    compute: str
    gradient: str
    main: str


PLACEMENTS = {
    "none": Placements("RR", "PP", "RR"),
    "zero1": Placements("RR", "PP", "RF"),
    "zero2": Placements("RR", "PF", "RF"),
    "zero3": Placements("RF", "PF", "RF"),
    "hsdp": Placements("RF", "PF", "RF"),
    "hfsdp": Placements("RF", "PF", "FF"),
}


class Layout:
    """Where matrices of (rows, width) lie in a buffer that `slices` equal cuts divide between rows."""

    def __init__(self, shapes: Sequence[tuple[int, int]], slices: int) -> None:
        self.shapes = shapes
        self.offsets = []
        end = 0
        for rows, width in shapes:
            self.offsets.append(_round_up(end, width) if slices > 1 else end)
            end = self.offsets[-1] + rows * width
        self.size = _round_up(end, slices * math.lcm(*(width for _, width in shapes))) if slices > 1 else end

    def rows_within(self, index: int, span: range) -> range:
        """The rows of a matrix that lie in a slice of the buffer. There may be none."""
        rows, width = self.shapes[index]
        first, last = ((edge - self.offsets[index]) // width for edge in (span.start, span.stop))
        return range(rows)[max(first, 0) : max(last, 0)]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class FlatGroup:
    """FP32 main weights, their compute copy and their gradient."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        initial: torch.Tensor,
        dtype: torch.dtype,
        sharding: str,
        outer: Group,
        inner: Group,
    ) -> None:
        self.name, self.layout = name, layout
        self.placements = PLACEMENTS[sharding]
        self._outer, self._inner = outer, inner
        self.main_span, compute_span = self._span(self.placements.main), self._span(self.placements.compute)
        self.main = initial[self.main_span.start : self.main_span.stop].clone()
        if dtype == torch.float32 and compute_span == self.main_span:
            self.compute = self.main
        else:
            self.compute = initial[compute_span.start : compute_span.stop].to(dtype, copy=True)
        self._gradient: torch.Tensor | None = None

    def _span(self, placement: str) -> range:
        span = range(self.layout.size)
        for axis, kind in ((self._inner, placement[1]), (self._outer, placement[0])):  # inner is the major split
            if kind == "F":
                size = len(span) // axis.size
                span = span[axis.index * size : (axis.index + 1) * size]
        return span

    def to_compute_placement(self, values: torch.Tensor) -> torch.Tensor:
        """Gather values that are placed like `main` until they are placed like `compute`."""
        for axis, main, compute in zip(
            (self._outer, self._inner), self.placements.main, self.placements.compute, strict=True
        ):
            if main != compute:
                values = axis.gather(values, f"refresh of {self.name}").flatten()
        return values

    def unshard(self) -> torch.Tensor:
        """The whole buffer of compute weights."""
        if self.placements.compute[1] == "R":
            return self.compute
        return self._inner.gather(self.compute, f"MFSDP gather of {self.name}").flatten()

    def gradient_buffer(self, dtype: torch.dtype) -> torch.Tensor:
        """A whole buffer to add a micro-batch's gradients to, and then to hand to `accumulate`."""
        if self._gradient is not None and len(self._gradient) == self.layout.size:
            return self._gradient
        return self.main.new_zeros(self.layout.size, dtype=dtype)

    def accumulate(self, gradient: torch.Tensor) -> None:
        if gradient is self._gradient:
            return
        if self.placements.gradient[1] == "F":
            gradient = self._reduce(gradient, self._inner, "F")
        self._gradient = gradient if self._gradient is None else self._gradient.add_(gradient)

    def take_gradient(self) -> torch.Tensor:
        """The sum over all micro-batches and ranks, placed like `main`."""
        gradient, self._gradient = self._gradient, None
        assert gradient is not None, "every rank runs at least one micro-batch, even an empty one"
        if self.placements.gradient[1] == "P":
            gradient = self._reduce(gradient, self._inner, self.placements.main[1])
        return self._reduce(gradient, self._outer, self.placements.main[0])

    def _reduce(self, partial: torch.Tensor, axis: Group, placement: str) -> torch.Tensor:
        if axis.size == 1:
            return partial
        mine = axis.reduce_scatter(partial.view(axis.size, -1), f"MFSDP reduction of {self.name}")
        return mine if placement == "F" else axis.gather(mine, f"MFSDP gradient gather of {self.name}").flatten()


def refresh(groups: Sequence[FlatGroup]) -> None:
    """Make the compute weights equal the rounded main weights, after a step or a load."""
    for group in groups:
        if group.compute is not group.main:
            group.compute.copy_(group.to_compute_placement(group.main.to(group.compute.dtype)))
