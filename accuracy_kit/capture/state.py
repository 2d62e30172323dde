"""Record a model that shards its tensors by its own means."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch.optim import Optimizer

from accuracy_kit.capture.recording import Recording
from accuracy_kit_kernels.digest import Shard


@runtime_checkable
class ShardedState(Protocol):
    def parameter_names(self) -> Sequence[str]:
        """Of the whole model, in the order of use."""

    def shards(self, kind: str) -> Iterable[tuple[str, Shard]]:
        """This rank's pieces of `grad`, `weight`, `cast_weight`, `buffer` or `optimizer`, by name."""


class StateRecording(Recording):
    def __init__(
        self,
        out: Path,
        state: ShardedState,
        optimizers: list[Optimizer],
        every: int,
        first_step: int,
        facts: Mapping[str, Any],
    ) -> None:
        self._state, self._has_gradients = state, False
        super().__init__(out, optimizers, every, first_step, facts)

    def add_gradients(self, parameters: Iterable[torch.Tensor] | None = None) -> None:
        self._has_gradients = True
        if self.is_due:
            self.add_tensors(["grad"], self._state.shards("grad"))

    def _record_final_gradients(self, optimizer: Optimizer) -> None:
        kinds = ["clipped_grad"] if self._has_gradients else ["grad", "clipped_grad"]
        self.add_tensors(kinds, self._state.shards("grad"))

    def _record_state(self, optimizers: Sequence[Optimizer], with_the_rest: bool = True, initial: bool = False) -> None:
        self.journal.order = self._state.parameter_names()
        for kind in ("weight", "cast_weight", "buffer", *([] if initial else ["optimizer"])):
            self.add_tensors([kind], self._state.shards(kind))

    def _end_update(self) -> None:
        self._has_gradients = False
