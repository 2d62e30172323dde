"""Read per-token log-probabilities, with their mask and their tokens, from .npy, .npz, safetensors, .pt or JSON."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from accuracy_kit import checkpoints
from accuracy_kit.errors import RecordError, listed, suggest
from accuracy_kit.parity.taps import PRECISIONS, Precision
from accuracy_kit.records import limits

_VALUES, _MASK, _TOKENS = (re.compile(text, re.I) for text in (r"log_?p", r"mask$", r"(^|[._])(tokens|ids|labels)$"))
_OF_PROMPTS = re.compile(r"(attention|prompts?)_mask$", re.I)
_NOT_FINITE = re.compile(r"-?(nan|inf|infinity)", re.I)
"""JSON has no such numbers, so some writers quote them."""
_UNNAMED, _MOST_AXES = "tensor", 32
_Leaves = list[tuple[str, Any]]


@dataclass(frozen=True)
class LogProbs:
    path: Path
    values: np.ma.MaskedArray
    """In FP64. Padding is masked."""
    precision: Precision
    tokens: np.ndarray | None
    padding: np.ndarray | None = None
    """Each row's count of padding tokens on the left, by a mask of the prompts or of the whole rows."""

    @cached_property
    def is_distribution(self) -> bool:
        """Whether the last axis runs over a whole vocabulary."""
        with np.errstate(over="ignore"):
            return self.values.ndim > 1 and bool(np.ma.allclose(np.ma.exp(self.values).sum(-1), 1, atol=0.05))


def read(path: Path, key: str | None) -> LogProbs:
    if path.suffix.lower() in (".json", ".jsonl"):
        leaves, precisions = _of_json(path), {}
    else:
        entries = checkpoints.values_in(path)
        leaves, precisions = [it[:2] for it in entries], {_split(name)[0]: dtype for name, _, dtype in entries if dtype}
    arrays = _arrays(path, leaves)
    name = _chosen(path, arrays, key)
    if name != key and not _VALUES.search(name):
        _require_no_better(path, name, key, leaves)
    values = np.ma.atleast_1d(arrays.pop(name).astype(np.float64))
    if (values > 1e-3).any():
        raise RecordError(
            f"{path} has the value {values.max():g}, and a log-probability is at most 0. Save those, and not logits, "
            "probabilities or losses."
        )
    fitting = {other: array for other, array in arrays.items() if array.shape == values.shape}
    for other in filter(_MASK.search, fitting):
        values = np.ma.masked_where(_hidden(path, other, fitting[other].filled(0)), values)
    known = (np.ma.masked_invalid(array).filled(-1) for other, array in fitting.items() if _TOKENS.search(other))
    precision = _precision(values, precisions.get(name, "float32"))
    return LogProbs(path, values, precision, next(known, None), _padding(arrays, len(values)))


def _padding(arrays: dict[str, np.ma.MaskedArray], rows: int) -> np.ndarray | None:
    masks = (it for name, it in arrays.items() if _OF_PROMPTS.search(name) and it.ndim == 2 and len(it) == rows)
    return next((counts for it in masks if it.size and (counts := (it.filled(0) != 0).argmax(1)).any()), None)


def _hidden(path: Path, name: str, mask: np.ndarray) -> np.ndarray:
    """Read the wrong way round, a mask would leave only the padding, which always agrees."""
    if "pad" in name.lower() or (mask < 0).any():
        raise RecordError(
            f"{name} in {path} may mark the tokens that count or those that do not. Save it as `mask`, with 1 for "
            "each token that counts and 0 for the others."
        )
    return mask == 0


def _require_no_better(path: Path, name: str, key: str | None, leaves: _Leaves) -> None:
    """A file's only array of floats may be its rewards."""
    if key and name != _UNNAMED:
        raise RecordError(f"--key {key}: {path} has no such array, and only {name}. Give both arrays one name.")
    if meant := next(filter(_VALUES.search, (_split(other)[0] for other, _ in leaves)), None):
        raise RecordError(
            f"{meant} in {path} is no array of floating-point numbers. Save it as one, or take {name} with --key."
        )


def _precision(values: np.ma.MaskedArray, stored: str) -> Precision:
    """BF16 results are widened for NumPy, and still have only their 8 bits. Round numbers prove nothing."""
    narrow = values.compressed().astype(np.float32)
    if len(np.unique(narrow)) >= 32 and not (narrow.view(np.uint32) & 0xFFFF).any():
        return "bfloat16"
    # Python's floats are FP64, whatever computed them.
    return stored if stored in PRECISIONS[1:] else "float32"


def _of_json(path: Path) -> _Leaves:
    limits.require_size(path, limits.JSON_BYTES, "a JSON file")
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".jsonl":
            return _flattened("", [json.loads(line) for line in content.splitlines() if line.strip()])
        return _flattened("", json.loads(content))
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{path} is not valid JSON, or is cut short: {error}. Save it again, whole.") from None


def _flattened(name: str, value: Any) -> _Leaves:
    if isinstance(value, str) and _NOT_FINITE.fullmatch(value):
        return [(name, float(value) if _VALUES.search(name) or _split(name)[0] == _UNNAMED else value)]
    if not isinstance(value, dict | list):
        return [(name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, item in items for leaf in _flattened(f"{name}.{key}", item)]


def _split(name: str) -> tuple[str, tuple[int, ...]]:
    """A name's words say which array it is of, and its numbers where in it."""
    parts = name.split(".")
    words = ".".join(part for part in parts if part and not part.isdecimal())
    return words or _UNNAMED, tuple(int(part) for part in parts if part.isdecimal())


def _arrays(path: Path, leaves: _Leaves) -> dict[str, np.ma.MaskedArray]:
    """Lists, also of unequal lengths or of one object for each sequence, become padded arrays."""
    pieces = defaultdict(list)
    for name, value in leaves:
        if isinstance(value, int | float | np.ndarray):
            words, place = _split(name)
            pieces[words].append((place, np.asarray(value)))
    arrays = {}
    for name, found in pieces.items():
        extents = {(*(at + 1 for at in place), *value.shape) for place, value in found}
        if len(set(map(len, extents))) == 1 and all(value.dtype.kind in "biuf" for _, value in found):
            shape = tuple(map(max, zip(*extents, strict=True)))
            if math.prod(shape) > limits.ROWS or len(shape) > _MOST_AXES:
                raise RecordError(
                    f"{name} in {path} has the shape {list(shape)}, and the limit is {limits.ROWS:,} values along "
                    f"{_MOST_AXES} axes. Save fewer, as one list for each sequence."
                )
            array = np.ma.masked_all(shape, np.result_type(*{value.dtype for _, value in found}))
            for place, value in found:
                array[(*place, *map(slice, value.shape))] = value
            arrays[name] = array
    return arrays


def _chosen(path: Path, arrays: dict[str, np.ma.MaskedArray], key: str | None) -> str:
    floats = [
        name for name, array in arrays.items() if array.dtype.kind == "f" and array.ndim and not _MASK.search(name)
    ]
    if not floats:
        raise RecordError(
            f"{path} holds no array of floating-point numbers, or is damaged. Give log-probabilities as .npy, .npz, "
            ".safetensors, .pt or .json."
        )
    if key in floats:
        return key
    if key and len(floats) > 1:
        raise RecordError(f"--key {key}: {path} has no such array. {suggest(key, floats)}")
    named = list(filter(_VALUES.search, floats)) or floats
    if len(named) > 1:
        raise RecordError(f"{path} has several arrays that may be meant: {listed(named)}. Choose one with --key.")
    return named[0]
