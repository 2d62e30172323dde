"""Watch a job that knows nothing of accuracy-kit. Little is loaded until one of its processes trains."""

from typing import TYPE_CHECKING

from torch import nn
from torch.optim import Optimizer

from accuracy_kit.observing.starter import Starter

if TYPE_CHECKING:
    from accuracy_kit.capture.hooks import Hooks


class _Starter(Starter):
    def _begin(self, optimizers: list[Optimizer], called: nn.Module | None) -> "Hooks | None":
        self._shield.demanded = ()
        return self._shield.run(self._watch, optimizers, called)

    def _watch(self, optimizers: list[Optimizer], called: nn.Module | None) -> "Hooks":
        from accuracy_kit.observing import session

        return session.begin_watching(session.Training(optimizers, called=called), self._shield)


def start() -> None:
    _Starter()
