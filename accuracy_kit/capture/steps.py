"""Tell a recording when its optimizers step."""

import math
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from accuracy_kit.capture import session
from accuracy_kit.capture.recording import Recording


class Stop(SystemExit):
    """The steps that were asked for are recorded."""


class StepWatcher:
    def __init__(self, recording: Recording, wrap_hook: Callable[[Any], Any] = lambda hook: hook) -> None:
        self.recording, self._wrap_hook = recording, wrap_hook
        self._process = os.getpid()
        self._last_step = session.profile().get("steps") or math.inf
        self._hooks = ExitStack()
        self._nested: list[Optimizer] = []
        self._awaits_gradients = False
        for optimizer in recording.optimizers:
            self.watch(optimizer)

    def watch(self, optimizer: Optimizer) -> None:
        self._hooks.enter_context(optimizer.register_step_pre_hook(self._wrap_hook(self._before_step)))
        self._hooks.enter_context(optimizer.register_step_post_hook(self._wrap_hook(self._after_step)))

    def close(self, finished: bool) -> None:
        self._hooks.close()
        if self._is_home():
            self.recording.close(finished)

    def _is_home(self) -> bool:
        """A data loader's forked workers inherit the hooks."""
        return os.getpid() == self._process

    def _stop_if_done(self) -> None:
        """Only as the next step begins, so that the script can still log and save the last one."""
        if self.recording.steps >= self._last_step:
            session.mark_stopped(self.recording.rank)
            raise Stop(0)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_within_another_step():
            self._nested.append(optimizer)
            return None
        self.recording.begin_update(optimizer)
        self._stop_if_done()
        self._awaits_gradients = True
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._gradients_are_final(optimizer)
            return None

        # With a closure, as under Lightning, the forward and backward happen inside the step.
        def watched(*arguments: Any, **options: Any) -> Any:
            loss = closure(*arguments, **options)
            self._gradients_are_final(optimizer)
            return loss

        return (
            (args, kwargs | {"closure": watched}) if kwargs.get("closure") else ((args[0], watched, *args[2:]), kwargs)
        )

    def _gradients_are_final(self, optimizer: Optimizer) -> None:
        if self._awaits_gradients:
            self._awaits_gradients = False
            self.recording.before_update(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not _is_within_another_step():
            self._end_step(optimizer)

    def _end_step(self, optimizer: Optimizer) -> None:
        nested, self._nested = self._nested, []
        self.recording.after_update(optimizer, nested)


def _is_within_another_step() -> bool:
    """Read off the stack: a counter would stay raised after a step that threw an exception."""
    names = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(name == "Optimizer.profile_hook_step.<locals>.wrapper" for name in names) > 1


def unwrapped_optimizer(optimizer: Any) -> Optimizer:
    """Accelerate and Lightning hand out stand-ins that pass each call on."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return unwrapped_optimizer(inner) if isinstance(inner, Optimizer) else optimizer
