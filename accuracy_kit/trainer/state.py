"""The training's tensors under their canonical names, for the recorder and for checkpoints."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from accuracy_kit.errors import RecordError
from accuracy_kit.parallel.collectives import World
from accuracy_kit.trainer.checkpoint import Checkpoint, save
from accuracy_kit.trainer.optimizer import MOMENTS, UnfusedAdamW
from accuracy_kit.trainer.parallelize import ParallelModel
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import unintercepted

_STEP = "optimizer.step"


class State:
    def __init__(self, model: ParallelModel, optimizer: UnfusedAdamW, world: World) -> None:
        self._model, self._optimizer, self._world = model, optimizer, world

    def parameter_names(self) -> Sequence[str]:
        return self._model.names

    @unintercepted
    def shards(self, kind: str) -> list[tuple[str, Shard]]:
        shards = []
        for group in self._model.groups:
            main = group.flat.main
            if kind == "weight":
                shards += group.shards(main)
            elif kind == "cast_weight":
                shards += group.shards(main.to(group.flat.compute.dtype))
            elif kind == "grad" and main.grad is not None:
                shards += group.shards(main.grad)
            elif kind == "optimizer":
                for moment in MOMENTS:
                    moments = group.shards(self._optimizer.state[main][moment])
                    shards += [(f"{name}.{moment}", shard) for name, shard in moments]
        return shards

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

    def as_saved(self, folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's share of a checkpoint's tensors, read back from the disk."""
        checkpoint = Checkpoint(folder)
        for name in list(checkpoint.tensors)[self._world.rank :: self._world.size]:
            yield name, checkpoint.read(name)

    def _canonical(self, steps: torch.Tensor) -> list[tuple[str, Shard]]:
        return [
            *((f"model.{name}", shard) for name, shard in self.shards("weight")),
            *((f"optimizer.{name}", shard) for name, shard in self.shards("optimizer")),
            (_STEP, Shard.whole(steps)),
        ]
