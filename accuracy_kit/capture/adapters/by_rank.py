"""The fallback for a framework whose adapter does not know the release or the set-up. It guesses nothing."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accuracy_kit.capture import dtensors, launcher
from accuracy_kit.capture.adapters.base import Piece, Training
from accuracy_kit.capture.adapters.plain_torch import PlainTorch
from accuracy_kit.capture.subclasses import is_wrapped
from accuracy_kit.capture.tensors import are_dense, is_freed
from accuracy_kit.errors import CapabilityError


class ByRank(PlainTorch):
    """Each rank's tensors are its own, as they lie in its memory. Those that lie in none are left out."""

    name = "torch by rank"

    def __init__(self, training: Training, framework: str, problem: str) -> None:
        if launcher.demands_reproducible_norm():
            raise CapabilityError(
                f"the profile demands a reproducible norm, but the adapter for {framework} cannot see or replace this "
                f"training's: {problem}. Use a release that the docs list, or unset accuracy_mode and components.norm."
            )
        self._inner = [inner for outer in training.optimizers for inner in _torch_optimizers_in(outer)]
        super().__init__(training._replace(optimizers=self._inner))
        self.unseen["framework"] = (
            f"the adapter for {framework} does not know this release or set-up: {problem}. So each rank's tensors are "
            "recorded as they lie, and its norms and compute weights are missing. Use a release that the docs list, "
            "or write an accuracy_kit.Adapter"
        )

    def optimizers(self, training: Training) -> Sequence[Optimizer]:
        return self._inner

    def is_per_rank(self, name: str) -> bool:
        return True

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        return iter(readable(super().pieces(kind, parameters)))

    def compute_weights(self, module: nn.Module | None) -> Iterable[Piece]:
        return ()

    def optimizer_state(self, optimizer: Any) -> Iterator[tuple[str, Piece]]:
        return ((key, local) for key, piece in super().optimizer_state(optimizer) for local in readable([piece]))

    def untrained(self, optimizers: Sequence[Any]) -> Sequence[Any]:
        return readable(super().untrained(optimizers))

    def exit_weights(self, optimizers: Sequence[Any]) -> Iterable[Piece]:
        return readable(super().exit_weights(optimizers))

    def stranded_gradients(self, optimizers: Sequence[Any]) -> Iterable[Piece]:
        return ()


def readable(pieces: Iterable[Any]) -> list[Piece]:
    local = ((name, dtensors.local_or_itself(item)) for name, item in pieces)
    return [
        (name, tensor) for name, tensor in local if is_wrapped(tensor) or (are_dense([tensor]) and not is_freed(tensor))
    ]


def _torch_optimizers_in(optimizer: Any) -> list[Optimizer]:
    """A Recorder is given the framework's optimizer, which keeps torch's in a chain or as an attribute."""
    if isinstance(optimizer, Optimizer):
        return [optimizer]
    links = vars(optimizer).get("chained_optimizers") or [vars(optimizer).get("optimizer")]
    return [inner for link in links if link is not None for inner in _torch_optimizers_in(link)]
