"""A checkpoint's entries: how they are named, and its tensors as the pieces that they were saved in."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from accuracy_kit.checkpoints.pickles import Builder, Foreign, PickledArray
from accuracy_kit.errors import RecordError, gist
from accuracy_kit.records import limits
from accuracy_kit_kernels.digest import Shard, formats
from accuracy_kit_kernels.dispatch import is_in_memory

Box = tuple[slice, ...]
Entries = list[tuple[str, Any]]
_SLAB = 1 << 19


@dataclass(frozen=True)
class Stored:
    dtype: torch.dtype
    shape: tuple[int, ...]
    shards: Sequence[Shard]

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> "Stored":
        return cls(tensor.dtype, tuple(tensor.shape), [Shard.whole(tensor.detach())])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def boxes(self) -> Iterator[Box]:
        """Cut it into slabs that bound the memory of any work on them, in the order of the elements."""
        return _cut(tuple(slice(0, size) for size in self.shape)) if self.size else iter(())

    def read(self, box: Box) -> torch.Tensor:
        if len(self.shards) == 1:
            return self.shards[0].local[box].resolve_conj().resolve_neg().contiguous()
        result = torch.empty([part.stop - part.start for part in box], dtype=self.dtype)
        for local, _, offset in self.shards:
            spans = [
                (max(part.start, start), min(part.stop, start + size), part.start, start)
                for part, start, size in zip(box, offset, local.shape, strict=True)
            ]
            if all(low < high for low, high, _, _ in spans):
                target = tuple(slice(low - origin, high - origin) for low, high, origin, _ in spans)
                result[target] = local[tuple(slice(low - origin, high - origin) for low, high, _, origin in spans)]
        return result

    def tensor(self) -> torch.Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape))

    def is_same(self, other: "Stored", may_round: bool = False) -> bool:
        """Bit for bit. With `may_round`, this one is first rounded to the other's dtype."""
        if self.shape != other.shape or not (may_round or self.dtype == other.dtype):
            return False
        slabs = ((self.read(box).to(other.dtype), other.read(box)) for box in self.boxes())
        return self is other or all(np.array_equal(bits_of(ours), bits_of(theirs)) for ours, theirs in slabs)

    def has_nan(self) -> bool:
        return any(np.isnan(values_of(self.read(box))).any() for box in self.boxes())

    def permuted(self, order: Sequence[int]) -> "Stored":
        shape = tuple(self.shape[dim] for dim in order)
        shards = [
            Shard(local.permute(*order), shape, tuple(offset[dim] for dim in order)) for local, _, offset in self.shards
        ]
        return Stored(self.dtype, shape, shards)


def _cut(box: Box) -> Iterator[Box]:
    sizes = [part.stop - part.start for part in box]
    if math.prod(sizes) <= _SLAB:
        yield box
        return
    dim = next(dim for dim, size in enumerate(sizes) if size > 1)
    stride = max(_SLAB // math.prod(sizes[dim + 1 :]), 1)
    for start in range(box[dim].start, box[dim].stop, stride):
        yield from _cut((*box[:dim], slice(start, min(start + stride, box[dim].stop)), *box[dim + 1 :]))


class Opaque(NamedTuple):
    """An object that only running foreign code could load. Its bytes are compared."""

    digest: str


class RawFile(NamedTuple):
    """A file that may hold tensors, and cannot be taken apart. Its bytes are compared."""

    digest: str
    size: int

    @classmethod
    def of(cls, file: Path) -> "RawFile":
        with file.open("rb") as stream:
            return cls(hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest(), file.stat().st_size)


@contextmanager
def refusing(problem: str, remedy: str = "Save or copy it again") -> Iterator[None]:
    """A library may raise any error on a damaged file, and may warn of things that concern only its saving."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RecordError:
        raise
    except Exception as error:
        raise RecordError(f"{problem}: {gist(error)}. {remedy}.") from None


def entries_of(name: str, value: Any) -> Entries:
    """Return the tensors and plain values in nested containers and objects, under dotted names."""
    objects: set[int] = set()
    entries = list(_leaves(name, value, objects))
    if not objects:
        return entries
    # Text is named as the object's owner knows it: a path or a member of an enumeration is one entry.
    names = {name for name, _ in entries}
    plain = _leaves(name, unwrapped(value, set(), keeps_tensors=False), set())
    return entries + [(name, text) for name, text in plain if isinstance(text, str) and name not in names]


def _leaves(name: str, value: Any, objects: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > limits.NESTING:
        raise RecordError(f"{name!r:.60} is nested more than {limits.NESTING} deep, or contains itself. Flatten it.")
    if isinstance(value, PickledArray):
        value = value.value()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping | list | tuple) and not isinstance(value, Opaque):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}" if name else str(key), item, objects, depth + 1)
    elif isinstance(value, Foreign):
        yield from _leaves_of_object(name, value, objects, depth + 1)
    elif isinstance(value, np.ndarray):
        yield name or "tensor", Stored.whole(_as_tensor(name, value))
    elif isinstance(value, torch.Tensor):
        if value.is_quantized:
            yield f"{name}.dequantized", Stored.whole(value.dequantize())
            value = value.int_repr()
        if not is_in_memory(value):
            raise RecordError(f"{name} is a {type(value).__name__} on {value.device}, which holds no plain data")
        yield name or "tensor", Stored.whole(value if value.layout == torch.strided else value.to_dense())
    elif isinstance(value, type) and issubclass(value, Foreign):  # the pickle only names this class or function
        yield name or "value", value.origin
    else:
        yield name or "value", value


def _leaves_of_object(name: str, value: Foreign, objects: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    """All but its text."""
    if id(value) in objects and not _is_a_call(value):  # objects often point back at their owners
        return
    objects.add(id(value))
    yield from _leaves(name, value.contents, objects, depth)
    state = {} if value.state is None else value.state
    attributes = state if isinstance(state, dict) else {"__state__": state}
    for part in ({"__arguments__": value.arguments}, attributes):
        yield from (leaf for leaf in _leaves(name, part, objects, depth) if not isinstance(leaf[1], str))


def _is_a_call(value: Foreign) -> bool:
    return value.state is None and not value.contents and bool(value.arguments)


def unwrapped(value: Any, seen: set[int], keeps_tensors: bool = True, depth: int = 0) -> Any:
    """Replace the stand-ins for objects by the plain data that they were given."""
    if depth > limits.NESTING:
        raise RecordError(f"the settings are nested more than {limits.NESTING} deep. Flatten them.")
    inner = partial(unwrapped, seen=seen, keeps_tensors=keeps_tensors, depth=depth + 1)
    if isinstance(value, PickledArray):
        value = value.value()
    if isinstance(value, Mapping):
        return {key: inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, type) and issubclass(value, Builder):  # baselines have no name for a defaultdict's factory
        return ""
    if not isinstance(value, Foreign):
        return value if keeps_tensors or not isinstance(value, torch.Tensor | np.ndarray) else None
    if _is_a_call(value):
        if value.origin.startswith("pathlib."):
            return str(PurePosixPath(*map(str, value.arguments)))
        return inner(value.arguments[0] if len(value.arguments) == 1 else value.arguments)
    if id(value) in seen:  # objects often point back at their owners
        return None
    seen.add(id(value))
    return inner(_data_of(value))


def _data_of(value: Foreign) -> Any:
    attributes = value.state if isinstance(value.state, dict) else {"__state__": value.state}
    if not value.origin.startswith("omegaconf."):
        arguments = {"__arguments__": value.arguments} if value.arguments else {}
        return {"__class__": value.origin, **arguments, **attributes, **value.contents}
    content = attributes.get("_content", attributes.get("_val"))
    # A part of a config is pickled with the whole, from which it may take values by interpolation.
    return {**content, "_parent": attributes.get("_parent")} if isinstance(content, dict) else content


def _as_tensor(name: str, array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise RecordError(
            f"{name} is an array of {array.dtype}, which has no digest. Give an array of numbers of up to 64 bits."
        )
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings(action="ignore"):  # that the memory is read-only
        return torch.from_numpy(array)


_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def bits_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(_SIGNED[tensor.dtype.itemsize]).numpy()


def values_of(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype.itemsize == 1:
        return formats.byte_values(tensor.dtype).numpy()[bits_of(tensor).view(np.uint8)]
    return tensor.reshape(-1).to(torch.complex128 if tensor.is_complex() else torch.float64).numpy()


def ordinals_of(tensor: torch.Tensor) -> np.ndarray:
    """Return int64 in the order of the values, with neighbours one apart. -0 and +0 are neighbours."""
    bits, width = bits_of(tensor).astype(np.int64), 8 * tensor.dtype.itemsize
    if not tensor.dtype.is_signed:
        return bits ^ np.int64(-(2**63)) if width == 64 else bits & (2**width - 1)
    return bits ^ ((bits >> 63) & (2 ** (width - 1) - 1)) if tensor.is_floating_point() else bits
