"""Save and load torch.distributed.checkpoint (DCP) folders from shards that we place ourselves."""

import pathlib
import pickle
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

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
        self._metadata = read_metadata(folder)
        self.tensors = {
            name: entry
            for name, entry in sorted(self._metadata.state_dict_metadata.items())
            if isinstance(entry, metadata.TensorStorageMetadata)
        }

    def read(self, name: str) -> torch.Tensor:
        tensor = torch.empty(self.tensors[name].size, dtype=self.tensors[name].properties.dtype)
        self.load([(name, Shard.whole(tensor))])
        return tensor

    def load(self, shards: Shards) -> None:
        """Fill shards in place, whatever layout saved them."""
        shards = list(shards)
        for name, shard in shards:
            entry = self.tensors.get(name)
            if entry is None or (tuple(entry.size), entry.properties.dtype) != (shard.shape, shard.local.dtype):
                found = "nothing" if entry is None else f"{entry.properties.dtype} {tuple(entry.size)}"
                raise RecordError(
                    f"the checkpoint {self.folder} has {found} for {name}, and the model needs "
                    f"{shard.local.dtype} {shard.shape}. Give the [model] settings that it was saved with."
                )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                reader = _Reader(self.folder, self._metadata)
                dcp.load({}, storage_reader=reader, planner=_Loader(shards, self.tensors), no_dist=True)
        except dcp.CheckpointException as error:
            raise RecordError(f"the checkpoint {self.folder} is damaged: {_cause(error)}. Save it again.") from None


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


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Shards, saved: dict[str, metadata.TensorStorageMetadata]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = {metadata.MetadataIndex(name, shard.offset): shard for name, shard in shards}
        self._saved = saved

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for index, shard in self._shards.items():
            reads = create_read_items_for_chunk_list(index.fqn, self._saved[index.fqn], [_chunk(shard)])
            if sum(read.lengths.numel() for read in reads) != shard.local.numel():
                raise RecordError(f"its pieces of {index.fqn} do not cover the tensor exactly once")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self._shards[index].local


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, parsed: dcp.Metadata) -> None:
        super().__init__(folder)
        self._parsed = parsed

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._parsed


class _MetadataUnpickler(pickle.Unpickler):
    """DCP's metadata is a pickle, which could name any function. Allow only its own plain types."""

    def find_class(self, module: str, name: str) -> Any:
        if module == metadata.__name__ and getattr(getattr(metadata, name, None), "__module__", None) == module:
            return getattr(metadata, name)
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):
            return pathlib.PurePath
        if (module, name) == (filesystem.__name__, "_StorageInfo"):
            return filesystem._StorageInfo
        if (module, name) == ("torch.serialization", "_get_layout"):
            return torch.serialization._get_layout
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of DCP's format")


def read_metadata(folder: Path) -> dcp.Metadata:
    try:
        with (folder / ".metadata").open("rb") as file:
            parsed = _MetadataUnpickler(file).load()
        outside = [
            info.relative_path
            for info in parsed.storage_data.values()
            if Path(info.relative_path).name != info.relative_path
        ]
    except FileNotFoundError:
        raise RecordError(f"{folder} is not a checkpoint: it has no .metadata. Give a finished run's folder.") from None
    except Exception as error:
        raise RecordError(f"{folder / '.metadata'} cannot be read: {error}. Save the checkpoint again.") from None
    if outside:
        raise RecordError(f"the checkpoint {folder} points outside itself, to {outside[0]}. Save it again.")
    return parsed
