"""The reference training's adapter: its tensors under their canonical names, for the recorder and for checkpoints."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner

from accuracy_kit import checkpoints
from accuracy_kit.capture.adapters.base import Adapter, Events
from accuracy_kit.errors import RecordError
from accuracy_kit.parallel.collectives import World
from accuracy_kit.parallel.weight_group import WeightGroup
from accuracy_kit.reference.optimizer import MOMENTS, UnfusedAdamW
from accuracy_kit.reference.parallelize import ParallelModel
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import unintercepted

_REMEDY = "Give the [model] settings that it was saved with."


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
        """Every rank calls this. Of several copies of a shard, one is written."""
        self._world.agree("checkpoint")
        saver = _Saver(self._canonical(torch.tensor(self._optimizer.steps)))
        try:
            dcp.save({}, storage_writer=dcp.FileSystemWriter(folder), planner=saver, process_group=self._world.control)
        except dcp.CheckpointException as error:
            cause = str(next(iter(error.failures.values()))[0]).strip().split("\n")[0]
            raise RecordError(f"cannot save the checkpoint {folder}: {cause}. Check the disk's free space.") from None

    def load(self, folder: Path) -> None:
        """Fill the main weights and the optimizer, whatever layout saved them. The compute weights need a refresh."""
        tensors, steps = checkpoints.tensors_of_dcp(folder), torch.tensor(0)
        weights = {name.removeprefix("model.") for name in tensors if name.startswith("model.")}
        if unused := sorted(weights - set(self._model.names)):
            raise RecordError(f"the checkpoint {folder} has {unused[0]}, which the model lacks. {_REMEDY}")
        for name, (local, shape, offset) in self._canonical(steps):
            saved = tensors.get(name)
            if saved is None or (saved.shape, saved.dtype) != (shape, local.dtype):
                found = "nothing" if saved is None else f"{saved.dtype} {saved.shape}"
                needed = f"the model needs {local.dtype} {shape}"
                raise RecordError(f"the checkpoint {folder} has {found} for {name}, and {needed}. {_REMEDY}")
            box = tuple(slice(start, start + size) for start, size in zip(offset, local.shape, strict=True))
            local.detach().copy_(saved.read(box))
        for _ in range(int(steps)):
            self._optimizer.advance()

    def read_back(self, folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's share of a checkpoint's tensors, read back from the disk."""
        for name, saved in list(checkpoints.tensors_of_dcp(folder).items())[self._world.rank :: self._world.size]:
            yield name, saved.tensor()

    def _canonical(self, steps: torch.Tensor) -> list[tuple[str, Shard]]:
        shards = [("optimizer.step", Shard.whole(steps))]
        for main in (group.flat.main for group in self._model.groups):
            shards += [(f"model.{name}", shard) for name, shard in self.split(main, main)]
            for moment in MOMENTS:
                moments = self.split(main, self._optimizer.state[main][moment])
                shards += [(f"optimizer.{name}.{moment}", shard) for name, shard in moments]
        return shards


class _Saver(dcp.DefaultSavePlanner):
    """Writes shards that we place ourselves."""

    def __init__(self, shards: Iterable[tuple[str, Shard]]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = {metadata.MetadataIndex(name, shard.offset): shard for name, shard in shards}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, shard in self._shards.items():
            chunk = metadata.ChunkStorageMetadata(torch.Size(shard.offset), shard.local.shape)
            data = planner.TensorWriteData(chunk, metadata.TensorProperties(shard.local.dtype), torch.Size(shard.shape))
            items.append(dcp.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self._shards[index].local
