"""The same bits on any CPU or GPU: `with portable(): ...`"""

import sys
from types import ModuleType

from accuracy_kit.portable.mode import PortableMode


class _Callable(ModuleType):
    """`accuracy_kit.portable` names both this package and the context manager."""

    def __call__(self) -> PortableMode:
        return PortableMode()


sys.modules[__name__].__class__ = _Callable
