"""Safetensors and `torch.save` files, alone or as the shards of one checkpoint."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch

from accuracy_kit.checkpoints.stored import Stored, leaves
from accuracy_kit.errors import RecordError
from accuracy_kit.records.formats import is_safetensors


def read(file: Path) -> Iterator[tuple[str, Any]]:
    if not is_safetensors(file):
        yield from leaves("", load(file))
        return
    try:
        with safetensors.safe_open(file, "pt") as opened:
            tensors = {name: Stored.whole(opened.get_tensor(name)) for name in list(opened.keys())}
    except Exception as error:
        raise RecordError(
            f"{file} is a damaged or cut safetensors file: {_gist(error)}. Save or copy it again."
        ) from None
    yield from tensors.items()


def load(file: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise RecordError(
                f"{file} needs {named[1]} to load, which could run any code, so torch's weights_only refuses it. "
                "Save tensors, numbers, text and plain containers only, as a state_dict() has."
            ) from None
        raise RecordError(
            f"{file} is damaged, cut short or no torch.save file that weights_only can load: {_gist(error)}. "
            "Save or copy it again."
        ) from None


def _gist(error: Exception) -> str:
    message = str(error).rpartition("WeightsUnpickler error:")[2].strip() or type(error).__name__
    return message.split("\n")[0].split(". ")[0][:200]
