"""Find the weights of which this rank holds a copy that it neither runs nor trains."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording


class Spares(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._used: set[int] = set()
        """The parameters of the modules that run before the first update."""

    def after_forward(self, module: nn.Module, output: Any, is_held: bool) -> None:
        if is_held and self.recording.ranks > 1:
            self._used.update(map(id, module.parameters()))

    def before_update(self, optimizer: Optimizer) -> None:
        recording = self.recording
        recording.bus.remove(self)
        if self._used:
            untrained = recording.adapter.untrained(recording.optimizers)
            idle = (named for named in untrained if isinstance(named[1], nn.Parameter) and named[1].grad is None)
            spares = [name for name, item in idle if item.requires_grad and id(item) not in self._used]
            recording.add_evidence("spares", spares)
