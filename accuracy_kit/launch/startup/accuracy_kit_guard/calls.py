"""Send Python's own file functions through the layer. pathlib, shutil, glob and NumPy are built on them."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import json
import os
import posix
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from .layer import Layer
from .targets import replace_everywhere, wrap

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
opening = threading.local()
"""Its `file` is what `open` is about to redirect. Python announces that to audit hooks by the script's own path."""

_OPEN, _FILE = io.open, io.FileIO
# Whether each follows a link in the last place.
_READERS = {"stat": True, "lstat": False, "readlink": False, "statvfs": True, "getxattr": True, "listxattr": True}
_CHANGERS = dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "fchmod", "fchown"), True)
_CHANGERS["lchown"] = False
_USUAL_TEMPORARY = "ACCURACY_KIT_USUAL_TMPDIR"
"""What TMPDIR was before a native program got another. A Python that it starts takes that back."""
_PLACE_OF_VARIABLES = 10  # among the arguments of Popen


def absolute(path: Any, dir_fd: int | None = None) -> str:
    if isinstance(path, int):
        if hasattr(fcntl, "F_GETPATH"):
            return os.fsdecode(fcntl.fcntl(path, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return posix.readlink(f"/proc/self/fd/{path}")
    if not (name := os.fsdecode(path)):
        posix.stat(name)  # this raises the usual error
    return name if name.startswith("/") else f"{posix.getcwd() if dir_fd is None else absolute(dir_fd)}/{name}"


def _like(path: Any, text: str) -> Any:
    return os.fsencode(text) if not isinstance(path, int) and isinstance(os.fspath(path), bytes) else text


class _Builtin:
    """Stands in for a built-in function, which does not become a method when a class holds it."""

    def __init__(self, function: Callable[..., Any], original: Any, module: str) -> None:
        functools.update_wrapper(self, original)
        self._function, self._name, self.__module__ = function, original.__name__, module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._function(*args, **kwargs)
        except OSError as error:
            if error.filename and args and isinstance(args[0], (str, bytes, os.PathLike)):
                error.filename = os.fspath(args[0])
            raise

    def __reduce__(self) -> str:
        return self._name


class _Listed:
    """An `os.DirEntry` of a folder that the rerun has changed."""

    def __init__(self, folder: Any, name: str, known: str) -> None:
        self.name, self._known = _like(folder, name), known
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._known, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._known).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._known) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._known) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._known)

    def is_junction(self) -> bool:
        return False


class _Listing(contextlib.AbstractContextManager):
    def __init__(self, entries: list[_Listed]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Listed]:
        return self

    def __next__(self) -> _Listed:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())

    def __exit__(self, *_: object) -> None:
        self.close()


class _Calls:
    """The functions of `os`, with their own names for the arguments."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def readable(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if isinstance(path, int):
            return path
        entry = self._layer.find(absolute(path, dir_fd), follow)
        return _like(path, self._layer.real(entry)) if entry.is_detour else path

    def look(self, name: str, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        real = self.readable(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", _READERS[name]))
        return getattr(posix, name)(real, *args, **kwargs)

    def change(self, name: str, /, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        known = absolute(path, dir_fd)
        if isinstance(path, int):
            if not os.path.exists(known):  # a pipe, or a file that has no name
                return getattr(posix, name)(path, *args, **kwargs)
            name = name.lstrip("f")
        real = self._layer.writable(known, kwargs.get("follow_symlinks", _CHANGERS.get(name, True)))
        # A pipe or a device is written in place, but its owner and times stay the user's.
        is_ours = real.startswith(self._layer.root) or self._layer.find(real).is_kept
        return getattr(posix, name)(real, *args, **kwargs) if is_ours else None

    def create(self, name: str, /, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        getattr(posix, name)(self._layer.new(absolute(path, dir_fd)), *args, **kwargs)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        follow = not flags & os.O_NOFOLLOW
        if not flags & WRITING:
            real = self.readable(path, dir_fd, follow)
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            real = self._layer.new(absolute(path, dir_fd))
        else:
            real = self._layer.writable(absolute(path, dir_fd), follow, with_content=not flags & os.O_TRUNC)
        return posix.open(real, flags, mode, dir_fd=dir_fd)

    def access(self, path: Any, mode: int, **kwargs: Any) -> bool:
        try:
            real = self.readable(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True))
        except OSError:
            return False
        return posix.access(real, mode, **kwargs)

    def listdir(self, path: Any = None) -> list[Any]:
        path = "." if path is None else path
        return [_like(path, name) for name in self._layer.names(self._layer.find(absolute(path)))]

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        folder = self._layer.find(absolute(path))
        if not folder.ours and not folder.is_detour:
            with posix.scandir(path) as entries:
                if not any(entry.is_symlink() for entry in entries):  # a link may lead into the layer
                    return posix.scandir(path)
        return _Listing([_Listed(path, name, f"{folder.path}/{name}") for name in self._layer.names(folder)])

    def chdir(self, path: Any) -> None:
        posix.chdir(self.readable(path))

    def getcwd(self) -> str:
        return self._layer.as_known(posix.getcwd())

    def getcwdb(self) -> bytes:
        return os.fsencode(self.getcwd())

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._layer.remove(absolute(path, dir_fd), is_folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._layer.remove(absolute(path, dir_fd), is_folder=True)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        self._layer.rename(absolute(src, src_dir_fd), absolute(dst, dst_dir_fd))

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        posix.symlink(src, self._layer.new(absolute(dst, dir_fd)))

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None, **kwargs: Any
    ) -> None:
        source = self._layer.writable(absolute(src, src_dir_fd), kwargs.get("follow_symlinks", True))
        posix.link(source, self._layer.new(absolute(dst, dst_dir_fd)), **kwargs)

    remove, replace = unlink, rename

    def through_opener(self, original: Any, opener_at: int, /, file: Any, *args: Any, **kwargs: Any) -> Any:
        """With an opener, the file object keeps the name that the script gave."""
        if len(args) < opener_at and kwargs.get("opener") is None:
            kwargs["opener"] = lambda path, flags: self.open(path, flags, 0o666)
        opening.file = file = os.fspath(file) if isinstance(file, os.PathLike) else file
        try:
            return original(file, *args, **kwargs)
        finally:
            opening.file = None


def _raw_file_class(calls: _Calls) -> type:
    class AnyRawFile(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, _FILE) if cls is FileIO else super().__instancecheck__(instance)

    class FileIO(_FILE, metaclass=AnyRawFile):  # type: ignore[misc, valid-type]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            calls.through_opener(super().__init__, 3, *args, **kwargs)

    return FileIO


def _is_native(command: Any, is_for_shell: object) -> bool:
    """Such as a compiler, which needs a temporary folder that it may write to. A shell's may hold the user's data."""
    program = command[0] if isinstance(command, (list, tuple)) and command else command
    is_path = isinstance(program, (str, bytes, os.PathLike)) and not is_for_shell
    return is_path and not re.fullmatch(r"python.*|\w{0,3}sh|.*\.sh", os.path.basename(os.fsdecode(program)))


def install(layer: Layer, private: str) -> None:
    calls = _Calls(layer)
    functions: dict[str, Any] = {name: getattr(calls, name) for name in vars(_Calls) if not name.startswith("_")}
    for method, names in ((calls.look, _READERS), (calls.change, _CHANGERS), (calls.create, ("mkdir", "mkfifo"))):
        functions.update({name: functools.partial(method, name) for name in names})
    originals = {getattr(posix, name): function for name, function in functions.items() if hasattr(posix, name)}
    replacements: dict[Any, Any] = {old: _Builtin(new, old, "os") for old, new in originals.items()}
    for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        abilities.update([replacements[old] for old in abilities & replacements.keys()])
    replacements[_OPEN] = _Builtin(functools.partial(calls.through_opener, _OPEN, 7), _OPEN, "io")
    replacements[_FILE] = _raw_file_class(calls)
    replace_everywhere(replacements)

    def in_private_folder(choose: Any) -> Any:
        """Compilers and sockets use temporary files too, so those have real paths."""

        def chosen(prefix: Any, suffix: Any, folder: Any) -> Any:
            prefix, suffix, usual, kind = choose(prefix, suffix, folder)
            return prefix, suffix, _like(usual, private) if folder is None else usual, kind

        return chosen

    def in_real_folder(start: Any) -> Any:
        def started(process: Any, args: Any, *others: Any, cwd: Any = None, **kwargs: Any) -> None:
            kwargs.update({"cwd": calls.readable(cwd)} if cwd else {})
            if len(others) < _PLACE_OF_VARIABLES and _is_native(args, kwargs.get("shell")):
                given = os.environ if kwargs.get("env") is None else kwargs["env"]
                usual = json.dumps(given.get("TMPDIR"))
                kwargs["env"] = {_USUAL_TEMPORARY: usual, **given, "TMPDIR": private}
            start(process, args, *others, **kwargs)

        return started

    if (usual := os.environ.pop(_USUAL_TEMPORARY, None)) is not None:
        os.environ.pop("TMPDIR", None)
        os.environ.update({} if usual == "null" else {"TMPDIR": json.loads(usual)})
    wrap("tempfile:_sanitize_params", in_private_folder)
    wrap("subprocess:Popen.__init__", in_real_folder)


def redirect_imports(layer: Layer) -> None:
    """Let Python import what the rerun has written. Its import system calls `posix` and `_io` by itself."""
    machinery: Any = sys.modules["_frozen_importlib_external"]
    installed, open_code = (f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/"), machinery._io.open_code

    def located(path: str) -> str:
        """A folder that was written into gives the layer's copy, whose time tells Python to list it again."""
        return layer.own_copy(absolute(path)) or path if not path.startswith(installed) else path

    def listed(path: str) -> list[str]:
        return posix.listdir(path) if path.startswith(installed) else layer.names(layer.find(absolute(path)))

    def opened(path: str) -> Any:
        return open_code(located(path))

    looks = {"stat": lambda path: posix.stat(located(path)), "listdir": listed}
    machinery._os = SimpleNamespace(**{**vars(posix), **looks})
    machinery._io = SimpleNamespace(**{**vars(machinery._io), "open_code": opened})
    replace_everywhere({open_code: opened})
