"""Read one file of a checkpoint into named entries."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from accuracy_kit.errors import RecordError
from accuracy_kit.readers import text
from accuracy_kit.readers.checkpoints import (
    dcp,
    deepspeed,
    deepspeed_folders,
    folders,
    megatron,
    megatron_folders,
    pickles,
)
from accuracy_kit.readers.checkpoints.stored import RawFile, Stored, leaves

# The format from before torch 1.6 starts with a pickled number.
_OLD_STARTS = [pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol) for protocol in range(2, 6)]
_PLACE_KEY = re.compile(r"(^|_)(path|dir|file)$")
_LOADING_KEYS = ("is_local", "local_files_only")


@dataclass
class Contents:
    entries: list[tuple[str, Any]]
    foreign: set[str] = field(default_factory=set)
    """The classes and functions that stand-ins replaced."""
    is_plain_pickle: bool = False
    notes: list[str] = field(default_factory=list)
    traits: dict[str, Any] = field(default_factory=dict)
    """What its format says about the whole checkpoint, by the names of `Traits`."""

    @property
    def is_worth_comparing(self) -> bool:
        """Pickled arguments and histories hold no tensor, and differ between equal saves."""
        has_data = any(isinstance(entry, Stored | RawFile | bytes | bytearray) for _, entry in self.entries)
        return has_data or not (self.foreign or self.is_plain_pickle)


def read(file: Path) -> Contents:
    """What may hold tensors and cannot be taken apart becomes one entry, which is compared by its bytes."""
    if file.name == folders.DCP_METADATA:
        return _read_dcp(file.parent)
    if folders.is_safetensors(file):
        return _read_safetensors(file)
    if folders.is_settings(file.name):
        return _read_settings(file)
    if folders.is_numpy(file):
        return _read_numpy(file)
    if _is_plain_pickle(file):
        return _read_plain_pickle(file)
    if folders.is_meant_for_torch(file):
        return _read_torch_save(file)
    return _by_bytes(file)


def read_as_saved(file: Path) -> Contents:
    """Read a file as if nothing were known of its framework."""
    return Contents(dcp.read(file.parent)) if file.name == folders.DCP_METADATA else read(file)


def read_megatron_rank(file: Path, ranks: int) -> Contents:
    """Read one of the `ranks` files of a legacy Megatron checkpoint."""
    contents = _read_torch_save(file)
    megatron.require_all_ranks(file, contents.entries, ranks)
    entries, notes = megatron.without_arguments(contents.entries)
    return Contents(entries, contents.foreign, notes=notes, traits=megatron.OWN_NAMES)


def read_deepspeed(files: Sequence[Path]) -> Contents:
    """Read the files of one tag."""
    models, optimizers = deepspeed_folders.models_among(files), deepspeed_folders.optimizers_among(files)
    saved, objects = {}, dict[int, pickles.Foreign]()
    for file in files:
        with _loading(file):
            saved[file] = pickles.load_torch_save(file, _can_map(_zip_members(file)))
    of_models, of_optimizers = ([saved[file] for file in own] for own in (models, optimizers))
    is_stage_3 = deepspeed_folders.is_of_stage_3(models[0])
    entries = deepspeed.put_together(files[0].parent, of_models, of_optimizers, is_stage_3, objects)
    notes = [deepspeed.NOTE]
    if not optimizers and saved[models[0]].get("param_shapes"):
        notes.append("the ranks' optim_states.pt are missing, so the main weights and the optimizer are not compared")
    # The first release took a lone file for a plain one, and refused all other tags.
    traits = {"is_rearranged": len(files) == 1, "has_compute_weights": not optimizers}
    foreign = {found.origin for found in objects.values()}
    return Contents(list(entries.items()), foreign, notes=notes, traits=traits | {"other_state": deepspeed.OTHER_STATE})


def _read_dcp(folder: Path) -> Contents:
    metadata = dcp.read_metadata(folder)
    is_torch_dist = megatron_folders.is_torch_dist(folder)
    if not is_torch_dist and not megatron.is_training_state(metadata):
        return Contents(dcp.read(folder, metadata))
    objects: dict[int, pickles.Foreign] = {}
    entries = dcp.read(folder, metadata, partial(megatron.unpack, objects))
    contents = Contents(entries, {found.origin for found in objects.values()}, traits=megatron.OWN_NAMES)
    if is_torch_dist:
        contents.entries, contents.notes = megatron.as_logical(folder, metadata, entries)
        contents.traits = megatron.MODEL_NAMES
        if (folder / megatron_folders.COMMON_STATE).exists():
            common = _read_torch_save(folder / megatron_folders.COMMON_STATE)
            contents.entries += common.entries
            contents.foreign |= common.foreign
    contents.entries, notes = megatron.without_arguments(contents.entries)
    contents.notes += notes
    return contents


def _by_bytes(file: Path) -> Contents:
    return Contents([("bytes", RawFile.of(file))])


def _unpacked(loaded: Any) -> Contents:
    objects: dict[int, pickles.Foreign] = {}
    entries = list(leaves("", loaded, objects))
    return Contents(entries, {found.origin for found in objects.values()})


def _read_safetensors(file: Path) -> Contents:
    try:
        with safetensors.safe_open(file, "pt") as opened:
            return Contents([(name, Stored.whole(opened.get_tensor(name))) for name in list(opened.keys())])
    except Exception as error:
        raise RecordError(
            f"{file} is a damaged or cut safetensors file: {_gist(error)}. Save or copy it again."
        ) from None


def _read_torch_save(file: Path) -> Contents:
    with _loading(file):
        members = _zip_members(file)
        if any(member.filename.partition("/")[2] == "constants.pkl" for member in members):  # TorchScript
            return _by_bytes(file)
        return _unpacked(pickles.load_torch_save(file, _can_map(members)))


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
            f"{file} is damaged, cut short or no torch.save file: {_gist(error)}. Save or copy it again."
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
    contents.is_plain_pickle = True
    return _by_bytes(file) if has_more else contents


def _read_numpy(file: Path) -> Contents:
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _unpacked(loaded)
        with loaded:
            return _unpacked(dict(loaded))
    except Exception:  # arrays of objects, above all
        return _by_bytes(file)


def _read_settings(file: Path) -> Contents:
    try:
        return _unpacked(dict(_lasting_settings(text.parse_json(file))))
    except (RecordError, AttributeError, RecursionError):  # JSON with comments, or no object
        return _by_bytes(file)


def _lasting_settings(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Leave out what differs between equal saves: versions, paths, and the order of sets."""
    for key, value in settings.items():
        if value is None or key.startswith("_") or key in _LOADING_KEYS:
            continue
        if isinstance(value, str) and _is_version_or_place(key, value):
            continue
        if isinstance(value, dict):
            value = dict(_lasting_settings(value))
        elif isinstance(value, list) and key.endswith("_modules"):  # PEFT keeps them in sets
            value = sorted(value, key=repr)
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        yield key, value


def _is_version_or_place(key: str, value: str) -> bool:
    is_version = key.endswith("_version") and re.match(r"\d+\.\d+\.", value)
    return bool(is_version or _PLACE_KEY.search(key))


def _gist(error: Exception) -> str:
    message = str(error).strip() or type(error).__name__
    return message.split("\n")[0].split(". ")[0][:200]
