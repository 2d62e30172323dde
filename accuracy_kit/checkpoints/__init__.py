"""Read checkpoints without model code, and say how their tensors differ. torch is loaded only once one is met."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from accuracy_kit import text
from accuracy_kit.checkpoints import folders
from accuracy_kit.checkpoints.alignment import align as align
from accuracy_kit.checkpoints.source import Checkpoint as Checkpoint
from accuracy_kit.checkpoints.source import held_by as held_by
from accuracy_kit.records import gc_pause
from accuracy_kit.records.schema import Record


def read(path: Path) -> Record | None:
    """Read a safetensors or `torch.save` file, or a folder of them or of DCP."""
    found = folders.checkpoint_at(path)
    return import_reading().read(path, found) if found else None


def read_index(path: Path) -> Record | None:
    """Read the shards that a Hugging Face index lists."""
    document = text.parse_json(path) if text.is_json(path) else {}
    if "weight_map" not in document:
        return None
    return import_reading().read(path, folders.indexed_by(path, document))


def tensor_record(
    path: Path, entries: Mapping[str, Any], *, form: str, description: str, notes: Sequence[str] = ()
) -> Record:
    """Make the record of a file that holds tensors, NumPy arrays, numbers and text, perhaps in nested containers.

    `form` names the format's baselines, and `description` is what messages call such a file.
    """
    return import_reading().of_entries(path, entries, form, description, notes)


def import_reading() -> ModuleType:
    """Import the module that digests tensors, and torch with it."""
    with gc_pause.paused() if "torch" in sys.modules else gc_pause.loading():
        from accuracy_kit.checkpoints import reading
    return reading
