"""Gather each block's weights only while it runs, forward and backward, and then reduce its gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from accuracy_kit.parallel.weight_group import WeightGroup
from accuracy_kit.reference.parallelize import ParallelModel

Groups = Sequence[WeightGroup]


class Gathering:
    def __init__(self, model: ParallelModel, gradient_dtype: torch.dtype) -> None:
        self.on_gather: Callable[[WeightGroup], None] | None = None
        self._model, self._gradient_dtype = model, gradient_dtype
        for block, groups in model.blocks.items():
            block.register_forward_pre_hook(partial(self._before_block, groups))
            block.register_forward_hook(partial(self._after_block, groups))

    def forward_backward(self, inputs: Sequence[torch.Tensor], loss_weights: torch.Tensor) -> torch.Tensor:
        """Add one micro-batch to the gradients, and return its per-token losses."""
        root = self._model.root
        self._gather([root])
        losses = self._model.model(*inputs)
        root.open_gradients(self._gradient_dtype)
        losses.backward(loss_weights)
        _finish_backward([root])
        return losses.detach()

    def _gather(self, groups: Groups) -> None:
        for group in groups:
            group.gather()
            if self.on_gather:
                self.on_gather(group)

    def _before_block(self, groups: Groups, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self._gather(groups)
        return _OnBackward.apply(inputs[0], partial(_finish_backward, groups)), *inputs[1:]

    def _after_block(self, groups: Groups, block: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        for group in groups:
            group.release()
        return _OnBackward.apply(output, partial(self._start_backward, groups))

    def _start_backward(self, groups: Groups) -> None:
        for group in groups:
            group.gather()
            group.open_gradients(self._gradient_dtype)


def _finish_backward(groups: Groups) -> None:
    for group in groups:
        group.release()
        group.reduce_gradients()


class _OnBackward(torch.autograd.Function):
    """Passes a tensor on, and calls an action when its gradient comes back."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, action: Callable[[], None]) -> torch.Tensor:
        ctx.action = action
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        ctx.action()
        return gradients[0], None
