"""Python runs this in every process of a launched command, since its folder leads PYTHONPATH.

It hands over to the user's own sitecustomize, and starts the recording if torch is ever imported.
It must work in any interpreter, so it imports nothing of ours before that.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any


class _Finder:
    """Finds the launcher's own copy of our packages, and notices torch."""

    def __init__(self, homes: "dict[str, str]") -> None:
        self._homes, self._searching = homes, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._homes:
            return importlib.machinery.PathFinder.find_spec(name, [self._homes[name]])
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            _start_after(spec.loader)
        return spec


def _start_after(loader: Any) -> None:
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        del loader.exec_module
        execute(module)
        try:
            importlib.import_module("accuracy_kit.capture.automatic").start()
        except (ImportError, SyntaxError) as error:
            sys.exit(f"accuracy-kit cannot record in {sys.executable}: {error}. Install it in that environment too.")

    loader.exec_module = exec_module


def _hand_over() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = theirs = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(theirs)


if "ACCURACY_KIT_PACKAGES" in os.environ:
    sys.meta_path.insert(0, _Finder(json.loads(os.environ["ACCURACY_KIT_PACKAGES"])))
    if "torch" in sys.modules:  # a .pth file has imported it already
        importlib.import_module("accuracy_kit.capture.automatic").start()
_hand_over()
