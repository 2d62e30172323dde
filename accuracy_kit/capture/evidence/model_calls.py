"""Follow which parts of the model run, in which mode, and the copies of it that run beside it."""

import weakref

import torch
from torch import nn

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.evaluations import parts_like
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import local_floats
from accuracy_kit_kernels.digest import summarize
from accuracy_kit_kernels.dispatch import unintercepted


class ModelCalls:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._modes: set[bool] = set()
        self._has_trained_in_mode = False
        self._witnesses = weakref.WeakKeyDictionary[nn.Module, tuple[int, str, str] | None]()
        """For a copy of a trained model: its number, the prefix within it, and the name of a trained weight."""
        self._count = 0
        self._ran: set[int] = set()
        self._used: set[int] | None = set() if recording.ranks > 1 else None
        """The parameters of the modules that run before the first update."""

    def after_forward(self, module: nn.Module, is_held: bool) -> None:
        if is_held and torch.is_grad_enabled():
            self._modes.add(module.training)
        if is_held and self._used is not None:
            self._used.update(map(id, module.parameters()))
        if (not module._modules and not module._parameters) or type(module).__hash__ is None:
            return
        if module not in self._witnesses:
            self._witnesses[module] = self._witness_of(module)
        if (witness := self._witnesses[module]) and witness[0] not in self._ran:
            self._ran.add(witness[0])
            self._describe(module, *witness)

    def _witness_of(self, module: nn.Module) -> tuple[int, str, str] | None:
        trained = {id(item) for optimizer in self._recording.optimizers for item in parameters_of(optimizer)}
        if any(id(item) in trained for item in module.parameters()):
            return None
        for prefix, model in parts_like(module, self._recording.adapter.models.values()):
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
            self._recording.journal.add_evidence("copy_ran", [number, name, lanes])

    def before_update(self) -> None:
        recording = self._recording
        if self._used:
            untrained = recording.adapter.untrained(recording.optimizers)
            idle = (named for named in untrained if isinstance(named[1], nn.Parameter) and named[1].grad is None)
            spares = [name for name, item in idle if item.requires_grad and id(item) not in self._used]
            recording.journal.add_evidence("spares", spares)
        self._used = None
        if recording.steps == recording.first_step:
            self._has_trained_in_mode |= True in self._modes
        elif self._has_trained_in_mode and self._modes == {False}:
            self._has_trained_in_mode = False
            recording.observe(
                None,
                f"step {recording.steps + 1} trains in evaluation mode, and the first did not. That is right only if "
                "dropout and batch statistics are meant to stop there",
            )
        self._modes.clear()
        self._ran.clear()
