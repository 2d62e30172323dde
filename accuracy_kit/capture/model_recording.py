"""Record ordinary modules."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from accuracy_kit import portable
from accuracy_kit.capture import environment
from accuracy_kit.capture.generators import Generators
from accuracy_kit.capture.models import Models, Named, parameters_of
from accuracy_kit.capture.options import Options
from accuracy_kit.capture.recording import Recording


class ModelRecording(Recording):
    def __init__(
        self,
        out: Path,
        models: Models,
        optimizers: list[Optimizer],
        options: Options,
        first_step: int,
        facts: Mapping[str, Any],
    ) -> None:
        self.models = models
        self._has_gradients: set[str] = set()
        self._generators = Generators()
        self._is_portable = True
        self._is_described_as_portable = portable.is_active()
        self._has_environment = "environment" in facts
        self._news: dict[str, Any] = {}
        super().__init__(out, optimizers, options.every, first_step, {**facts, "profile": {"record": asdict(options)}})

    def note_numerics(self) -> None:
        """The record claims portable numerics only if every forward, backward, clipping and update had them."""
        self._is_portable = is_portable = self._is_portable and portable.is_active()
        if is_portable != self._is_described_as_portable and not self._has_environment:
            self._is_described_as_portable = is_portable
            self._news["environment"] = environment.describe(self._device, is_portable)

    def begin_update(self, optimizer: Optimizer) -> None:
        super().begin_update(optimizer)
        self.note_numerics()

    def add_gradients(self, parameters: Iterable[torch.Tensor] | None = None) -> None:
        if self.is_due:
            everything = (parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer))
            named = self.models.named(everything if parameters is None else parameters)
            self.add_tensors(["grad"], self._unseen(_gradients(named)))

    def _record_final_gradients(self, optimizer: Optimizer) -> None:
        self.models.refresh(self.optimizers)
        gradients = _gradients(self.models.named(parameters_of(optimizer)))
        self.add_tensors(["clipped_grad"], [named for named in gradients if named[0] in self._has_gradients])
        self.add_tensors(["grad", "clipped_grad"], self._unseen(gradients))
        self.add_tensors(["grad"], self._unseen(_gradients(self.models.untrained(self.optimizers))))

    def _unseen(self, gradients: list[Named]) -> list[Named]:
        unseen = [(name, gradient) for name, gradient in gradients if name not in self._has_gradients]
        self._has_gradients.update(name for name, _ in unseen)
        return unseen

    def _record_state(self, optimizers: Sequence[Optimizer], with_the_rest: bool = True, initial: bool = False) -> None:
        models = self.models
        self.journal.order = models.names()
        weights = models.named(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))
        self.add_tensors(["weight"], weights + models.untrained(self.optimizers) if with_the_rest else weights)
        if with_the_rest:
            # Buffers such as BatchNorm's statistics rightly differ from rank to rank.
            self.add_tensors(["buffer"], models.buffers(), per_rank=True)
        for optimizer in optimizers:
            self.add_tensors(["optimizer"], models.optimizer_state(optimizer))

    def _end_update(self) -> None:
        self.add_tensors(["rng"], self._generators.drawn(), per_rank=True)
        self._has_gradients.clear()

    def _own_among(self, names: Sequence[str]) -> Collection[str]:
        return set(filter(self.models.is_per_rank, names)) if self.models.has_per_rank else ()

    def _facts_of_step(self) -> dict[str, Any]:
        news, self._news = self._news, {}
        return {"ties": list(self.models.ties), **news}


def _gradients(parameters: Iterable[Named]) -> list[Named]:
    return [(name, gradient) for name, parameter in parameters if (gradient := parameter.grad) is not None]
