"""Watch a job that knows nothing of accuracy-kit. Little is loaded until one of its processes trains."""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.observing.starter import Starter

if TYPE_CHECKING:
    from accuracy_kit.capture.hooks import Hooks


_IDLE = 20
"""After so many steps without it, an optimizer that another has followed is taken to be done."""


class _Starter(Starter):
    def __init__(self) -> None:
        super().__init__()
        self._first_count = 0
        self._steps_done: int | None = None
        self._stepped_at = weakref.WeakKeyDictionary[Optimizer, int]()

    @torch._disable_dynamo
    def _on_eager_step(self, optimizer: Optimizer) -> None:
        if self._hooks and not self._shield.failure:
            self._stepped_at[optimizer] = self._hooks.recording.steps
            self._shield.run(self._let_go, self._hooks)
        super()._on_eager_step(optimizer)

    def _let_go(self, hooks: "Hooks") -> None:
        """A script may train one model after another, and each one's memory must be freed. So it begins anew."""
        recording = hooks.recording
        if len(recording.optimizers) == self._first_count or not recording.is_asleep:
            return
        since = recording.steps - _IDLE
        active = [item for item in recording.optimizers if self._stepped_at.setdefault(item, recording.steps) > since]
        if len(active) < len(recording.optimizers):
            self._hooks, self._optimizers, self._steps_done = None, list(map(weakref.ref, active)), recording.steps
            hooks.close(finished=True)
            self._shield.on_failure = lambda: None

    def _begin(self, optimizers: list[Optimizer], called: nn.Module | None) -> "Hooks | None":
        self._shield.demanded = ()
        return self._shield.run(self._watch, optimizers, called)

    def _watch(self, optimizers: list[Optimizer], called: nn.Module | None) -> "Hooks":
        from accuracy_kit.observing import session

        hooks = session.begin_watching(session.Training(optimizers, called=called), self._shield, self._steps_done)
        self._first_count = len(hooks.recording.optimizers)
        return hooks


def start() -> None:
    _Starter()
