"""How the recorder reaches a training's tensors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

import torch

from accuracy_kit.capture.tensors import shards_of
from accuracy_kit_kernels.digest import Shard


@runtime_checkable
class ShardedState(Protocol):
    """A model that shards its tensors by its own means, and can say where its pieces lie."""

    def parameter_names(self) -> Sequence[str]:
        """Of the whole model, in the order of use."""

    def shards(self, kind: str) -> Iterable[tuple[str, Shard]]:
        """This rank's pieces of `grad`, `weight`, `cast_weight`, `buffer` or `optimizer`, by name."""


class ModuleState:
    """An ordinary module and its optimizer."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer = model, optimizer

    def parameter_names(self) -> list[str]:
        return [name for name, _ in self._model.named_parameters()]

    def shards(self, kind: str) -> Iterator[tuple[str, Shard]]:
        for name, tensor in self._tensors(kind):
            if isinstance(tensor, torch.Tensor):
                yield from ((name, shard) for shard in shards_of(tensor))

    def _tensors(self, kind: str) -> Iterator[tuple[str, object]]:
        if kind == "buffer":
            yield from self._model.named_buffers()
        for name, parameter in self._model.named_parameters():
            if kind == "weight":
                yield name, parameter
            elif kind == "grad":
                yield name, parameter.grad
            elif kind == "optimizer":
                yield from ((f"{name}.{key}", value) for key, value in self._optimizer.state.get(parameter, {}).items())
