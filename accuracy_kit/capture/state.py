"""How the recorder reaches the tensors of a model that shards them by its own means."""

from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

from accuracy_kit_kernels.digest import Shard


@runtime_checkable
class ShardedState(Protocol):
    def parameter_names(self) -> Sequence[str]:
        """Of the whole model, in the order of use."""

    def shards(self, kind: str) -> Iterable[tuple[str, Shard]]:
        """This rank's pieces of `grad`, `weight`, `cast_weight`, `buffer` or `optimizer`, by name."""
