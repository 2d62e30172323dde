"""The in-place, `out=` and foreach forms of an operator follow from the rule of its plain form."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from accuracy_kit.portable.rules.arithmetic import store
from accuracy_kit.portable.rules.registry import RULES

_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")
_PER_TENSOR = {
    "norm": "linalg_vector_norm",
    "maximum": "clamp_min",
    "maximum_": "clamp_min_",
    "minimum": "clamp_max",
    "minimum_": "clamp_max_",
}


@functools.cache
def derive(operator: Any) -> Callable[..., Any] | None:
    name = operator._schema.name.partition("::")[2]
    if outputs(operator):
        twin = _twin(operator, name, _signature(operator))
        return twin and functools.partial(_into, twin, outputs(operator))
    if name.startswith("_foreach_"):
        return _foreach(operator, name.removeprefix("_foreach_"))
    if name.endswith("_"):
        plain = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
        twin = _twin(operator, plain, _signature(operator))
        return twin and functools.partial(_in_place, twin)
    return None


def outputs(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments if argument.is_out]


def _signature(operator: Any) -> list[str]:
    arguments = operator._schema.arguments
    return [str(item.type) for item in arguments if not item.is_out and item.name not in _FACTORY_OPTIONS]


def _twin(operator: Any, name: str, signature: list[str]) -> Any:
    """The overload of `name` that takes these arguments, if it has a rule."""
    packet = getattr(getattr(torch.ops, operator.namespace), name, None)
    for overload in (getattr(packet, key) for key in packet.overloads()) if packet else ():
        if overload is not operator and not outputs(overload) and _signature(overload) == signature and _of(overload):
            return overload
    return None


def _of(operator: Any) -> Any:
    return RULES.get(operator) or derive(operator)


def _in_place(twin: Any, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return store(target, _of(twin)(target, *args, **kwargs))


def _into(twin: Any, names: list[str], *args: Any, **kwargs: Any) -> Any:
    targets = [kwargs.pop(name) for name in names]
    for option in {"dtype", "device"}.intersection(item.name for item in twin._schema.arguments if item.kwarg_only):
        kwargs[option] = kwargs.get(option) or getattr(targets[0], option)
    results = _of(twin)(*args, **kwargs)
    for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
        store(target if target.shape == result.shape else target.resize_(result.shape), result)
    return tuple(targets) if len(targets) > 1 else targets[0]


def _foreach(operator: Any, name: str) -> Callable[..., Any] | None:
    from accuracy_kit.portable.mode import PortableMode  # which imports this module

    packet = getattr(torch.ops.aten, _PER_TENSOR.get(name, name), None)
    if packet is None:
        return None

    def each(*args: Any, **kwargs: Any) -> list[torch.Tensor] | None:
        count = next(len(item) for item in args if isinstance(item, list))
        columns = [item if isinstance(item, list) else [item] * count for item in args]
        if name.startswith("addc") and len(args) > 3 and isinstance(args[3], torch.Tensor):
            columns[3] = args[3].tolist()
        # Through the dispatcher, which picks each tensor's overload as a loop in Python would.
        with PortableMode():
            results = [_call(packet, name, row, kwargs) for row in zip(*columns, strict=True)]
        return results if operator._schema.returns else None

    return each


def _call(packet: Any, name: str, row: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    if name.startswith("addc") and len(row) > 3:
        return packet(*row[:3], value=row[3])
    if name == "norm" and len(row) > 2:
        return packet(*row[:2], dtype=row[2])
    return packet(*row, **kwargs)
