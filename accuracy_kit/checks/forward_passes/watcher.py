"""Follow the mode that the model trains in, and digest one weight of each copy that runs beside it."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.evaluations import parts_like
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import local_floats
from accuracy_kit_kernels.digest import summarize
from accuracy_kit_kernels.dispatch import unintercepted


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


class CopyCalls(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._witnesses = weakref.WeakKeyDictionary[nn.Module, tuple[int, str, str] | None]()
        """For a copy of a trained model: its number, the prefix within it, and the name of a trained weight."""
        self._count = 0
        self._ran: set[int] = set()

    def after_forward(self, module: nn.Module, output: Any, is_held: bool) -> None:
        if (not module._modules and not module._parameters) or type(module).__hash__ is None:
            return
        if module not in self._witnesses:
            self._witnesses[module] = self._witness_of(module)
        if (witness := self._witnesses[module]) and witness[0] not in self._ran:
            self._ran.add(witness[0])
            self._describe(module, *witness)

    def _witness_of(self, module: nn.Module) -> tuple[int, str, str] | None:
        trained = {id(item) for optimizer in self.recording.optimizers for item in parameters_of(optimizer)}
        if any(id(item) in trained for item in module.parameters()):
            return None
        for prefix, model in parts_like(module, self.recording.adapter.models.values()):
            weights = {name: item for name, item in modules.parameters_of({"": model}).items() if id(item) in trained}
            if learning := [name for name, item in weights.items() if item.requires_grad]:
                self._count += 1
                return self._count, prefix, max(learning, key=lambda name: weights[name].numel())
        return None

    @unintercepted
    def _describe(self, module: nn.Module, number: int, prefix: str, name: str) -> None:
        weight = local_floats(modules.parameters_of({"": module}).get(prefix + name))
        if weight is not None and weight.numel():
            lanes = summarize([weight.detach()], statistics=False).lanes
            self.recording.add_evidence("copy_ran", [number, name, lanes.view(torch.int16)])  # exact in FP32

    def before_update(self, optimizer: Optimizer) -> None:
        self._ran.clear()
