"""Count each window's micro-batches, and measure the factors that the gradient of their losses passes through."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from accuracy_kit.capture import losses
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import local_floats
from accuracy_kit_kernels.dispatch import unintercepted

_PASSED_THROUGH = ("ToCopyBackward0", "ViewBackward0", "CloneBackward0", "AddBackward0", "MeanBackward0")
_MOST_NODES = 8
_SAMPLES = 16

_Factors = list[list[torch.Tensor]]
"""For each, the gradient before it and after it."""


class Windows(Listener):
    """Any step may be the short one, so all are followed. Only the first of each length is reported."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._reported: set[tuple[int, int]] = set()
        self._hooks, self._take = ExitStack(), self.guarded(_take)
        self._begin_window()

    def _begin_window(self) -> None:
        self._count, self._is_whole = 0, True
        self._factors: list[_Factors] = []
        """Of the first loss and the latest."""
        self._witness: torch.Tensor | None = None
        self._delivered: torch.Tensor | None = None
        self._ready: torch.Tensor | None = None

    def close(self) -> None:
        self._hooks.close()

    def on_replay(self) -> None:
        self._is_whole = False

    def on_backward(self, roots: Sequence[torch.Tensor]) -> None:
        for loss in (root for root in roots if root.numel() == 1):
            self._count += 1
            self._factors[1:] = [[]]
            for node in _last_factors(loss.grad_fn) if losses.can_be_hooked() else ():
                self._hooks.enter_context(node.register_hook(partial(self._take, self._factors[-1])))

    def after_backward(self) -> None:
        self.close()
        if not self._factors or not all(self._factors):
            return
        if self._witness is None:
            parameters = (item for optimizer in self.recording.optimizers for item in parameters_of(optimizer))
            self._witness = next((item for item in reversed(list(parameters)) if item.grad is not None), None)
        self._delivered, self._ready = self._sample(), None

    def on_clip(self, *_: Any) -> None:
        if self._ready is None:
            self._ready = self._sample()

    @unintercepted
    def _sample(self) -> torch.Tensor | None:
        gradient = None if self._witness is None else local_floats(self._witness.grad)
        return None if gradient is None else gradient.detach().reshape(-1)[:_SAMPLES].clone()

    def before_update(self, optimizer: Optimizer) -> None:
        key = (self.recording.optimizers.index(optimizer), self._count)
        if self._is_whole and self._count and key not in self._reported:
            self._reported.add(key)
            samples = [self._delivered, self._sample() if self._ready is None else self._ready]
            window = {"optimizer": key[0], "count": self._count, "factors": self._factors, "samples": samples}
            self.recording.add_evidence("window", window)
        self._begin_window()


def _last_factors(node: Any) -> Iterator[Any]:
    for _ in range(_MOST_NODES):
        kind = type(node).__name__
        if kind in ("DivBackward0", "MulBackward0"):
            if node.next_functions[1][0] is None:
                yield node
        elif kind not in _PASSED_THROUGH:
            return
        node = next((source for source, _ in node.next_functions if source is not None), None)


def _take(factors: _Factors, leaving: Sequence[Any], arriving: Sequence[Any]) -> None:
    """The gradients are only held, which launches nothing on a GPU."""
    pair = [arriving[0], leaving[0]]
    if all(type(item) is torch.Tensor and item.numel() == 1 and item.is_floating_point() for item in pair):
        factors.append([item.detach() for item in pair])
