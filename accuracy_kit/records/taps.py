"""A tap is a folder with one .npy file for each tensor of a pass, and a list that says what each one is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from pydantic import TypeAdapter, ValidationError

from accuracy_kit.errors import RecordError
from accuracy_kit.records.atomic import replacing

LIST, TENSORS = "tap.json", "tensors"

Precision = Literal["float64", "float32", "tf32", "float16", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
"""From the finest to the coarsest."""


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=PRECISIONS.index)


@dataclass
class Entry:
    kind: Literal["output", "input", "grad"]
    name: str
    """The module whose code computed it, or the parameter. The model itself has the empty name."""
    dtype: str
    shape: list[int]
    precision: Precision
    """The coarsest that the module computed in."""
    read_by: str | None = None
    """For an input that is no module's output, the first module that was given it."""
    also: list[str] = field(default_factory=list)
    """The other modules that gave out the same values."""
    leaves_weights: bool = False
    enters_weights: bool = False
    """Whether a module with weights gave it out, or was given it. Nearly every implementation has those tensors."""
    is_result: bool = False


@dataclass
class Contents:
    model: str
    """The name of its class."""
    entries: list[Entry] = field(default_factory=list)
    """In the order in which they were computed."""
    ranks: int = 1
    is_random: bool = False
    format: Literal[1] = 1


@dataclass(frozen=True)
class Tap:
    path: Path
    contents: Contents

    @property
    def entries(self) -> list[Entry]:
        return self.contents.entries

    def values(self, index: int) -> np.ndarray:
        file = tensor_path(self.path, index)
        try:
            values = np.load(file, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise RecordError(f"{file} is missing, damaged or cut short: {error}. Make or copy it again.") from None
        if list(values.shape) != self.entries[index].shape or values.dtype.kind not in "biuf":
            raise RecordError(f"{file} is not the tensor that {LIST} lists. Make or copy the tap again.")
        return np.asarray(values)

    def name_of(self, index: int) -> str:
        return self.entries[index].name or self.contents.model


def tensor_path(folder: Path, index: int) -> Path:
    return folder / TENSORS / f"{index}.npy"


def write(folder: Path, contents: Contents) -> None:
    """The list comes last, so a tap that has one is whole."""
    with replacing(folder / LIST) as file:
        file.write(TypeAdapter(Contents).dump_json(contents, indent=1))


def read(folder: Path) -> Tap:
    if not (folder / LIST).is_file():
        cause = "was cut short" if (folder / TENSORS).is_dir() else "is no tap"
        raise RecordError(f"{folder} {cause}: it has no {LIST}. Make one with `accuracy-kit tap --out DIR -- COMMAND`.")
    try:
        return Tap(folder, TypeAdapter(Contents).validate_json((folder / LIST).read_bytes()))
    except ValidationError as error:
        problem = error.errors()[0]
        raise RecordError(
            f"{folder / LIST} is damaged or from a newer release: {'.'.join(map(str, problem['loc']))} "
            f"{problem['msg']}. Make the tap again."
        ) from None
