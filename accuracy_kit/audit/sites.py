"""Where in the model, and in the script, something happens."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn


class Site(NamedTuple):
    module: str | None
    """Its name in the model, or the class of an outermost one. In the backward pass it is that of the forward."""
    line: str
    is_backward: bool


@dataclass(eq=False)
class ModuleCall:
    module: nn.Module
    name: str
    outer: "ModuleCall | None"
    arguments: dict[str, Any] = field(default_factory=dict)
    """By the names that its `forward` gives them. Tensors are copies. An inner call has only those of integers."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The same with batches taken apart, so that each tensor, flag and list of lengths has its own name."""

    def lineage(self) -> list["ModuleCall"]:
        """From the outermost call to this one."""
        return [*(self.outer.lineage() if self.outer else ()), self]


def named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        declared = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):  # a scripted module has no signature
        return {f"args.{index}": item for index, item in enumerate(args)} | kwargs
    names = [item.name for item in declared if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    return {names[index] if index < len(names) else f"args.{index}": item for index, item in enumerate(args)} | kwargs


def fields_of(arguments: Mapping[str, Any], depth: int = 3) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, item in arguments.items():
        if isinstance(item, torch.Tensor | bool):
            found[name] = item
        elif isinstance(item, list | tuple) and item and all(type(number) is int for number in item):
            found[name] = torch.tensor(item, device="cpu")
        elif depth and (parts := _parts_of(name, item)):
            # Two texts of one batch may have the same keys.
            own = fields_of(parts, depth - 1)
            found |= {f"{name}.{key}": part for key, part in own.items()} if own.keys() & found.keys() else own
    return found


def _parts_of(name: str, item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return {str(key): part for key, part in item.items()}
    if isinstance(item, list | tuple):
        return (
            item._asdict()
            if hasattr(item, "_asdict")
            else {f"{name}.{place}": part for place, part in enumerate(item[:8])}
        )
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {declared.name: getattr(item, declared.name, None) for declared in dataclasses.fields(item)}
    is_batch = isinstance(item, SimpleNamespace) or "batch" in type(item).__name__.lower()
    return dict(getattr(item, "__dict__", {})) if is_batch and not isinstance(item, nn.Module) else {}
