"""Import a repository's code from another revision's checkout, never from the working tree or an installed copy."""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_SOURCE_FOLDERS = ("", "src", "lib", "python")


def _is_within(path: str, folder: str) -> bool:
    return (os.path.realpath(path) + os.sep).startswith(folder + os.sep)


def _is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


class _Finder:
    def __init__(self, repository: str, tree: str) -> None:
        self._repository, self._tree = repository, tree
        # A virtual environment, or Python itself, may lie inside the repository.
        prefixes = map(os.path.realpath, (sys.prefix, sys.base_prefix))
        self._own = [tree, *(prefix for prefix in prefixes if not _is_within(repository, prefix))]

    def moved(self, path: str) -> str:
        is_theirs = _is_within(path, self._repository) and not _is_installed(path)
        if not is_theirs or any(_is_within(path, folder) for folder in self._own):
            return path
        return os.path.normpath(os.path.join(self._tree, os.path.relpath(os.path.realpath(path), self._repository)))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if path is None and (spec is None or _is_installed(spec.origin or "")):
            folders = [os.path.join(self._tree, folder) for folder in _SOURCE_FOLDERS]
            own = importlib.machinery.PathFinder.find_spec(name, folders)
            if own is not None and own.origin:
                return own
        if spec is None or not spec.has_location or (origin := self.moved(str(spec.origin))) == spec.origin:
            return spec
        if not os.path.exists(origin):
            raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
        return importlib.util.spec_from_file_location(name, origin)


def install(repository: str, tree: str) -> None:
    finder = _Finder(repository, tree)
    sys.path[:] = map(finder.moved, sys.path)
    sys.meta_path.insert(0, finder)
