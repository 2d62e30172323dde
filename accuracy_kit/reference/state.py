"""The reference training's adapter: its tensors under their canonical names, for the recorder and for checkpoints."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from accuracy_kit.capture.adapters.base import Adapter, Events
from accuracy_kit.errors import RecordError
from accuracy_kit.parallel.collectives import World
from accuracy_kit.parallel.weight_group import WeightGroup
from accuracy_kit.reference.checkpoint import Checkpoint, save
from accuracy_kit.reference.optimizer import MOMENTS, UnfusedAdamW
from accuracy_kit.reference.parallelize import ParallelModel
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import unintercepted

_STEP = "optimizer.step"


class State(Adapter):
    name = "reference"
    torch_calls = ("step",)
    records_initial_optimizer_state = False
    records_exit_weights = False  # its checkpoint is read back
    uses_global_generators = False

    def __init__(self, model: ParallelModel, optimizer: UnfusedAdamW, world: World) -> None:
        super().__init__({"": model.model})
        self._model, self._optimizer, self._world = model, optimizer, world
        self._groups = {id(group.flat.main): group for group in model.groups}
        self._events: Events | None = None

    def names(self) -> Sequence[str]:
        return self._model.names

    @unintercepted
    def split(self, parameter: torch.Tensor, tensor: torch.Tensor) -> list[tuple[str, Shard]]:
        return list(self._groups[id(parameter)].shards(tensor))

    def compute_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return self._groups[id(parameter)].flat.compute.dtype

    def watch(self, events: Events) -> None:
        self._events = events

    @unintercepted
    def on_gather(self, group: WeightGroup) -> None:
        if self._events:
            shards = (shard for weight, value in group.values.items() for shard in weight.local_shards(value))
            self._events.compute_weights(shards)

    def save(self, folder: Path) -> None:
        self._world.agree("checkpoint")
        save(folder, self._canonical(torch.tensor(self._optimizer.steps)), self._world.control)

    def load(self, folder: Path) -> None:
        """Fill the main weights and the optimizer. The compute weights then need a refresh."""
        checkpoint, steps = Checkpoint(folder), torch.tensor(0)
        saved = {name.removeprefix("model.") for name in checkpoint.tensors if name.startswith("model.")}
        if unused := sorted(saved - set(self._model.names)):
            raise RecordError(
                f"the checkpoint {folder} has {unused[0]}, which the model lacks. "
                "Give the [model] settings that it was saved with."
            )
        checkpoint.load(self._canonical(steps))
        for _ in range(int(steps)):
            self._optimizer.advance()

    def read_back(self, folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's share of a checkpoint's tensors, read back from the disk."""
        checkpoint = Checkpoint(folder)
        for name in list(checkpoint.tensors)[self._world.rank :: self._world.size]:
            yield name, checkpoint.read(name)

    def _canonical(self, steps: torch.Tensor) -> list[tuple[str, Shard]]:
        shards = [(_STEP, Shard.whole(steps))]
        for main in (group.flat.main for group in self._model.groups):
            shards += [(f"model.{name}", shard) for name, shard in self.split(main, main)]
            for moment in MOMENTS:
                moments = self.split(main, self._optimizer.state[main][moment])
                shards += [(f"optimizer.{name}.{moment}", shard) for name, shard in moments]
        return shards
