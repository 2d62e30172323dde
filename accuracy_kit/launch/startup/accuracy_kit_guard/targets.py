"""Replace functions of modules that are loaded already, or as they load."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accuracy_kit import patching
else:
    from . import patching


def wrap(target: str, wrapper: Callable[[Any], Any]) -> None:
    """`target` is "module:dotted.name". A version of the library that lacks it is left alone."""
    name, _, path = target.partition(":")
    patching.once_imported(name, functools.partial(_wrap, path.split("."), wrapper))


def _wrap(path: list[str], wrapper: Callable[[Any], Any], owner: Any) -> None:
    for name in path[:-1]:
        owner = getattr(owner, name, None)
    if owner is None or (original := getattr(owner, path[-1], None)) is None:
        return
    wrapped: Any = functools.update_wrapper(wrapper(original), original, updated=())
    if isinstance(original, type):
        wrapped = _class_made_by(wrapped, original)
    if isinstance(owner, type):
        declared = next(vars(base)[path[-1]] for base in owner.__mro__ if path[-1] in vars(base))
        wrapped = staticmethod(wrapped) if isinstance(declared, staticmethod) else wrapped
    patching.replaced(owner, path[-1], wrapped)


def _class_made_by(make: Callable[..., Any], original: type) -> type:
    """A native class may allow neither a new `__init__` nor a subclass, and `isinstance` must still work."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

    return StandIn(original.__name__, (), {})


def replace_everywhere(replacements: dict[Any, Any]) -> None:
    """Also where a loaded module holds the original under a name of its own, as `tarfile` does with `open`."""
    by_identity = {id(original): replacement for original, replacement in replacements.items()}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name not in ("posix", "_io") and not name.startswith(str(__package__)):
            names = vars(module)
            names.update({key: by_identity[id(value)] for key, value in names.items() if id(value) in by_identity})
