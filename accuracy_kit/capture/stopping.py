"""Stop a training once it has taken the steps that were asked for."""

from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from accuracy_kit.capture import graphs, launcher, patches
from accuracy_kit.launch import identity


class Stop(SystemExit):
    """The steps that were asked for are recorded."""


class StoppedTask(BaseException):
    """The same for Ray, which takes an exit for a crash and runs the task again."""


def stop(rank: int) -> NoReturn:
    if identity.is_ray_worker():
        launcher.stop_together(rank)
        raise StoppedTask("accuracy-kit has recorded the steps that were asked for")
    launcher.mark_stopped(rank)
    raise Stop(0)


class Unrecorded:
    """Goes on counting once the recorder has failed, since a job that was to take ten steps may be one of weeks."""

    def __init__(self, steps_left: int) -> None:
        self._left, self._rank = steps_left, launcher.place_in_launch()[0]
        self._counted: Optimizer | None = None
        register_optimizer_step_post_hook(self._after_step)
        patches.listen(self)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._counted = self._counted or optimizer
            self._left -= optimizer is self._counted

    def on_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module.training:
            self.on_backward(())

    def on_backward(self, losses: Any) -> None:
        if self._left <= 0 and not graphs.is_capturing():
            stop(self._rank)


def keep_counting(steps_done: int) -> None:
    if steps := launcher.profile().get("steps"):
        Unrecorded(steps - steps_done)
