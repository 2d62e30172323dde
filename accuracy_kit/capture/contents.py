"""Find the tensors in whatever a script saves or a model returns, under names that hold no path and no address."""

import re
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from accuracy_kit.capture import dtensors, modules
from accuracy_kit.capture.tensors import has_elements, tensors_in
from accuracy_kit_kernels.dispatch import unintercepted

_MOST_OBJECTS = 3
"""How many objects deep the search goes. Containers do not count."""
_CONTAINERS = (Mapping, list, tuple, deque)
_PATH = re.compile(r"(?:~|\.{0,2})/.*|.*/.*\.(?:ckpt|pt|pth|bin|safetensors)")
# Any other number may be a time, or an id.
_TO_RESUME_BY = re.compile(
    r"(?:.*\.)?(?:param_groups\.\d+\.(?!params\.).*|(?:global_)?step|(?:last_)?epoch|iter(?:ation|_num)?|lr|_last_lr\.\d+)"
)
_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.MethodType)


def tensors_within(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """No method of the script's is called for that, apart from those of its containers."""
    return _within(name, value, _MOST_OBJECTS, (), lambda _: False)


def tensors_returned(name: str, output: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A cache of keys and values is no result, and grows with each token. Nor is a module that a result refers to."""
    return _within(
        name, output, _MOST_OBJECTS, (), lambda item: isinstance(item, nn.Module) or "Cache" in type(item).__name__
    )


def _within(
    name: str, value: Any, depth: int, above: tuple[int, ...], is_passed: Callable[[Any], bool]
) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield from _dense(name or "tensor", value)
    elif not isinstance(value, _LEAVES) and id(value) not in above and not is_passed(value):
        is_object = not isinstance(value, _CONTAINERS)
        for place, (key, item) in enumerate(_items_of(value) if depth or not is_object else ()):
            inner = f"{name}{'.' * bool(name)}{key if _is_steady(key) else place}"
            if isinstance(item, int | float) and _TO_RESUME_BY.fullmatch(inner):
                yield from tensors_in(inner, item, numbers=True)
            elif not isinstance(item, _LEAVES):
                yield from _within(inner, item, depth - is_object, (*above, id(value)), is_passed)


def _items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, _CONTAINERS):
        return enumerate(list(value))
    if isinstance(value, nn.Module):
        parts = modules.modules_of({"": value})
        others = [(prefix + key, item) for prefix, part in parts for key, item in vars(part).items() if _is_held(item)]
        return [*modules.parameters_of({"": value}).items(), *modules.buffers_of({"": value}), *others]
    if isinstance(value, torch.ScriptObject):  # such as a quantised layer's packed weights
        return [("state", value.__getstate__())] if value._has_method("__getstate__") else ()  # type: ignore[attr-defined]
    slots = (item for base in type(value).__mro__ for item in vars(base).items())
    filled = [(key, getattr(value, key, None)) for key, slot in slots if isinstance(slot, types.MemberDescriptorType)]
    return [*getattr(value, "__dict__", {}).items(), *filled]


def _is_held(attribute: Any) -> bool:
    return isinstance(attribute, torch.Tensor | torch.ScriptObject)


def _is_steady(key: Any) -> bool:
    """Lightning, for one, keeps scores under the paths of its checkpoints."""
    return not _PATH.fullmatch(key) if isinstance(key, str) else isinstance(key, int)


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
