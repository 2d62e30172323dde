"""Python runs this in every process of a launched command, since its folder leads PYTHONPATH.

It hands over to the user's own sitecustomize, and starts the recording if torch is ever imported.
For another revision's run, it also keeps the process out of the working tree.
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


def _seed() -> "int | None":
    profile = json.loads(os.environ["ACCURACY_KIT_PROFILE"])
    return profile["seed"] + int(os.environ.get("RANK") or 0) if profile["deterministic"] else None


def _on_torch(module: ModuleType) -> None:
    observer = "tapping" if "ACCURACY_KIT_TAP" in os.environ else "automatic"
    try:
        importlib.import_module(f"accuracy_kit.capture.{observer}").start(_seed())
    except (ImportError, SyntaxError) as error:
        sys.exit(f"accuracy-kit cannot record in {sys.executable}: {error}. Install it in that environment too.")


def _on_generator(module: ModuleType) -> None:
    """Each is seeded as it is imported, which is before the script can seed it."""
    seed = _seed()
    if seed is not None:
        module.seed(seed % 2**32)


def _on_multiprocessing(module: ModuleType) -> None:
    """A child's failure shows only in a status, which its parent may never look at."""
    bootstrap = module.BaseProcess._bootstrap

    def run_and_report(*args: Any, **kwargs: Any) -> int:
        status = bootstrap(*args, **kwargs)
        if status and (launcher := sys.modules.get("accuracy_kit.capture.launcher")):
            launcher.mark_failed()
        return status

    module.BaseProcess._bootstrap = run_and_report


_AFTER_IMPORT = {
    "random": _on_generator,
    "numpy.random": _on_generator,
    "multiprocessing.process": _on_multiprocessing,
    "torch": _on_torch,
}


class _Finder:
    """Finds the launcher's own copy of our packages, and notices the imports above."""

    def __init__(self, homes: "dict[str, str]") -> None:
        self._homes = homes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._homes:
            return importlib.machinery.PathFinder.find_spec(name, [self._homes[name]])
        if name not in _AFTER_IMPORT:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            _follow(spec.loader, _AFTER_IMPORT[name])
        return spec


def _follow(loader: Any, action: Any) -> None:
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        del loader.exec_module
        execute(module)
        action(module)

    loader.exec_module = exec_module


def _hand_over() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = theirs = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(theirs)


# Another copy of this file may have handed over to it, as when a revision that is run holds the kit itself.
if "ACCURACY_KIT_LAYER" in os.environ and "accuracy_kit_guard" not in sys.modules:
    importlib.import_module("accuracy_kit_guard").install(json.loads(os.environ["ACCURACY_KIT_LAYER"]))
if "ACCURACY_KIT_TREE" in os.environ and "accuracy_kit_tree" not in sys.modules:
    importlib.import_module("accuracy_kit_tree").install(*json.loads(os.environ["ACCURACY_KIT_TREE"]))
if "ACCURACY_KIT_PACKAGES" in os.environ and not any(hasattr(finder, "_homes") for finder in sys.meta_path):
    sys.meta_path.insert(0, _Finder(json.loads(os.environ["ACCURACY_KIT_PACKAGES"])))
    for _name, _action in _AFTER_IMPORT.items():
        if _name in sys.modules:  # a .pth file has imported it already
            _action(sys.modules[_name])
_hand_over()
