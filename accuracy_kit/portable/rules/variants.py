"""Operators that need no rule of their own.

The in-place, `out=` and foreach forms of an operator follow from the rule of its plain form. One that deals in neither
tensors nor floats, such as a library's `cuda_version`, runs as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accuracy_kit.portable.rules.arithmetic import store
from accuracy_kit.portable.rules.registry import BY_NAME, RULES

_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")
_PER_TENSOR = {
    "norm": "linalg_vector_norm",
    "maximum": "clamp_min",
    "maximum_": "clamp_min_",
    "minimum": "clamp_max",
    "minimum_": "clamp_max_",
}
_PLAIN = ("IntType", "SymIntType", "BoolType", "SymBoolType", "StringType", "DeviceObjType", "NoneType")
_CONTAINERS = ("OptionalType", "ListType", "TupleType", "DictType")
_KEYS = torch._C.DispatchKey

Rule = Callable[..., Any]
Mode = Callable[[], TorchDispatchMode]


@functools.cache
def derive(operator: Any, mode: Mode) -> Rule | None:
    """Return the rule that follows for an operator, if one does. A foreach form loops over its tensors in `mode`."""
    if operator.name() in BY_NAME:
        return functools.partial(BY_NAME[operator.name()], operator)
    name = operator._schema.name.partition("::")[2]
    if outputs(operator):
        twin = _twin(operator, name, mode)
        return twin and functools.partial(_into, twin, mode, outputs(operator))
    if name.startswith("_foreach_"):
        return _foreach(operator, name.removeprefix("_foreach_"), mode)
    if name.endswith("_"):
        plain = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
        twin = _twin(operator, plain, mode)
        return twin and functools.partial(_in_place, twin, mode)
    return None


def outputs(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments if argument.is_out]


def _signature(operator: Any) -> list[str]:
    arguments = operator._schema.arguments
    return [str(item.type) for item in arguments if not item.is_out and item.name not in _FACTORY_OPTIONS]


def _twin(operator: Any, name: str, mode: Mode) -> Any:
    """Return the overload of `name` that takes the operator's arguments, if it has a rule."""
    packet = getattr(getattr(torch.ops, operator.namespace), name, None)
    if packet is None:
        return None
    for key in packet.overloads():
        overload = getattr(packet, key)
        is_plain = overload is not operator and not outputs(overload)
        if is_plain and _signature(overload) == _signature(operator) and _rule_of(overload, mode):
            return overload
    return None


def _rule_of(operator: Any, mode: Mode) -> Any:
    return RULES.get(operator) or derive(operator, mode)


def _in_place(twin: Any, mode: Mode, target: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    return store(target, _rule_of(twin, mode)(target, *args, **kwargs))


def _into(twin: Any, mode: Mode, names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    targets = [kwargs.pop(name) for name in names]
    options = {item.name for item in twin._schema.arguments if item.kwarg_only}
    for option in options & {"dtype", "device"}:
        kwargs[option] = kwargs.get(option) or getattr(targets[0], option)
    results = _rule_of(twin, mode)(*args, **kwargs)
    for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
        if target.shape != result.shape:
            target.resize_(result.shape)
        store(target, result)
    return tuple(targets) if len(targets) > 1 else targets[0]


def _foreach(operator: Any, name: str, mode: Mode) -> Rule | None:
    packet = getattr(torch.ops.aten, _PER_TENSOR.get(name, name), None)
    if packet is None:
        return None

    def each(*args: Any, **kwargs: Any) -> list[torch.Tensor] | None:
        count = next(len(item) for item in args if isinstance(item, list))
        columns = [item if isinstance(item, list) else [item] * count for item in args]
        if name.startswith("addc") and len(args) > 3 and isinstance(args[3], torch.Tensor):
            columns[3] = args[3].tolist()
        # Through the dispatcher, which picks each tensor's overload as a loop in Python would.
        with mode():
            results = [_call(packet, name, row, kwargs) for row in zip(*columns, strict=True)]
        return results if operator._schema.returns else None

    return each


def _call(packet: Any, name: str, row: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    if name.startswith("addc") and len(row) > 3:
        return packet(*row[:3], value=row[3])
    if name == "norm" and len(row) > 2:
        return packet(*row[:2], dtype=row[2])
    return packet(*row, **kwargs)


def is_tensorless(operator: Any) -> bool:
    schema = operator._schema
    return all(_is_plain(item.type) for item in (*schema.arguments, *schema.returns))


def _is_plain(declared: Any) -> bool:
    if declared.kind() in _CONTAINERS:
        return all(map(_is_plain, declared.containedTypes()))
    return declared.kind() in _PLAIN


def run_tensorless(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Go straight to its kernel. An active mode then sees what the kernel calls, but not the operator again."""
    # With no tensor to choose a kernel by, torch has only these two places for one.
    by_device = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _KEYS.BackendSelect)
    key = _KEYS.BackendSelect if by_device else _KEYS.Undefined
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
