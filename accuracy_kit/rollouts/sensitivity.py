"""Measure how much rounding moves this model's log-probabilities, from the training's own backward pass.

A relative error e in an activation x with the gradient g moves the loss by e g x. Independent errors add up in their
squares, and so do the tokens' shares of the loss. The ratio is what rounding each activation does to one token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from accuracy_kit.capture import losses
from accuracy_kit.rollouts import lines
from accuracy_kit.rollouts.calls import is_plain
from accuracy_kit_kernels.dispatch import unintercepted

_MOST_ELEMENTS = 1 << 15


def hook_on(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> bool:
    """A view that is later changed in place drops out of the graph, and its base does not."""
    base = tensor._base
    is_reshaped = (
        base is not None and base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    )
    hooked = base if base is not None and is_reshaped and base.grad_fn is not None else tensor
    if hooked.grad_fn is None or not losses.can_be_hooked():
        return False
    hooked.register_hook(hook)
    return True


class Sensitivity:
    """It hears the outputs of the modules in one forward pass."""

    def __init__(self, guarded: Callable[..., Any]) -> None:
        self._guarded = guarded
        self._squares: list[tuple[int, torch.Tensor]] = []
        self._outputs = 0
        self.spacing = 0.0

    @unintercepted
    def on_output(self, module: nn.Module, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if not is_plain(output) or not output.is_floating_point():
            return
        self.spacing, self._outputs = max(self.spacing, lines.spacing_of([output])), self._outputs + 1
        if output.grad_fn is not None:
            # An odd stride meets all features of the usual widths.
            stride = -(-output.numel() // _MOST_ELEMENTS) | 1
            stride += 2 * (stride > 1 and output.shape[-1] % stride == 0)
            sample = output.detach().reshape(-1)[::stride].clone()
            hook_on(output, self._guarded(partial(self._on_gradient, [sample], stride)))

    @unintercepted
    def _on_gradient(self, samples: list[torch.Tensor], stride: int, gradient: Any) -> None:
        if samples and is_plain(gradient):
            products = samples.pop().double() * gradient.detach().reshape(-1)[::stride]
            width = gradient.shape[-1] if gradient.ndim else 1
            self._squares.append((width if stride > 1 else 0, products.nan_to_num(0, 0, 0).square().sum() * stride))

    def squares(self, vocabulary: int | None) -> float | None:
        """The layers that no gradient reached count like the others. None if those are nearly all.

        A sample of logits is left out, since nearly all of their gradient lies in a few.
        """
        kept = [square for width, square in self._squares if width != vocabulary]
        if len(kept) < max(self._outputs / 50, 1):
            return None
        total = torch.stack([square.to(kept[0].device) for square in kept]).sum()
        return float(total) * self._outputs / len(self._squares)
