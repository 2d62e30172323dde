"""A tap is a folder with one .npy file for each tensor of a pass, and a list that says what each one is.

Each rank after the first has such a folder within it, and so has each call that decodes on from the first.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import xxhash
from pydantic import TypeAdapter, ValidationError

from accuracy_kit.errors import RecordError
from accuracy_kit.records.atomic import replacing

LIST, TENSORS, WEIGHTS, RANK, CALL = "tap.json", "tensors", "weights", "rank-", "call-"
_LEAST_MAPPED = 1 << 16

Precision = Literal["float64", "float32", "tf32", "float16", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
"""From the finest to the coarsest."""


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=PRECISIONS.index)


@dataclass(eq=False)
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
    returned_as: list[str] = field(default_factory=list)
    """A result's keys or places in what the model returned."""
    module: str | None = None
    """The class of the module that gave it out, or that holds the parameter."""
    weights: list[float] = field(default_factory=list)
    """For an output, a few elements of its module's largest weight."""
    weight_digest: str | None = None
    """For a gradient, of the tensor that it is the gradient of. That is kept too, as it shows the arrangement."""


@dataclass
class Given:
    """What a model was called with, by row and position."""

    ids: list[list[int]]
    """The tokens, or a digest of each vector or sample."""
    has_positions: bool = True
    mask: list[list[bool]] | None = None
    """False for padding."""
    cached: list[int] | None = None
    """How many tokens of each row came before, where that is known."""

    def __post_init__(self) -> None:
        lengths = {len(row) for row in (*self.ids, *(self.mask or ()))}
        if len(lengths) != 1 or 0 in lengths or any(len(it) != len(self.ids) for it in (self.mask, self.cached) if it):
            raise ValueError("the rows do not fit together")
        if any(abs(token) >= 2**63 for row in self.ids for token in row):
            raise ValueError("a token is out of range")


@dataclass
class Contents:
    model: str
    """The name of its class."""
    entries: list[Entry] = field(default_factory=list)
    """In the order in which they were computed."""
    ranks: int = 1
    is_random: bool = False
    unread: list[str] = field(default_factory=list)
    """The model, if its result could not be kept, and the parameters whose gradients could not."""
    given: Given | None = None
    calls: int = 1
    count: int | None = None
    format: Literal[1, 2] = 2


_CONTENTS = TypeAdapter(Contents)


@dataclass(frozen=True)
class Tap:
    path: Path
    contents: Contents
    later_ranks: dict[int, "Tap"] = field(default_factory=dict)
    """Those that are there."""
    later_calls: list["Tap"] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return self.contents.entries

    def values(self, index: int) -> np.ndarray:
        return self._load(tensor_path(self.path, index), index)

    def weight(self, index: int) -> np.ndarray | None:
        return self._load(weight_path(self.path, index), index) if self.entries[index].weight_digest else None

    def _load(self, file: Path, index: int) -> np.ndarray:
        try:
            values = np.load(file, mmap_mode="r" if file.stat().st_size >= _LEAST_MAPPED else None)
        except (OSError, ValueError, EOFError) as error:
            raise RecordError(f"{file} is missing, damaged or cut short: {error}. Make or copy it again.") from None
        if list(values.shape) != self.entries[index].shape or values.dtype.kind not in "biuf":
            raise _not_listed(file)
        return np.asarray(values)


def tensor_path(folder: Path, index: int) -> Path:
    return folder / TENSORS / f"{index}.npy"


def weight_path(folder: Path, index: int) -> Path:
    return folder / WEIGHTS / f"{index}.npy"


def rank_path(folder: Path, rank: int) -> Path:
    return folder / f"{RANK}{rank}" if rank else folder


def call_path(folder: Path, call: int) -> Path:
    return folder / f"{CALL}{call}"


def digest_of(values: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(values.reshape(-1).data)


def _not_listed(file: Path) -> RecordError:
    return RecordError(f"{file} is not the tensor that {LIST} lists. Make or copy the tap again.")


def write(folder: Path, contents: Contents) -> None:
    """The list comes last, so a tap that has one is whole."""
    contents.count = len(contents.entries)
    with replacing(folder / LIST) as file:
        file.write(_CONTENTS.dump_json(contents, indent=1))


def read(folder: Path) -> Tap:
    first = read_rank(folder)
    numbers = (path.name.removeprefix(RANK) for path in folder.glob(f"{RANK}*"))
    for rank in sorted(int(number) for number in numbers if number.isdecimal()):
        first.later_ranks[rank] = later = read_rank(rank_path(folder, rank))
        if not 0 < rank < later.contents.ranks == first.contents.ranks:
            raise RecordError(f"{later.path} is of another launch than {folder}. Make the tap again, in a new folder.")
    for tap in (first, *first.later_ranks.values()):
        for index, entry in enumerate(tap.entries):
            if (weight := tap.weight(index)) is not None and digest_of(weight) != entry.weight_digest:
                raise _not_listed(weight_path(tap.path, index))
    return first


def read_rank(folder: Path) -> Tap:
    if not (folder / LIST).is_file():
        cause = "was cut short" if (folder / TENSORS).is_dir() else "is no tap"
        raise RecordError(f"{folder} {cause}: it has no {LIST}. Make one with `accuracy-kit tap --out DIR -- COMMAND`.")
    try:
        contents = _CONTENTS.validate_json((folder / LIST).read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        raise RecordError(
            f"{folder / LIST} is damaged or from a newer release: {'.'.join(map(str, problem['loc']))} "
            f"{problem['msg']}. Make the tap again."
        ) from None
    count = len(contents.entries)
    if not count or contents.count not in (None, count) or tensor_path(folder, count).exists():
        raise RecordError(f"{folder / LIST} is damaged: it does not list every tensor. Make the tap again.")
    later = [read_rank(call_path(folder, call)) for call in range(1, contents.calls)]
    rows = {len(it.given.ids) if it.given else None for it in (contents, *(call.contents for call in later))}
    if call_path(folder, contents.calls).exists() or len(rows) > 1:
        raise RecordError(f"{folder / LIST} is damaged: it does not list these calls. Make the tap again.")
    return Tap(folder, contents, later_calls=later)
