"""Act on a module once it is imported, without importing it: DTensor alone takes a second."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)  # the other finders still decide where it comes from
        finally:
            self._is_searching = False
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self._action()

        loader.exec_module = execute_and_act
        return spec


@contextmanager
def once_imported(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` now if the module is loaded, and otherwise as soon as that happens within the block."""
    if name in sys.modules:
        action()
        yield
        return
    finder = _Finder(name, action)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
