"""The same bits on any CPU or GPU: `with portable(): ...`. `@portable.rule(operator)` adds a rule.

The rules name many of torch's insides, so they load on first use: a native recording must work on a torch that has
changed one of those.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch  # noqa: F401 - first, for the reason given in accuracy_kit.__getattr__

if TYPE_CHECKING:
    from accuracy_kit.portable.context import Portable
    from accuracy_kit.portable.mode import rule

__all__ = ["is_active", "rule"]


def is_active() -> bool:
    # Another thread may be half way through importing the module.
    current = getattr(sys.modules.get(f"{__name__}.mode"), "current", None)
    return current is not None and current() is not None


def in_force() -> str | None:
    """The name of this thread's numerics, unless they are torch's own."""
    return sys.modules[f"{__name__}.numerics"].Chosen.name if is_active() else None


def __getattr__(name: str) -> Any:
    if name != "rule":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.mode").rule


class _Callable(ModuleType):
    """`accuracy_kit.portable` names both this package and the context manager."""

    def __call__(self, numerics: str = "portable") -> "Portable":
        return importlib.import_module(f"{__name__}.context").Portable(numerics=numerics)


sys.modules[__name__].__class__ = _Callable
