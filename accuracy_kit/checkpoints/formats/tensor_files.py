"""Read one file of a checkpoint, or the files of its weights, into named entries."""

import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from accuracy_kit import text
from accuracy_kit.checkpoints import file_kinds, folders, pickles
from accuracy_kit.checkpoints.formats import dcp, deepspeed, documents, megatron
from accuracy_kit.checkpoints.source import Files, History
from accuracy_kit.checkpoints.stored import Entries, Opaque, RawFile, Stored, entries_of, refusing, unwrapped
from accuracy_kit.errors import RecordError
from accuracy_kit.records import digests, limits

# The format from before torch 1.6 starts with a pickled number.
_OLD_STARTS = [pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol) for protocol in range(2, 6)]
_OF_THE_FORMAT = ("format", "DCP_SHARDING_INFO", "DCP_VERSION")
_DAMAGED = "is damaged, cut short or no torch.save file"
_SETS = ("target_modules", "exclude_modules", "target_parameters")  # PEFT writes them in any order


class Contents(NamedTuple):
    entries: Entries
    notes: Sequence[str] = ()
    files: Files = Files()
    """What its format says about the whole checkpoint."""
    holds_pieces: bool = False
    """Whether the file says that its tensors are parts of larger ones."""
    annotations: Mapping[str, str] = {}
    """The free text in a safetensors header."""


def read_weights(found: folders.CheckpointFiles) -> Iterator[tuple[Path, Contents]]:
    """Files that are read together come under the first of them."""
    first = found.files[0]
    if found.form == "deepspeed":
        yield first, _read_deepspeed(found.files)
    elif found.is_in_pieces:
        yield first, Contents(dcp.read_safetensors(found.files), [dcp.NO_SHAPES])
    elif found.form == "numpy":
        entries = entries_of("", {name: _comparable(array) for name, array in _arrays(first).items()})
        yield first, Contents(entries, files=Files(has_names=not file_kinds.is_npy(first)))
    elif found.form == "megatron_ranks":
        for file in found.files:
            megatron.require_all_ranks(file, entries := _read_torch_save(file), len(found.files))
            entries = [(f"{file.parent.name}.{name}", entry) for name, entry in entries]
            yield file, Contents(entries, files=megatron.OWN_NAMES)
    else:
        yield from ((file, read(file)) for file in ([first] if found.form == "dcp" else found.files))


def read(file: Path) -> Contents:
    """What may hold tensors and cannot be taken apart becomes one entry, which is compared by its bytes."""
    if file.name == folders.DCP_METADATA:
        return _read_dcp(file)
    if folders.is_dcp_metadata(file):
        return Contents(dcp.read_by_rank(folders.metadata_of_ranks(file.parent)))
    if file_kinds.is_safetensors(file):
        return _read_safetensors(file)
    dcp.require_only_tensors(file)
    if file_kinds.is_config(file.name):
        return _or_by_bytes(file, lambda: _of_config(text.parse_json(file)))
    if file_kinds.is_trainer_state(file):
        return _or_by_bytes(file, lambda: _of_trainer_state(text.parse_json(file)))
    if file_kinds.is_numpy(file):
        return _or_by_bytes(file, lambda: entries_of("", _arrays(file)))
    if _is_plain_pickle(file):
        with file.open("rb") as stream:
            return _or_by_bytes(file, lambda: entries_of("", pickles.load_plain_pickle(stream)))
    if file_kinds.is_meant_for_torch(file):
        return Contents(_read_torch_save(file))
    return Contents(_by_bytes(file) if file_kinds.holds_other_tensors(file) else documents.read(file))


def _by_bytes(file: Path) -> Entries:
    return [("bytes", RawFile.of(file))]


def _or_by_bytes(file: Path, take_apart: Callable[[], Entries]) -> Contents:
    """Other tools use these names and signatures too, as for JSON with comments or arrays of objects."""
    with suppress(RecordError), refusing("it is of another format"):
        return Contents(take_apart())
    return Contents(_by_bytes(file))


def _read_deepspeed(files: Sequence[Path]) -> Contents:
    models, optimizers = folders.deepspeed.models_and_optimizers(files)
    saved: dict[Path, Any] = {}
    for file in files:
        with refusing(f"{file} {_DAMAGED}"):
            saved[file] = pickles.load_torch_file(file)
    of_models, of_optimizers = ([saved[file] for file in own] for own in (models, optimizers))
    is_stage_3 = models[0].name.startswith("zero_pp_rank_")
    entries = deepspeed.put_together(files[0].parent, of_models, of_optimizers, is_stage_3)
    notes = []
    if not optimizers and saved[models[0]].get("param_shapes"):
        notes.append("the ranks' optim_states.pt are missing, so the main weights and the optimizer are not compared")
    how = Files(is_rearranged=True, has_compute_weights=not optimizers, other_state=deepspeed.OTHER_STATE)
    return Contents(list(entries.items()), notes, how)


def _read_dcp(file: Path) -> Contents:
    metadata = dcp.read_metadata(file)
    if folders.megatron.is_torch_dist(file.parent):
        entries, notes = megatron.as_logical(metadata, dcp.read(metadata, megatron.unpack))
        common = file.with_name(folders.megatron.COMMON_STATE)
        return Contents(entries + (_read_torch_save(common) if common.exists() else []), notes, megatron.MODEL_NAMES)
    if {"checkpoint_version", "args"} <= metadata.saved.keys():  # Megatron's fsdp_dtensor format
        return Contents(dcp.read(metadata, megatron.unpack), files=megatron.OWN_NAMES)
    return Contents(dcp.read(metadata))


def _read_safetensors(file: Path) -> Contents:
    tensors, header = dcp.open_safetensors(file)
    return Contents(
        [(name, Stored.whole(tensor)) for name, tensor in tensors.items()],
        files=Files(has_annotations=True),
        holds_pieces=any(map(any, dcp.offsets_in(header).values())),
        annotations={key: header[key] for key in sorted(header) if key not in _OF_THE_FORMAT},
    )


def _read_torch_save(file: Path) -> Entries:
    with refusing(f"{file} {_DAMAGED}"), suppress(pickles.TorchScriptError):
        entries = entries_of("", loaded := pickles.load_torch_file(file))
        has_tensors = any(isinstance(entry, Stored) for _, entry in entries)
        are_arguments = file.name == file_kinds.TRAINING_ARGUMENTS and isinstance(loaded, pickles.Foreign)
        return list(_settings_of("", unwrapped(loaded, set()))) if are_arguments and not has_tensors else entries
    return _by_bytes(file)


def _is_plain_pickle(file: Path) -> bool:
    start = text.start_of(file, 32)
    is_old_torch_save = any(start.startswith(old) or old.startswith(start) for old in _OLD_STARTS)
    return start.startswith(b"\x80") and not is_old_torch_save


def _arrays(file: Path) -> dict[str, Any]:
    """That of an .npy file is mapped, and those of an .npz file are read into memory."""
    problem = f"{file} is damaged or cut short, or holds Python objects, which only running code could load"
    with refusing(problem, "Save it again, with arrays of numbers"):
        if file_kinds.is_npy(file):
            array = np.load(file, mmap_mode="r", allow_pickle=False)
            # np.save can be called again and again on one open file, and np.load sees only the first array.
            has_more = array.offset + array.nbytes < file.stat().st_size
            return {"tensor": array} | ({"digest of the whole file": RawFile.of(file).digest} if has_more else {})
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > limits.NPZ_BYTES:
            raise RecordError(
                f"{file} unpacks to {size:,} bytes, and the limit for an .npz file is {limits.NPZ_BYTES:,}. "
                "Save it as safetensors or as .npy files, which are not read into memory."
            )
        with np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)


def _comparable(value: Any) -> Any:
    """An array of text, dates or records is no tensor, so its bytes are compared."""
    if not isinstance(value, np.ndarray) or value.dtype.kind in "biufc":
        return value
    return Opaque(digests.of_bytes(f"{value.dtype.descr}{value.shape}".encode() + value.tobytes()))


def _of_config(settings: dict[str, Any]) -> Entries:
    return list(_settings_of("", _steady(settings, "peft_type" in settings)))


def _steady(settings: dict[str, Any], is_peft: bool) -> dict[str, Any]:
    """Undo what differs between equal saves: the order of sets, and 8.0 for 8."""
    steady = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = _steady(value, is_peft)
        elif isinstance(value, list) and (key in _SETS or (is_peft and key.endswith("_modules"))):
            value = sorted(value, key=repr)
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        steady[key] = value
    return steady


def _of_trainer_state(state: dict[str, Any]) -> Entries:
    """Each metric of the log is one entry, since a long training logs more values than a baseline should have rows."""
    logged = defaultdict(list)
    for line in state.pop("log_history", ()):
        for metric in line.keys() - {"step"}:
            logged[metric].append((line.get("step"), line[metric]))
    histories = [(f"log_history.{metric}", History(tuple(logged[metric]))) for metric in sorted(logged)]
    return [*_settings_of("", state), *histories]


def _settings_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A null or an empty list is a setting too, since a missing key means the default."""
    if not isinstance(value, Mapping | list):
        yield from entries_of(name, value)
    elif name and not value:
        yield name, value
    else:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _settings_of(f"{name}.{key}" if name else str(key), item)
