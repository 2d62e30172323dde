"""Find the tensors in whatever a script saves or a model returns, under names that hold no path and no address."""

import dataclasses
import os
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from accuracy_kit.capture import dtensors, modules
from accuracy_kit.capture.tensors import has_elements
from accuracy_kit_kernels.dispatch import unintercepted

_MOST_OBJECTS = 3
"""How many objects deep the search goes. Containers do not count."""
_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.MethodType)


def tensors_within(name: str, value: Any, into_objects: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
    """No method of the script's is called for that, apart from those of its containers."""
    return _within(name, value, _MOST_OBJECTS * into_objects, ())


def _within(name: str, value: Any, depth: int, above: tuple[int, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield from _dense(name or "tensor", value)
    elif id(value) not in above:
        items, is_object = _items_of(value, depth > 0)
        for place, (key, item) in enumerate(items):
            if not isinstance(item, _LEAVES):
                inner = f"{name}{'.' * bool(name)}{key if _is_steady(key) else place}"
                yield from _within(inner, item, depth - is_object, (*above, id(value)))


def _items_of(value: Any, into_objects: bool) -> tuple[Iterable[tuple[Any, Any]], bool]:
    if isinstance(value, Mapping):
        return list(value.items()), False
    if isinstance(value, list | tuple):
        return enumerate(value), False
    if isinstance(value, nn.Module):
        return [*modules.parameters_of({"": value}).items(), *modules.buffers_of({"": value})], False
    is_open = (into_objects or dataclasses.is_dataclass(value)) and not isinstance(value, _LEAVES)
    return list(getattr(value, "__dict__", {}).items()) if is_open else (), True


def _is_steady(key: Any) -> bool:
    """Lightning, for one, keeps scores under the paths of its checkpoints."""
    if isinstance(key, str):
        return not os.path.isabs(key) and not (os.sep in key and os.path.isdir(os.path.dirname(key)))
    return isinstance(key, int)


def _dense(name: str, value: torch.Tensor | np.ndarray) -> list[tuple[str, torch.Tensor]]:
    if isinstance(value, np.ndarray):
        is_numeric = value.dtype.kind in "biuf" and value.dtype.itemsize <= 8
        return [(name, torch.from_numpy(value.astype(value.dtype.newbyteorder("="))))] if is_numeric else []
    if type(value).__name__ == "ShardedTensor":  # it refuses most questions
        return [(name, value)]
    if value.is_nested or value.is_quantized or value.layout != torch.strided:
        return _unpacked(name, value)
    return [(name, dtensors.awaited(value))] if has_elements(value) and not nn.parameter.is_lazy(value) else []


@unintercepted
def _unpacked(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    if tensor.is_nested:
        return [(f"{name}.{place}", part) for place, part in enumerate(tensor.unbind())]
    if tensor.is_quantized:
        return [(name, tensor.dequantize())]
    sparse = tensor.detach().to_sparse_coo().coalesce()
    return [(f"{name}.indices", sparse.indices()), (f"{name}.values", sparse.values())]
