"""The same bits on any CPU or GPU: `with portable(): ...`. `@portable.rule(operator)` adds a rule."""

import sys
from types import ModuleType

import torch  # noqa: F401 - first, for the reason given in accuracy_kit.__getattr__

from accuracy_kit.portable.context import Portable
from accuracy_kit.portable.mode import is_active, rule

__all__ = ["is_active", "rule"]


class _Callable(ModuleType):
    """`accuracy_kit.portable` names both this package and the context manager."""

    def __call__(self) -> Portable:
        return Portable()


sys.modules[__name__].__class__ = _Callable
