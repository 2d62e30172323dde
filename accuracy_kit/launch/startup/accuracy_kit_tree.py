"""Keep another revision's run within its checkout: redirect its imports, and refuse what cannot be redirected."""

import contextlib
import filecmp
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


class _Checkout:
    def __init__(self, repository: str, tree: str) -> None:
        self._repository, self._tree = repository, tree
        # A virtual environment, or Python itself, may lie inside the repository.
        prefixes = map(os.path.realpath, (sys.prefix, sys.base_prefix))
        self._own = [tree, *(prefix for prefix in prefixes if not _is_within(repository, prefix))]
        self._seen: set[str] = set()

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

    def hear(self, event: str, arguments: "tuple[Any, ...]") -> None:
        """A path that a script spells out, or a link, can lead back to the working tree, where both sides agree."""
        if event in ("open", "os.chdir") and isinstance(arguments[0], (str, bytes, os.PathLike)):
            with contextlib.suppress(OSError, ValueError):  # the call itself will report a bad path
                path = os.path.abspath(os.fsdecode(arguments[0]))
                if event == "os.chdir":
                    self.check_folder(path)
                elif path not in self._seen:
                    self._seen.add(path)  # first, since comparing opens it again
                    if not arguments[2] & (os.O_WRONLY | os.O_TRUNC):
                        self._check_file(path)

    def check_folder(self, path: str) -> None:
        own = self.moved(path)
        if os.path.isdir(own) and not os.path.samefile(own, path):
            _refuse(f"changed into {path}", 'Let it find its folder by its own place, as with cd "$(dirname "$0")"')

    def _check_file(self, path: str) -> None:
        own = self.moved(path)
        if own != path and os.path.isfile(own) and not filecmp.cmp(own, path, shallow=False):
            real = os.path.realpath(path)
            link = f" through the link {path}" if real != path else ""
            _refuse(f"read {real}{link}", "Make that path relative, or pass it as an argument")


def _refuse(deed: str, remedy: str) -> None:
    """Not by an exception, which the script might swallow. Its shell might swallow the status too."""
    message = f"the command {deed}, which is your working tree's and not this revision's. {remedy}."
    print(message, file=sys.stderr, flush=True)
    if out := os.environ.get("ACCURACY_KIT_OUT"):
        with open(os.path.join(out, "parts", "refusal.txt"), "w", errors="backslashreplace") as file:
            file.write(message)
    os._exit(2)


def install(repository: str, tree: str) -> None:
    checkout = _Checkout(repository, tree)
    sys.path[:] = map(checkout.moved, sys.path)
    sys.meta_path.insert(0, checkout)
    checkout.check_folder(os.getcwd())
    sys.addaudithook(checkout.hear)
