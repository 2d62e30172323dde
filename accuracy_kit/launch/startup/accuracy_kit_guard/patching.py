"""Replace functions of modules that are loaded already, or as they load."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class AfterImport:
    def __init__(self) -> None:
        self._actions: dict[str, list[Callable[[ModuleType], None]]] = {}

    def add(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._actions.setdefault(name, []).append(action)

    def wrap(self, target: str, wrapper: Callable[[Any], Any]) -> None:
        """`target` is "module:dotted.name". A version of the library that lacks it is left alone."""
        name, _, path = target.partition(":")
        self.add(name, functools.partial(_wrap, path.split("."), wrapper))

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._actions.keys() & sys.modules.keys():
            self._act(name, sys.modules[name])

    def _act(self, name: str, module: ModuleType) -> None:
        for action in self._actions[name]:
            action(module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._actions:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or not spec.has_location:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            self._act(name, module)

        loader.exec_module = exec_module
        return spec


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
        setattr(owner, path[-1], staticmethod(wrapped) if isinstance(declared, staticmethod) else wrapped)
    else:
        setattr(owner, path[-1], wrapped)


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
