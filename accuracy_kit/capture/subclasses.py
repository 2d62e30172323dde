"""A tensor subclass that handles operators itself has no memory of its own. What it wraps is recorded in its place."""

from collections.abc import Iterator
from typing import Any

import torch

from accuracy_kit.capture import dtensors, graphs
from accuracy_kit.errors import RecordError
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import is_wrapper

INNER = "/"
"""Stands between a wrapper's name and that of a tensor within it."""
_attributes: dict[type, list[str]] = {}


def is_wrapped(piece: Any) -> bool:
    """Whether a tensor, or this rank's part of it, is such a subclass."""
    local = piece.local if isinstance(piece, Shard) else dtensors.local_or_itself(piece)
    return isinstance(local, torch.Tensor) and is_wrapper(type(local))


def inner_tensors(name: str, wrapper: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """One that alone has the wrapper's shape and dtype is the tensor itself, and keeps its name."""
    inner = dict(_within("", wrapper))
    alike = [key for key, item in inner.items() if (item.shape, item.dtype) == (wrapper.shape, wrapper.dtype)]
    return [(name if alike == [key] else name + key, tensor) for key, tensor in inner.items()]


def inner_pieces(name: str, piece: Any) -> Iterator[tuple[str, torch.Tensor | Shard, bool]]:
    """Each with its name, and whether it is this rank's own, as the scales of a shard's blocks are."""
    wrapper = piece.local if isinstance(piece, Shard) else dtensors.local_or_itself(piece)
    for own_name, tensor in inner_tensors(name, wrapper):
        if wrapper is piece:
            yield own_name, tensor, False
        elif tensor.shape != wrapper.shape:
            yield own_name, tensor, True
        elif isinstance(piece, Shard):
            yield own_name, piece._replace(local=tensor), False
        else:
            yield from ((own_name, shard, False) for shard in dtensors.shards_of(piece, local=tensor))


def _within(path: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    tensor = dtensors.local_or_itself(tensor)
    if not is_wrapper(type(tensor)):
        yield path, tensor
        return
    inner = {key: item for key in _attributes_of(tensor) if isinstance(item := getattr(tensor, key), torch.Tensor)}
    if not inner:
        raise RecordError(
            f"a {type(tensor).__name__} holds its elements neither in plain memory nor in other tensors, so it has no "
            "digest. Give its class __tensor_flatten__, or leave it out with record.exclude."
        )
    for key, item in inner.items():
        yield from _within(f"{path}{INNER}{key.lstrip('_')}", item)


def _attributes_of(tensor: Any) -> list[str]:
    if not hasattr(tensor, "__tensor_flatten__"):
        return list(vars(tensor))
    # Some classes read a value on the GPU to answer.
    if not graphs.is_capturing() or type(tensor) not in _attributes:
        _attributes[type(tensor)] = tensor.__tensor_flatten__()[0]
    return _attributes[type(tensor)]
