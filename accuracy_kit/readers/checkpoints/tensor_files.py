"""Safetensors and `torch.save` files, alone or as the shards of one checkpoint."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from accuracy_kit.errors import RecordError
from accuracy_kit.readers.checkpoints.folders import is_safetensors, start_of
from accuracy_kit.readers.checkpoints.stored import Stored, leaves

_OLD_FORMAT = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[:14]


class UnloadableError(RecordError):
    """The file is whole, but loading it is not safe."""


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
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(STAND_INS):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise UnloadableError(
                f"{file} needs {named[1]} to load, which could run any code, so torch's weights_only refuses it. "
                "Save tensors, numbers, text and plain containers only, as a state_dict() has."
            ) from None
        raise (UnloadableError if _is_of_another_sort(file, error) else RecordError)(
            f"{file} is damaged, cut short or no torch.save file that weights_only can load: {_gist(error)}. "
            "Save or copy it again."
        ) from None


def _is_of_another_sort(file: Path, error: Exception) -> bool:
    """TorchScript, a newer pickle protocol, or a pickle that torch did not write."""
    if zipfile.is_zipfile(file):
        return "TorchScript" in str(error) or "Unsupported operand 149" in str(error)  # FRAME
    start = start_of(file)
    return start.startswith(b"\x80") and start[:14] != _OLD_FORMAT[: len(start)]


def _gist(error: Exception) -> str:
    message = str(error).rpartition("WeightsUnpickler error:")[2].strip() or type(error).__name__
    return message.split("\n")[0].split(". ")[0][:200]


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = f"{state[1]}{self.code}"


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    if not re.fullmatch(r"[<>|][biuf][1248]", dtype.code):
        raise pickle.UnpicklingError("GLOBAL numpy.generic is allowed for numbers alone")
    return np.frombuffer(data, dtype.code).item()


STAND_INS: list[Any] = [
    (_Dtype, "numpy.dtype"),
    (_scalar, "numpy.core.multiarray.scalar"),
    (_scalar, "numpy._core.multiarray.scalar"),
]
