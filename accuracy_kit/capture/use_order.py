"""Learn from the first step in which order the weights are used, which need not be the order that they were made in."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import modules, patches
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.recording import Recording

_Moment = tuple[int, float]
"""Autograd's count of operators, and then a count of module calls, which also runs on where gradients are off."""


class UseOrder(Listener):
    hears_captures = True

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._models = recording.adapter.models
        self._calls: dict[int, _Moment] = {}
        self._operators: dict[int, int] = {}
        self._undo = ExitStack()
        self._undo.enter_context(patches.hearing_every_module(self._on_module))

    def close(self) -> None:
        self._undo.close()

    def _on_module(self, module: nn.Module) -> None:
        self._calls.setdefault(id(module), (torch._C._autograd._get_sequence_nr(), len(self._calls)))

    def on_backward(self, roots: Sequence[torch.Tensor]) -> None:
        """Find the first operator that took each weight."""
        pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn]
        visited = set(pending)
        while pending:
            node = pending.pop()
            for source, _ in node.next_functions:
                if hasattr(source, "variable"):
                    key, moment = id(source.variable), node._sequence_nr()
                    self._operators[key] = min(moment, self._operators.get(key, moment))
                elif source is not None and source not in visited:
                    visited.add(source)
                    pending.append(source)

    def before_update(self, optimizer: Optimizer) -> None:
        self.close()
        self.recording.bus.remove(self)
        self.recording.journal.use_order = self._in_order(self.recording.adapter.names())

    def _in_order(self, names: Sequence[str]) -> list[str]:
        """The names in the order of their first use. One whose use was not seen stays behind its neighbour."""
        first_uses: dict[int, _Moment] = {}
        for _, module in modules.modules_of(self._models):
            for key in map(id, module._parameters.values()):
                moment = self._calls.get(id(module))
                # A module with parts may use its own weights at any time, and a ParameterList is never called.
                if (moment is None or module._modules) and key in self._operators:
                    moment = (self._operators[key], math.inf)
                if moment:
                    first_uses[key] = min(moment, first_uses.get(key, moment))
        parameters = modules.parameters_of(self._models)
        # FSDP1 takes the weights out of their modules.
        calls = {prefix: self._calls.get(id(module)) for prefix, module in modules.modules_of(self._models)}
        moments, latest = {}, (-1, 0.0)
        for name in names:
            moment = (
                first_uses.get(id(parameters[name])) if name in parameters else calls.get(name[: name.rfind(".") + 1])
            )
            moments[name] = latest = moment or latest
        return sorted(names, key=moments.__getitem__)
