"""How layers with weights multiply, and how their gradients add up: natively, or portably.

A dispatch mode sees neither sequences nor shards, so these operations are told about both.
Activations here have the shape (copies, sequences, tokens, features).
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from accuracy_kit.errors import PortabilityError
from accuracy_kit.parallel.collectives import Group
from accuracy_kit.parallel.weight_group import WeightGroup
from accuracy_kit.portable import exact
from accuracy_kit.reference.parameter import Parameter
from accuracy_kit_kernels import grid
from accuracy_kit_kernels.dispatch import unintercepted


class Arithmetic:
    """The native one."""

    gradient_dtype = torch.float32

    def context(self) -> AbstractContextManager[Any]:
        """For all other operators."""
        return nullcontext()

    def matmul(
        self, x: torch.Tensor, matrices: torch.Tensor, bias: torch.Tensor | None, split: Group | None, label: str
    ) -> torch.Tensor:
        """`x @ matrices + bias` for each copy. The ranks of `split` each hold a part of the depth."""
        result = x.flatten(1, 2) @ matrices
        if split:
            result = split.sum(result, label)
        if bias is not None:
            result += bias[:, None]
        return result.unflatten(1, x.shape[1:3])

    def add_products(self, parameter: Parameter, upstream: torch.Tensor, x: torch.Tensor) -> None:
        parameter.gradient.add_(upstream.flatten(1, 2).mT @ x.flatten(1, 2))

    def add_sums(self, parameter: Parameter, upstream: torch.Tensor) -> None:
        parameter.gradient.add_(upstream.sum((1, 2), dtype=torch.float32))

    def finish(self, groups: Sequence[WeightGroup], names: Sequence[str], peaks: torch.Tensor) -> None:
        """Give each group's main weights their FP32 `grad`. `peaks` has an entry for each name."""
        for group in groups:
            group.flat.main.grad = group.flat.take_gradient()


class PortableArithmetic(Arithmetic):
    """One sequence is the unit: its gradient depends on nothing else in the batch, and the units add as integers."""

    gradient_dtype = torch.int64

    def __init__(self, global_batch: int, everyone: Group) -> None:
        self._limit = 2.0 ** (62 - grid.FRACTION_BITS) / (2 * global_batch)  # a tied weight has two terms a sequence
        self._everyone = everyone

    def context(self) -> AbstractContextManager[Any]:
        from accuracy_kit.portable.mode import PortableMode  # a native training must not load the rules

        return PortableMode()

    @unintercepted
    def matmul(
        self, x: torch.Tensor, matrices: torch.Tensor, bias: torch.Tensor | None, split: Group | None, label: str
    ) -> torch.Tensor:
        result = exact.product(x.flatten(1, 2), matrices, split, label)
        return grid.narrow(result, x.dtype, 0.0 if bias is None else bias).unflatten(1, x.shape[1:3])

    @unintercepted
    def add_products(self, parameter: Parameter, upstream: torch.Tensor, x: torch.Tensor) -> None:
        grid.accumulate(parameter.gradient, parameter.peaks, exact.product(upstream.mT, x))

    @unintercepted
    def add_sums(self, parameter: Parameter, upstream: torch.Tensor) -> None:
        grid.accumulate(parameter.gradient, parameter.peaks, grid.total(upstream, 2).squeeze(2))

    @unintercepted
    def finish(self, groups: Sequence[WeightGroup], names: Sequence[str], peaks: torch.Tensor) -> None:
        largest = dict(zip(names, self._everyone.max(peaks, "gradient peaks").tolist(), strict=True))
        peaks.zero_()
        for name, peak in largest.items():
            if self._limit <= peak < math.inf:
                raise PortabilityError(
                    f"one sequence's gradient of {name} reaches {peak:.3g}, and the integer gradients overflow at "
                    f'{self._limit:.3g}. The training has diverged: lower optimizer.lr, or set numerics = "native".'
                )
        for group in groups:
            group.flat.main.grad = gradient = group.flat.take_gradient().float().mul_(2.0**-grid.FRACTION_BITS)
            # Integers cannot carry a NaN, so a tensor with a non-finite term becomes NaN as a whole.
            for name, shard in group.shards(gradient) if math.inf in largest.values() else ():
                if largest[name] == math.inf:
                    shard.local.fill_(math.nan)
