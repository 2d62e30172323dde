"""Python runs this in every process of a launched command, since its folder leads PYTHONPATH.

It hands over to the user's own sitecustomize, and starts the recording if torch is ever imported.
For another revision's run, it also keeps the process out of the working tree.
It must work in any interpreter, such as that of a tool which the command calls.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_IS_TOO_OLD = sys.version_info < (3, 11)


class _Finder:
    """Finds the launcher's own copy of our packages."""

    def __init__(self, homes: "dict[str, str]") -> None:
        self._homes = homes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "torch" and _IS_TOO_OLD:
            problem = f"accuracy-kit cannot record in {sys.executable}, as it needs Python 3.11 or newer. Use that."
            if "ACCURACY_KIT_PROFILE" in os.environ:
                sys.exit(problem)
            print(problem, file=sys.stderr)  # a job that is only watched goes on
        return importlib.machinery.PathFinder.find_spec(name, [self._homes[name]]) if name in self._homes else None


def _hand_over() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = theirs = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(theirs)


# Another copy of this file may have handed over to it, as when a revision that is run holds the kit itself.
_is_first = not any(hasattr(finder, "_homes") for finder in sys.meta_path)
_homes = json.loads(os.environ.get("ACCURACY_KIT_PACKAGES", "{}")) if _is_first else {}
if "wrapt" in _homes:  # last, so that a script gets its own release
    sys.meta_path.append(_Finder({"wrapt": _homes.pop("wrapt")}))
if "ACCURACY_KIT_LAYER" in os.environ and "accuracy_kit_guard" not in sys.modules:
    importlib.import_module("accuracy_kit_guard").install(json.loads(os.environ["ACCURACY_KIT_LAYER"]))
if "ACCURACY_KIT_TREE" in os.environ and "accuracy_kit_tree" not in sys.modules:
    importlib.import_module("accuracy_kit_tree").install(*json.loads(os.environ["ACCURACY_KIT_TREE"]))
if _homes:
    sys.meta_path.insert(0, _Finder(_homes))
    if not _IS_TOO_OLD:
        importlib.import_module("accuracy_kit.observing.guest").arrive()
_hand_over()
