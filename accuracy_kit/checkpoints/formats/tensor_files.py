"""Read one file of a checkpoint into named entries."""

import pickle
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch

from accuracy_kit import text
from accuracy_kit.checkpoints import folders, pickles
from accuracy_kit.checkpoints.formats import (
    arrays,
    dcp,
    deepspeed,
    deepspeed_folders,
    documents,
    megatron,
    megatron_folders,
    rank_pieces,
    settings,
)
from accuracy_kit.checkpoints.stored import RawFile, Stored, entries_of
from accuracy_kit.errors import RecordError, gist

# The format from before torch 1.6 starts with a pickled number.
_OLD_STARTS = [pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol) for protocol in range(2, 6)]
_OF_THE_FORMAT = ("format", "DCP_SHARDING_INFO", "DCP_VERSION")


@dataclass
class Contents:
    entries: list[tuple[str, Any]]
    holds_pieces: bool = False
    """Whether the file says that its tensors are parts of larger ones."""
    notes: list[str] = field(default_factory=list)
    traits: dict[str, Any] = field(default_factory=dict)
    """What its format says about the whole checkpoint, by the names of `Traits`."""
    annotations: dict[str, str] = field(default_factory=dict)
    """The free text in a safetensors header."""


def read(file: Path) -> Contents:
    """What may hold tensors and cannot be taken apart becomes one entry, which is compared by its bytes."""
    if file.name == folders.DCP_METADATA:
        return _read_dcp(file.parent)
    if folders.is_dcp_metadata(file):
        return Contents(dcp.read_by_rank(file.parent))
    if folders.is_safetensors(file):
        return _read_safetensors(file)
    rank_pieces.require_only_tensors(file)
    if folders.is_config(file.name):
        return _read_config(file)
    if folders.is_trainer_state(file):
        return _read_trainer_state(file)
    if folders.is_numpy(file):
        return _read_numpy(file)
    if _is_plain_pickle(file):
        return _read_plain_pickle(file)
    if folders.is_meant_for_torch(file):
        return _read_torch_save(file)
    return _by_bytes(file) if folders.holds_other_tensors(file) else Contents(documents.read(file))


def read_arrays(file: Path) -> Contents:
    """Read an .npy or .npz file that is a checkpoint by itself."""
    contents = _unpacked({name: arrays.comparable(array) for name, array in arrays.load(file).items()})
    contents.traits = {"has_names": not folders.is_npy(file)}
    return contents


def read_pieces(files: Sequence[Path]) -> Contents:
    return Contents(rank_pieces.read_safetensors(files), notes=[rank_pieces.NO_SHAPES])


def read_megatron_rank(file: Path, ranks: int) -> Contents:
    """Read one of the `ranks` files of a legacy Megatron checkpoint."""
    contents = _read_torch_save(file)
    megatron.require_all_ranks(file, contents.entries, ranks)
    return Contents(contents.entries, traits=megatron.OWN_NAMES)


def read_deepspeed(files: Sequence[Path]) -> Contents:
    """Read the files of one tag."""
    models, optimizers = deepspeed_folders.models_among(files), deepspeed_folders.optimizers_among(files)
    saved = {}
    for file in files:
        with _loading(file):
            saved[file] = pickles.load_torch_save(file, _can_map(_zip_members(file)))
    of_models, of_optimizers = ([saved[file] for file in own] for own in (models, optimizers))
    is_stage_3 = deepspeed_folders.is_of_stage_3(models[0])
    entries = deepspeed.put_together(files[0].parent, of_models, of_optimizers, is_stage_3)
    notes = []
    if not optimizers and saved[models[0]].get("param_shapes"):
        notes.append("the ranks' optim_states.pt are missing, so the main weights and the optimizer are not compared")
    traits = {"is_rearranged": True, "has_compute_weights": not optimizers}
    return Contents(list(entries.items()), notes=notes, traits=traits | {"other_state": deepspeed.OTHER_STATE})


def _read_dcp(folder: Path) -> Contents:
    metadata = dcp.read_metadata(folder)
    is_torch_dist = megatron_folders.is_torch_dist(folder)
    if not is_torch_dist and not megatron.is_training_state(metadata):
        return Contents(dcp.read(folder, metadata))
    contents = Contents(dcp.read(folder, metadata, megatron.unpack), traits=megatron.OWN_NAMES)
    if is_torch_dist:
        contents.entries, contents.notes = megatron.as_logical(folder, metadata, contents.entries)
        contents.traits = megatron.MODEL_NAMES
        if (folder / megatron_folders.COMMON_STATE).exists():
            contents.entries += _read_torch_save(folder / megatron_folders.COMMON_STATE).entries
    return contents


def _by_bytes(file: Path) -> Contents:
    return Contents([("bytes", RawFile.of(file))])


def _unpacked(loaded: Any) -> Contents:
    return Contents(entries_of("", loaded))


def _read_safetensors(file: Path) -> Contents:
    try:
        with safetensors.safe_open(file, "pt") as opened:
            entries = [(name, Stored.whole(opened.get_tensor(name))) for name in list(opened.keys())]
            header = opened.metadata() or {}
            return Contents(
                entries,
                holds_pieces=any(map(any, rank_pieces.offsets_in(header).values())),
                traits={"has_annotations": True},
                annotations={key: header[key] for key in sorted(header) if key not in _OF_THE_FORMAT},
            )
    except Exception as error:
        raise rank_pieces.unreadable(file, error) from None


def _read_torch_save(file: Path) -> Contents:
    with _loading(file):
        members = _zip_members(file)
        if any(member.filename.partition("/")[2] == "constants.pkl" for member in members):  # TorchScript
            return _by_bytes(file)
        loaded = pickles.load_torch_save(file, _can_map(members))
        contents = _unpacked(loaded)
        has_tensors = any(isinstance(entry, Stored) for _, entry in contents.entries)
        if file.name == folders.TRAINING_ARGUMENTS and isinstance(loaded, pickles.Foreign) and not has_tensors:
            return Contents(settings.of_arguments(loaded))
        return contents


def _can_map(members: Sequence[zipfile.ZipInfo]) -> bool:
    return bool(members) and all(member.compress_type == zipfile.ZIP_STORED for member in members)


@contextmanager
def _loading(file: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RecordError:
        raise
    except Exception as error:
        raise RecordError(
            f"{file} is damaged, cut short or no torch.save file: {gist(error)}. Save or copy it again."
        ) from None


def _zip_members(file: Path) -> list[zipfile.ZipInfo]:
    if not text.start_of(file).startswith(b"PK"):
        return []
    with zipfile.ZipFile(file) as archive:
        return archive.infolist()


def _is_plain_pickle(file: Path) -> bool:
    start = text.start_of(file, 32)
    is_old_torch_save = any(start.startswith(old) or old.startswith(start) for old in _OLD_STARTS)
    return start.startswith(b"\x80") and not is_old_torch_save


def _read_plain_pickle(file: Path) -> Contents:
    try:
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            contents = _unpacked(pickles.load(stream, encoding="latin1"))
            has_more = bool(stream.read(1))
    except Exception:  # joblib, for one, writes raw arrays amid the pickle
        return _by_bytes(file)
    return _by_bytes(file) if has_more else contents


def _read_numpy(file: Path) -> Contents:
    """Beside weights, a file that cannot be taken apart into tensors is compared by its bytes."""
    try:
        return _unpacked(arrays.load(file))
    except Exception:  # arrays of objects, above all
        return _by_bytes(file)


def _read_config(file: Path) -> Contents:
    try:
        return Contents(settings.of_config(text.parse_json(file)))
    except (RecordError, AttributeError, RecursionError):  # JSON with comments, or no object
        return _by_bytes(file)


def _read_trainer_state(file: Path) -> Contents:
    try:
        return Contents(settings.of_trainer_state(text.parse_json(file)))
    except (RecordError, AttributeError, TypeError):  # cut short, or another tool's
        return _by_bytes(file)
