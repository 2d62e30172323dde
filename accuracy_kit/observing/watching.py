"""Watch a job that knows nothing of accuracy-kit. Little is loaded until one of its processes trains."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import dtensors, modules
from accuracy_kit.capture.adapters.base import parameters_of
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
        if self._hooks and self._hooks.recording.ranks > 1 and modules.is_distributed(module):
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
        # A probe may look like a copy of the model.
        models = (model for name, model in recording.adapter.models.items() if name not in recording.adapter.unhanded)
        return _trains_shared(optimizer, (*models, *self._replicated))

    @torch._disable_dynamo
    def _on_eager_step(self, optimizer: Optimizer) -> None:
        if self._hooks and not self._shield.failure:
            self._stepped_at[optimizer] = self._hooks.recording.steps
            self._shield.run(self._let_go, self._hooks)
        super()._on_eager_step(optimizer)
        recording = self._hooks.recording if self._hooks else None
        if recording and recording.adapter.adopts_optimizers and optimizer not in recording.optimizers:
            self._shield.run(recording.bus.tell, "on_other_update", optimizer)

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

        training = session.Training(_of_all_ranks(optimizers, called), called=called)
        hooks = session.begin_watching(training, self._shield, self._steps_done)
        self._first_count = len(hooks.recording.optimizers)
        return hooks


def _trains_shared(optimizer: Optimizer, models: Iterable[nn.Module]) -> bool:
    shared = {id(weight) for model in models for weight in model.parameters()}
    return any(id(weight) in shared or dtensors.is_dtensor(weight) for weight in parameters_of(optimizer))


def _of_all_ranks(optimizers: list[Optimizer], called: nn.Module | None) -> list[Optimizer]:
    """Some are left out only if the others train the whole of a distributed model."""
    if called is None or len(optimizers) < 2 or not dist.is_initialized() or dist.get_world_size() < 2:
        return optimizers
    live = (item for item in modules.live_instances(nn.Module) if "_modules" in vars(item))
    models = list(filter(modules.is_distributed, live))
    kept = [optimizer for optimizer in optimizers if _trains_shared(optimizer, models)]
    trained = set(map(id, parameters_of(*kept)))
    is_whole = all(id(weight) in trained for weight in called.parameters() if weight.requires_grad)
    return kept if is_whole else optimizers


def start() -> None:
    _Starter()
