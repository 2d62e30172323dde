"""Read one file of a checkpoint, or the files of its weights, into named entries."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accuracy_kit import text
from accuracy_kit.checkpoints import file_kinds, folders, pickles
from accuracy_kit.checkpoints.formats import arrays, dcp, deepspeed, documents, megatron, rank_pieces, settings
from accuracy_kit.checkpoints.source import Files
from accuracy_kit.checkpoints.stored import Entries, RawFile, Stored, entries_of, refusing
from accuracy_kit.errors import RecordError

# The format from before torch 1.6 starts with a pickled number.
_OLD_STARTS = [pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol) for protocol in range(2, 6)]
_OF_THE_FORMAT = ("format", "DCP_SHARDING_INFO", "DCP_VERSION")
_DAMAGED = "is damaged, cut short or no torch.save file"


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
        yield first, Contents(rank_pieces.read_safetensors(found.files), [rank_pieces.NO_SHAPES])
    elif found.form == "numpy":
        entries = entries_of("", {name: arrays.comparable(array) for name, array in arrays.load(first).items()})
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
    rank_pieces.require_only_tensors(file)
    if file_kinds.is_config(file.name):
        return _or_by_bytes(file, lambda: settings.of_config(text.parse_json(file)))
    if file_kinds.is_trainer_state(file):
        return _or_by_bytes(file, lambda: settings.of_trainer_state(text.parse_json(file)))
    if file_kinds.is_numpy(file):
        return _or_by_bytes(file, lambda: entries_of("", arrays.load(file)))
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
    """Read the files of one tag."""
    models, optimizers = folders.deepspeed.models_among(files), folders.deepspeed.optimizers_among(files)
    saved: dict[Path, Any] = {}
    for file in files:
        with refusing(f"{file} {_DAMAGED}"):
            saved[file] = pickles.load_torch_file(file)
    of_models, of_optimizers = ([saved[file] for file in own] for own in (models, optimizers))
    is_stage_3 = folders.deepspeed.is_of_stage_3(models[0])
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
    if megatron.is_training_state(metadata):
        return Contents(dcp.read(metadata, megatron.unpack), files=megatron.OWN_NAMES)
    return Contents(dcp.read(metadata))


def _read_safetensors(file: Path) -> Contents:
    tensors, header = rank_pieces.open_safetensors(file)
    return Contents(
        [(name, Stored.whole(tensor)) for name, tensor in tensors.items()],
        files=Files(has_annotations=True),
        holds_pieces=any(map(any, rank_pieces.offsets_in(header).values())),
        annotations={key: header[key] for key in sorted(header) if key not in _OF_THE_FORMAT},
    )


def _read_torch_save(file: Path) -> Entries:
    with refusing(f"{file} {_DAMAGED}"), suppress(pickles.TorchScriptError):
        entries = entries_of("", loaded := pickles.load_torch_file(file))
        has_tensors = any(isinstance(entry, Stored) for _, entry in entries)
        are_arguments = file.name == file_kinds.TRAINING_ARGUMENTS and isinstance(loaded, pickles.Foreign)
        return settings.of_arguments(loaded) if are_arguments and not has_tensors else entries
    return _by_bytes(file)


def _is_plain_pickle(file: Path) -> bool:
    start = text.start_of(file, 32)
    is_old_torch_save = any(start.startswith(old) or old.startswith(start) for old in _OLD_STARTS)
    return start.startswith(b"\x80") and not is_old_torch_save
