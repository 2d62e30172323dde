"""Where in the model, and in the script, something happens."""

import inspect
import sys
import traceback
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

import accuracy_kit_kernels
from accuracy_kit.profile import files

_LIBRARIES = tuple(map(str, (*torch.__path__, *accuracy_kit_kernels.__path__, files.PACKAGE, "<")))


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


def current_line() -> str:
    """The innermost line that is neither torch's nor ours."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}"
    return ""
