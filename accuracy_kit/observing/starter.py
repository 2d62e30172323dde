"""Find the moment at which a script that knows nothing of accuracy-kit begins to train."""

import atexit
import sys
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accuracy_kit.capture import graphs, launcher, patches
from accuracy_kit.capture.adapters.deepspeed.engines import is_initializing
from accuracy_kit.capture.shield import Shield
from accuracy_kit.launch import departures
from accuracy_kit_kernels.dispatch import is_faking

if TYPE_CHECKING:
    from accuracy_kit.capture.hooks import Hooks


class Starter:
    """Collects optimizers, and starts the record when training does: after loading, wrapping and broadcasting."""

    def __init__(self) -> None:
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._hooks: Hooks | None = None
        self._shield = Shield()
        self._undo = ExitStack()
        self._undo.enter_context(register_optimizer_step_pre_hook(self._on_step))
        self._undo.enter_context(departures.heard_by(self.leave, self.rest))
        patches.listen(self)
        self._undo.callback(patches.stop_listening, self)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        if self._hooks:
            self._hooks.adopt(optimizer)
        elif not self._shield.failure:
            self._optimizers.append(weakref.ref(optimizer))

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Within `torch.func.grad`, the model holds stand-ins for its weights.
        is_ready = self._is_waiting and not torch._C._are_functorch_transforms_active()
        is_trained = is_ready and any(parameter.requires_grad for parameter in module.parameters())
        if is_trained and (hooks := self._start(module)):
            hooks.on_forward(module, args, kwargs)

    def on_backward(self, losses: Any) -> None:
        if self._is_waiting and (hooks := self._start()):
            hooks.on_backward(losses)

    def before_capture(self, graph: Any) -> None:
        """The initial state cannot be read during a capture."""
        if self._is_waiting and not patches.is_rehearsing() and (hooks := self._start()):
            hooks.before_capture(graph)

    @property
    def _is_waiting(self) -> bool:
        return not self._hooks and not self._shield.failure and not graphs.is_capturing()

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._on_eager_step(optimizer)

    @torch._disable_dynamo
    def _on_eager_step(self, optimizer: Optimizer) -> None:
        # An optimizer that was copied or unpickled was never seen to be made.
        self.on_optimizer(optimizer)
        if self._is_waiting and not is_faking() and not is_initializing():
            self._start()

    def _start(self, called: nn.Module | None = None) -> "Hooks | None":
        """Return the hooks, which have not yet heard of the call that started them."""
        optimizers = list(dict.fromkeys(alive for reference in self._optimizers if (alive := reference())))
        if not optimizers or torch.utils.data.get_worker_info():
            return None
        self._hooks = self._begin(optimizers, called)
        if self._hooks:
            # Other failures show in the exit status, which the launcher sees.
            atexit.register(lambda: self.leave(int(hasattr(sys, "last_value"))))
        return self._hooks

    def _begin(self, optimizers: list[Optimizer], called: nn.Module | None) -> "Hooks | None":
        raise NotImplementedError

    def rest(self) -> None:
        if self._hooks:
            self._hooks.rest()

    def leave(self, status: int) -> None:
        if status:
            launcher.mark_failed()
        hooks, self._hooks, self._optimizers = self._hooks, None, []
        if hooks:
            hooks.close(finished=not status)
            self._undo.close()
