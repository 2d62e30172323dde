"""Find the tensors in whatever a script saves or a model returns, under names that hold no path and no address."""

import re
import time
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from accuracy_kit.capture import dtensors, modules
from accuracy_kit.capture.tensors import has_elements
from accuracy_kit.records.timings import is_saved_time
from accuracy_kit_kernels.dispatch import unintercepted

_MOST_OBJECTS = 3
"""How many objects deep the search goes. Containers do not count."""
_CONTAINERS = (Mapping, list, tuple, deque)
_PATH = re.compile(r"(?:~|\.{0,2})/.*|.*/.*\.(?:ckpt|pt|pth|bin|safetensors)")
_GIVEN = re.compile(
    r"(?i)(?:.*\.)?(?:(?:\w+_)?(?:args|arguments|config|cfg|conf|h(?:yper)?_?param(?:eter)?s|params|opts|options|settings)"
    r"|__metadata__|loops\..*_progress|\w*batch_size|\w*accum\w*_(?:steps|batches)|world_size|num_workers"
    r"|(?:\w+_)?(?:pid|port|(?:job|run|task|trial|process|experiment)_?id))(?:\..*)?"
    r"|(?:.*\.)?param_groups\.\d+\.(?:fused|foreach|capturable)"
)
"""What a training was given, how it was divided, and where it ran. A change in these counts where it has a result."""
_OF_SETTINGS = re.compile(r"\w*(?:Namespace|Arg(?:ument)?s|Config|Cfg|Options|Settings|Param(?:eter)?s)")
_DAY = 86_400
_HELD = (torch.Tensor, torch.ScriptObject)
_Test = Callable[[Any], bool]
_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.MethodType)


def tensors_returned(name: str, output: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A cache of keys and values is no result, and grows with each token. Nor is a module that a result refers to."""
    return tensors_within(name, output, lambda item: isinstance(item, nn.Module) or "Cache" in type(item).__name__)


def tensors_within(
    name: str, value: Any, is_passed: _Test = lambda _: False, depth: int = _MOST_OBJECTS, above: tuple[Any, ...] = ()
) -> Iterator[tuple[str, torch.Tensor]]:
    """No method of the script's is called for that, apart from those of its containers."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield from _dense(name or "tensor", value)
    elif not isinstance(value, _LEAVES) and not any(value is outer for outer in above) and not is_passed(value):
        is_object = not isinstance(value, _CONTAINERS)
        for place, (key, item) in enumerate(items_of(value) if depth or not is_object else ()):
            inner = f"{name}{'.' * bool(name)}{key if _is_steady(key) else place}"
            if _are_numbers(item):
                if _is_result(inner, item, (*above, value)):
                    yield from _dense(inner, _as_array(item))
            elif not isinstance(item, _LEAVES):
                yield from tensors_within(inner, item, is_passed, depth - is_object, (*above, value))


def _listed(item: Any) -> list[Any]:
    return list(item) if isinstance(item, list | tuple | set | frozenset) and item else [item]


def _are_numbers(item: Any) -> bool:
    return all(isinstance(one, int | float | np.number | np.bool_) for one in _listed(item))


def _is_result(name: str, numbers: Any, holders: tuple[Any, ...]) -> bool:
    """As opposed to a setting, a measured time or a reading of the clock."""
    if _GIVEN.fullmatch(name) or any(_OF_SETTINGS.fullmatch(type(holder).__name__) for holder in holders):
        return False
    now = time.time()
    is_clock = any(
        all((now - _DAY) * unit < number < (now + _DAY) * unit for number in _listed(numbers))
        for unit in (1, 1e3, 1e6, 1e9)
    )
    return not is_clock and not any(map(is_saved_time, name.split(".")))


def _as_array(numbers: Any) -> np.ndarray:
    """Integers beyond 64 bits, as in the state of NumPy's generators, become the bytes of their digits."""
    array = np.array(sorted(numbers) if isinstance(numbers, set | frozenset) else numbers)
    return np.frombuffer(repr(array.tolist()).encode(), np.uint8) if array.dtype == object else array


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) and value and isinstance(value[0], str) and value[0] == "MT19937":
        return enumerate(value[:2])  # NumPy's generator counts by its state, as the others do
    if isinstance(value, _CONTAINERS):
        return enumerate(list(value))
    if isinstance(value, nn.Module):
        tables = ((prefix, vars(part)) for prefix, part in modules.modules_of({"": value}))
        others = [
            (prefix + key, item) for prefix, own in tables for key, item in own.items() if isinstance(item, _HELD)
        ]
        return [*modules.parameters_of({"": value}).items(), *modules.buffers_of({"": value}), *others]
    if isinstance(value, torch.ScriptObject):  # such as a quantised layer's packed weights
        return [("state", value.__getstate__())] if value._has_method("__getstate__") else ()  # type: ignore[attr-defined]
    slots = (item for base in type(value).__mro__ for item in vars(base).items())
    filled = [(key, getattr(value, key, None)) for key, slot in slots if isinstance(slot, types.MemberDescriptorType)]
    return [*getattr(value, "__dict__", {}).items(), *filled]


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
    if tensor.layout == torch.jagged:  # a wrapper, which cannot run operators here
        return [(f"{name}.{key.lstrip('_')}", getattr(tensor, key)) for key in tensor.__tensor_flatten__()[0][:2]]  # type: ignore[attr-defined]
    if tensor.is_nested:
        return [(f"{name}.{place}", part) for place, part in enumerate(tensor.unbind())]
    if tensor.is_quantized:
        return [(name, tensor.dequantize())]
    sparse = tensor.detach().to_sparse_coo().coalesce()
    return [(f"{name}.indices", sparse.indices()), (f"{name}.values", sparse.values())]
