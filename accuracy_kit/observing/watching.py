"""Watch a job that knows nothing of accuracy-kit. Little is loaded until one of its processes trains."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import dtensors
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
        self._replicated = weakref.WeakSet[nn.Module]()

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._hooks and self._hooks.recording.ranks > 1 and _is_distributed(module):
            self._replicated.add(module)
        super().on_forward(module, args, kwargs)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        if not self._hooks or self._shield.run(self._is_all_ranks, self._hooks, optimizer):
            super().on_optimizer(optimizer)

    def _is_all_ranks(self, hooks: "Hooks", optimizer: Optimizer) -> bool:
        """One rank may fit a probe by itself. To count those steps would put it out of step with the others."""
        recording = hooks.recording
        if recording.ranks == 1 or optimizer in recording.optimizers or not recording.adapter.adopts_optimizers:
            return True
        models = (*recording.adapter.models.values(), *self._replicated)
        shared = {id(weight) for model in models for weight in model.parameters()}
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        return any(id(weight) in shared or dtensors.is_dtensor(weight) for weight in weights)

    @torch._disable_dynamo
    def _on_eager_step(self, optimizer: Optimizer) -> None:
        if self._hooks and not self._shield.failure:
            self._stepped_at[optimizer] = self._hooks.recording.steps
            self._shield.run(self._let_go, self._hooks)
        super()._on_eager_step(optimizer)
        recording = self._hooks.recording if self._hooks else None
        if recording and recording.adapter.adopts_optimizers and optimizer not in recording.optimizers:
            self._shield.run(recording.bus.tell, "on_other_update")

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


def _is_distributed(module: nn.Module) -> bool:
    """Whether it is a wrapper such as DDP or FSDP, compiled or not."""
    return type(module._modules.get("_orig_mod", module)).__name__.endswith("DataParallel")


def start() -> None:
    _Starter()
