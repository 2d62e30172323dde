"""An object that lists its own shards, which a Recorder accepts in place of a model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch.optim import Optimizer

from accuracy_kit.capture.adapters.base import Adapter, Piece
from accuracy_kit_kernels.digest import Shard


@runtime_checkable
class ShardedState(Protocol):
    def parameter_names(self) -> Sequence[str]:
        """Of the whole model, in the order of use."""

    def shards(self, kind: str) -> Iterable[tuple[str, Shard]]:
        """This rank's pieces of `grad`, `weight`, `cast_weight`, `buffer` or `optimizer`, by name."""


class ListedShards(Adapter):
    name = "sharded state"
    torch_calls = ("step",)
    records_initial_optimizer_state = False
    uses_global_generators = False

    def __init__(self, state: ShardedState) -> None:
        super().__init__()
        self._state = state

    def pieces(self, kind: str, parameters: Sequence[torch.Tensor]) -> Iterator[Piece]:
        return iter(self._state.shards(kind))

    def optimizer_state(self, optimizer: Optimizer) -> Iterator[tuple[str, Piece]]:
        for name, shard in self._state.shards("optimizer"):
            weight, dot, key = name.rpartition(".")
            yield (key, (weight, shard)) if dot else ("", (name, shard))

    def buffers(self) -> Iterable[Piece]:
        return self._state.shards("buffer")

    def buffers_are_per_rank(self) -> bool:
        return False

    def names(self) -> Sequence[str]:
        return self._state.parameter_names()
