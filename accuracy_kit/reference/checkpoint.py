"""Save and load torch.distributed.checkpoint (DCP) folders from shards that we place ourselves."""

from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner

from accuracy_kit import checkpoints
from accuracy_kit.errors import RecordError
from accuracy_kit_kernels.digest import Shard

Shards = Iterable[tuple[str, Shard]]


def save(folder: Path, shards: Shards, group: torch.distributed.ProcessGroup | None) -> None:
    """Every rank of `group` calls this. Of several copies of a shard, one is written."""
    try:
        dcp.save({}, storage_writer=dcp.FileSystemWriter(folder), planner=_Saver(shards), process_group=group)
    except dcp.CheckpointException as error:
        raise RecordError(
            f"cannot save the checkpoint {folder}: {_cause(error)}. Check the disk's free space."
        ) from None


class Checkpoint:
    """A DCP folder, read by each rank on its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors = checkpoints.tensors_of_dcp(folder)

    def read(self, name: str) -> torch.Tensor:
        return self.tensors[name].tensor()

    def load(self, shards: Shards) -> None:
        """Fill shards in place, whatever layout saved them."""
        for name, (local, shape, offset) in shards:
            saved = self.tensors.get(name)
            if saved is None or (saved.shape, saved.dtype) != (shape, local.dtype):
                found = "nothing" if saved is None else f"{saved.dtype} {saved.shape}"
                raise RecordError(
                    f"the checkpoint {self.folder} has {found} for {name}, and the model needs "
                    f"{local.dtype} {shape}. Give the [model] settings that it was saved with."
                )
            box = tuple(slice(start, start + size) for start, size in zip(offset, local.shape, strict=True))
            local.detach().copy_(saved.read(box))


def _cause(error: dcp.CheckpointException) -> str:
    return str(next(iter(error.failures.values()))[0]).strip().split("\n")[0]


def _chunk(shard: Shard) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(torch.Size(shard.offset), shard.local.shape)


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, shards: Shards) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = {metadata.MetadataIndex(name, shard.offset): shard for name, shard in shards}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, shard in self._shards.items():
            data = planner.TensorWriteData(
                _chunk(shard), metadata.TensorProperties(shard.local.dtype), torch.Size(shard.shape)
            )
            items.append(dcp.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self._shards[index].local
