"""Read checkpoints without model code, and say how their tensors differ. torch is loaded only once one is met.

These names are all that other features use.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from accuracy_kit import text
from accuracy_kit.checkpoints import folders
from accuracy_kit.checkpoints.alignment import align as align
from accuracy_kit.checkpoints.elements import Elements as Elements
from accuracy_kit.checkpoints.file_kinds import LFS_POINTER as LFS_POINTER
from accuracy_kit.checkpoints.source import Checkpoint as Checkpoint
from accuracy_kit.errors import ProfileError
from accuracy_kit.records import gc_pause

if TYPE_CHECKING:
    from accuracy_kit.checkpoints.stored import Stored


def read(path: Path) -> Checkpoint | None:
    """Read a safetensors or `torch.save` file, or a folder of them or of DCP."""
    found = folders.checkpoint_at(path)
    return _reading().read(path, found) if found else None


def read_index(path: Path) -> Checkpoint | None:
    """Read the shards that a Hugging Face index lists."""
    document = text.parse_json(path) if text.is_json(path) else {}
    return _reading().read(path, folders.indexed_by(path, document)) if "weight_map" in document else None


def saved_since(path: Path, started: float) -> Checkpoint:
    """Read a profile's `checkpoint`, which the run that began at `started` must have saved."""
    if not path.exists():
        raise ProfileError(
            f"the checkpoint {path} does not exist. The command must save it by the last step that is run."
        )
    if not (found := folders.checkpoint_at(path)):
        raise ProfileError(
            f"{path} is no checkpoint. Name a torch.save or safetensors file, a folder of them or of DCP, "
            "or the folder that Megatron saves to."
        )
    if stale := [file for file in (*found.files, *found.companions) if file.stat().st_ctime < started]:
        raise ProfileError(
            f"the checkpoint {stale[0]} is older than this run, so it proves nothing. Have the command save it, "
            "or name only what it saves."
        )
    return _reading().read(path, found)


def tensor_record(
    path: Path,
    entries: Mapping[str, Any],
    *,
    form: str,
    description: str,
    notes: Sequence[str] = (),
    needs_tensors: bool = True,
) -> Checkpoint:
    """Make the record of a file that holds tensors, NumPy arrays, numbers and text, perhaps in nested containers.

    `form` names the format's baselines, and `description` is what messages call such a file.
    """
    return _reading().of_entries(path, entries, form, description, notes, needs_tensors)


def first_difference(file: Path, reference: Path) -> Elements | None:
    """Measure the first tensor that both files have, and that differs."""
    ours, theirs = (found.held if (found := read(path)) else {} for path in (file, reference))
    return next(filter(None, (ours[name].elements(theirs[name], None) for name in ours if name in theirs)), None)


def values_in(file: Path) -> list[tuple[str, Any, str | None]]:
    """Return a file's entries by name. A real tensor comes as a 64-bit array, with the dtype that it was saved in."""
    return _reading().values_in(file)


def tensors_of_dcp(folder: Path) -> "dict[str, Stored]":
    """Map the tensors without reading them, in the order of their names."""
    return _reading().tensors_of_dcp(folder)


def _reading() -> ModuleType:
    """Import the module that digests tensors, and torch with it."""
    with gc_pause.paused() if "torch" in sys.modules else gc_pause.loading():
        from accuracy_kit.checkpoints import reading
    return reading
