"""A copy-on-write view of the file system, which the processes of a rerun share through one folder.

There, `files/` mirrors the paths that were written, and `hidden/` marks the user's entries that were removed.
Nothing here writes anywhere else, apart from the kept folders. It calls `posix`, because `os` is redirected to it.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import posix
import stat
import threading
from collections.abc import Iterator
from typing import NamedTuple

_MOST_LINKS = 40
_SYSTEM = ("/dev", "/proc", "/sys")
_SHARED_MEMORY = "/dev/shm"


class Entry(NamedTuple):
    path: str
    """As the script knows it, with links resolved."""
    ours: int = 0
    """The mode of the layer's copy, or 0 if there is none."""
    theirs: int = 0
    """The mode of the entry on disk, or 0 if there is none or it is hidden."""
    is_kept: bool = False
    is_detour: bool = False
    """Whether the system would find something else by the script's own path."""

    @property
    def mode(self) -> int:
        return self.ours or self.theirs

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


def failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _mode(path: str, follow: bool = False) -> int:
    try:
        return posix.stat(path, follow_symlinks=follow).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            posix.mkdir(path)


class Layer:
    def __init__(self, root: str, kept: list[str]) -> None:
        self.root, self._files = root, f"{root}/files"
        self._kept = {root, *kept}
        self._thread = threading.local()

    def as_known(self, real: str) -> str:
        """The script's path for a real one."""
        return (real[len(self._files) :] or "/") if f"{real}/".startswith(f"{self._files}/") else real

    def leads_to_kept(self, folder: str) -> bool:
        return any(kept.startswith(f"{folder}/") for kept in self._kept)

    def find(self, path: str, follow: bool = True) -> Entry:
        """Look an absolute path up as the kernel would. Only its last part may be missing."""
        known = self.as_known(path)
        pending, links, is_detour = known.rstrip("/").split("/")[::-1], 0, known != path
        trail = [Entry("", stat.S_IFDIR, stat.S_IFDIR)]
        while pending:
            name, folder = pending.pop(), trail[-1]
            if not folder.is_folder:
                raise failure(errno.ENOTDIR if folder.mode else errno.ENOENT, known)
            if name in ("", ".", ".."):
                trail = trail[:-1] if name == ".." and folder.path else trail
                continue
            if folder.path in _SYSTEM and f"{folder.path}/{name}" != _SHARED_MEMORY:
                rest = "/".join([folder.path, name, *pending[::-1]])  # its links are the kernel's own, and no paths
                return Entry(rest, 0, _mode(rest, follow), True, is_detour)
            entry = self.child(folder, name)
            is_detour = is_detour or entry.is_detour
            if not stat.S_ISLNK(entry.mode) or not (pending or follow):
                trail.append(entry)
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise failure(errno.ELOOP, known)
            target = self.as_known(posix.readlink(self.real(entry)))
            trail = trail[:1] if target.startswith("/") else trail
            pending += target.rstrip("/").split("/")[::-1]
        return trail[-1]._replace(is_detour=is_detour)

    def child(self, folder: Entry, name: str) -> Entry:
        path, is_on_disk = f"{folder.path}/{name}", stat.S_ISDIR(folder.theirs)
        if folder.is_kept or path in self._kept or (name == "__pycache__" and is_on_disk):
            return Entry(path, 0, _mode(path), True)
        ours = folder.ours and _mode(self._files + path)
        is_hidden = bool(folder.ours and _mode(self._mark(path)))
        theirs = _mode(path) if is_on_disk and not is_hidden else 0
        is_shared_folder = stat.S_ISDIR(ours) and stat.S_ISDIR(theirs)
        return Entry(path, ours, theirs, False, is_hidden or bool(ours and not is_shared_folder))

    def real(self, entry: Entry) -> str:
        """Where to read it. A folder of the user's keeps its identity, however much is written into it."""
        is_theirs = entry.is_kept or stat.S_ISDIR(entry.theirs) or (entry.theirs and not entry.ours)
        return (entry.path if is_theirs else self._files + entry.path) or "/"

    def own_copy(self, path: str) -> str | None:
        """Where the layer has it, or would have it if it is removed. None if the layer has not touched it."""
        entry = self.find(path)
        is_touched = entry.ours or (entry.is_detour and not entry.theirs)
        return self._files + entry.path if is_touched and not entry.is_kept else None

    def names(self, folder: Entry) -> list[str]:
        if not folder.is_folder:
            raise failure(errno.ENOTDIR if folder.mode else errno.ENOENT, folder.path)
        names = posix.listdir(folder.path or "/") if stat.S_ISDIR(folder.theirs) else []
        if not folder.ours:
            return names
        marks = self._marks(folder.path)
        hidden = set(posix.listdir(marks) if _mode(marks) else ())
        ours = posix.listdir(self._files + folder.path)
        return list(dict.fromkeys([*(name for name in names if name not in hidden), *ours]))

    def writable(self, path: str, follow: bool = True, with_content: bool = True) -> str:
        """Where to change or create it. A file of the user's is copied first."""
        if (entry := self.find(path, follow)).is_kept:
            return self._place(entry)
        with self._locked():
            entry = self.find(path, follow)
            if entry.mode and stat.S_IFMT(entry.mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                return self.real(entry)  # a pipe or a device holds nothing that could be lost
            return self._own(entry, with_content)

    def new(self, path: str) -> str:
        """Where to create what must not exist yet."""
        if (entry := self.find(path, follow=False)).mode:
            raise failure(errno.EEXIST, path)
        return self._place(entry)

    def remove(self, path: str, is_folder: bool) -> None:
        with self._locked():
            entry = self.find(path, follow=False)
            self._require_removable(entry, is_folder)
            self._hide(entry)
            if entry.ours or entry.is_kept:
                (posix.rmdir if is_folder else posix.unlink)(self._place(entry))

    def rename(self, old: str, new: str) -> None:
        with self._locked():
            source, target = self.find(old, follow=False), self.find(new, follow=False)
            if not source.mode:
                raise failure(errno.ENOENT, old)
            if source.path == target.path:
                return
            if target.path.startswith(f"{source.path}/"):
                raise failure(errno.EINVAL, old)
            if target.mode:
                self._require_removable(target, source.is_folder)
            here, there = self._own_all(source), self._place(target)
            self._hide(source)
            if source.is_folder:
                self._hide(target)
            try:
                posix.rename(here, there)
            except OSError as error:  # the layer may be on another disk than a kept folder
                if error.errno != errno.EXDEV:
                    raise
                _move(here, there)

    def _require_removable(self, entry: Entry, is_folder: bool) -> None:
        if not entry.mode:
            raise failure(errno.ENOENT, entry.path)
        if entry.is_folder != is_folder:
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR, entry.path)
        if is_folder and self.names(entry):
            raise failure(errno.ENOTEMPTY, entry.path)

    def _place(self, entry: Entry) -> str:
        place = entry.path if entry.is_kept else self._files + entry.path
        if not entry.is_kept or entry.path in self._kept:
            _make_folders(os.path.dirname(place))
        return place

    def _own(self, entry: Entry, with_content: bool = True) -> str:
        place = self._place(entry)
        if entry.is_kept or entry.ours or not entry.theirs:
            return place
        if entry.is_folder:
            _make_folders(place)
        else:  # other processes read without the lock, and must not see half a copy
            draft = f"{self.root}/draft-{os.urandom(8).hex()}"
            _copy(entry.path, draft, with_content)
            posix.rename(draft, place)
        return place

    def _own_all(self, entry: Entry) -> str:
        place = self._own(entry)
        if stat.S_ISDIR(entry.theirs) and not entry.is_kept:
            for name in self.names(entry):
                self._own_all(self.child(entry, name))
        return place

    def _marks(self, folder: str) -> str:
        return f"{self.root}/hidden/{hashlib.sha256(os.fsencode(folder)).hexdigest()}"

    def _mark(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        return f"{self._marks(folder)}/{name}"

    def _hide(self, entry: Entry) -> None:
        if entry.theirs and not entry.is_kept:
            self._place(entry)  # marks count only in folders that the layer has
            _make_folders(self._mark(entry.path))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if getattr(self._thread, "has_lock", False):  # a signal handler or a finalizer has interrupted us
            yield
            return
        lock = posix.open(self._files, os.O_RDONLY)
        try:
            self._thread.has_lock = True
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do, if another thread has forked
            self._thread.has_lock = False
            posix.close(lock)


def _copy(source: str, target: str, with_content: bool = True) -> None:
    facts = posix.lstat(source)
    if stat.S_ISLNK(facts.st_mode):
        posix.symlink(posix.readlink(source), target)
        return
    with open(posix.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as copy:
        if with_content and stat.S_ISREG(facts.st_mode):
            with open(posix.open(source, os.O_RDONLY), "rb") as original:
                while block := original.read(1 << 22):
                    copy.write(block)
    posix.chmod(target, stat.S_IMODE(facts.st_mode))
    posix.utime(target, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def _move(source: str, target: str) -> None:
    if stat.S_ISDIR(_mode(source)):
        _make_folders(target)
        for name in posix.listdir(source):
            _move(f"{source}/{name}", f"{target}/{name}")
        posix.rmdir(source)
        return
    with contextlib.suppress(FileNotFoundError):
        posix.unlink(target)
    _copy(source, target)
    posix.unlink(source)
