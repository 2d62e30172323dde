"""Weights that are gathered, used and reduced together: GTP on top of one MFSDP group."""

from collections.abc import Callable, Iterator, Sequence

import torch

from accuracy_kit.parallel.gtp import Weight
from accuracy_kit.parallel.mfsdp import FlatGroup, Layout
from accuracy_kit.parallel.norm import Held
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import unintercepted


class WeightGroup:
    def __init__(
        self,
        name: str,
        weights: Sequence[Weight],
        initialize: Callable[[str, Shard], None],
        dtype: torch.dtype,
        sharding: str,
        device: torch.device,
    ) -> None:
        self.name, self.weights, self._mesh = name, weights, weights[0].mesh
        self._layout = Layout(
            [weight.stored_shape for weight in weights], self._mesh.inner.size * self._mesh.outer.size
        )
        initial = torch.zeros(self._layout.size, device=device)
        for _, tensor_name, shard in self._shards(initial, range(self._layout.size)):
            initialize(tensor_name, shard)
        self.flat = FlatGroup(name, self._layout, initial, dtype, sharding, self._mesh.outer, self._mesh.inner)
        self.values: dict[Weight, torch.Tensor] = {}
        """The TP-local compute weights, between `gather` and `release`."""
        self.gradients: dict[Weight, torch.Tensor] = {}
        """Their gradients' accumulators, between `open_gradients` and `reduce_gradients`."""
        self._buffer = initial[:0].clone()

    @unintercepted
    def gather(self) -> None:
        stored = self._mesh.gtp.gather(self.flat.unshard(), f"GTP gather of {self.name}")
        self.values = {weight: weight.join(part) for weight, part in self._parts(stored)}

    def release(self) -> None:
        self.values = {}

    @unintercepted
    def open_gradients(self, dtype: torch.dtype) -> None:
        if self._mesh.gtp.size == 1:
            self._buffer = self.flat.gradient_buffer(dtype)
            self.gradients = {weight: weight.join(part) for weight, part in self._parts(self._buffer[None])}
        else:
            self._buffer = self.flat.main.new_zeros(self._mesh.gtp.size, self._layout.size, dtype=dtype)
            self.gradients = {
                weight: self._buffer.new_zeros(len(weight.names), *weight.local_shape) for weight in self.weights
            }

    @unintercepted
    def reduce_gradients(self) -> None:
        buffer, self._buffer = self._buffer, self._buffer.new_empty(0)
        if self._mesh.gtp.size > 1:
            for weight, part in self._parts(buffer):
                weight.scatter(self.gradients[weight], part)
            buffer = self._mesh.gtp.reduce_scatter(buffer, f"GTP reduction of {self.name}")
        self.flat.accumulate(buffer)
        self.gradients = {}

    @unintercepted
    def shards(self, buffer: torch.Tensor) -> list[tuple[str, Shard]]:
        """The logical boxes in a buffer that is placed like the main weights."""
        return [(name, shard) for _, name, shard in self._shards(buffer, self.flat.main_span)]

    @unintercepted
    def held(self, buffer: torch.Tensor) -> list[Held]:
        """The same boxes, with the axes over which other ranks hold them too."""
        outer, inner = (placement == "R" for placement in self.flat.placements.main)
        result = []
        for weight, _, shard in self._shards(buffer, self.flat.main_span):
            axes = {"tp": weight.tp_dim is None, "gtp": not weight.over_gtp, "inner": inner, "outer": outer}
            result.append(Held(shard.local, self._mesh.coordinates, frozenset(axis for axis in axes if axes[axis])))
        return result

    def _parts(self, stored: torch.Tensor) -> Iterator[tuple[Weight, torch.Tensor]]:
        for weight, offset, (rows, width) in zip(self.weights, self._layout.offsets, self._layout.shapes, strict=True):
            yield weight, stored[:, offset : offset + rows * width]

    def _shards(self, buffer: torch.Tensor, span: range) -> Iterator[tuple[Weight, str, Shard]]:
        for index, weight in enumerate(self.weights):
            if rows := self._layout.rows_within(index, span):
                start = self._layout.offsets[index] + rows.start * weight.width - span.start
                for name, shard in weight.stored_shards(buffer[start:], rows):
                    yield weight, name, shard
