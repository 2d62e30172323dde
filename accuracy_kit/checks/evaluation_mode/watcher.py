"""Follow the mode that the model runs in while gradients are on."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording


class Modes(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._modes: set[bool] = set()
        self._has_trained_in_mode = False

    def after_forward(self, module: nn.Module, output: Any, is_held: bool) -> None:
        if is_held and torch.is_grad_enabled():
            self._modes.add(module.training)

    def before_update(self, optimizer: Optimizer) -> None:
        if self.recording.steps == self.recording.first_step:
            self._has_trained_in_mode |= True in self._modes
        elif self._has_trained_in_mode and self._modes == {False}:
            self.recording.add_evidence("evaluation mode", True)
            self.recording.bus.remove(self)
        self._modes.clear()
