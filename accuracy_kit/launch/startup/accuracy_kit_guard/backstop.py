"""Refuse a change that Python is about to make to a user's file by a way that was not redirected."""

from __future__ import annotations

import errno
import stat
import sys
from typing import Any

from .calls import WRITING, absolute, opening
from .layer import Layer

# For each event, where its arguments have the paths that change, and the descriptors of their folders.
_CHANGES: dict[str, tuple[tuple[int, int | None], ...]] = {
    "open": ((0, None),),
    "os.chmod": ((0, 2),),
    "os.chown": ((0, 3),),
    "os.link": ((0, 2), (1, 3)),
    "os.mkdir": ((0, 2),),
    "os.remove": ((0, 1),),
    "os.removexattr": ((0, None),),
    "os.rename": ((0, 2), (1, 3)),
    "os.rmdir": ((0, 1),),
    "os.setxattr": ((0, None),),
    "os.symlink": ((1, 2),),
    "os.truncate": ((0, None),),
    "os.utime": ((0, 3),),
}


def install(layer: Layer) -> None:
    def is_harmless(path: str, event: str) -> bool:
        if path.startswith(f"{layer.root}/"):
            return True
        if event == "os.mkdir" and layer.leads_to_kept(path):
            return True
        entry = layer.find(path, follow=event == "open")
        return entry.is_kept or (event == "open" and stat.S_IFMT(entry.mode) in (stat.S_IFIFO, stat.S_IFCHR))

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGES:
            return
        if event == "open":
            is_redirected = arguments[1] is not None and arguments[0] == getattr(opening, "file", None)
            if is_redirected or not arguments[2] & WRITING:
                return
        for place, folder_place in _CHANGES[event]:
            folder = None if folder_place is None or arguments[folder_place] < 0 else arguments[folder_place]
            if not isinstance(arguments[place], int) and not is_harmless(absolute(arguments[place], folder), event):
                advice = "A rerun may not change your files, and this call cannot be redirected. Use `open` or `os`"
                raise PermissionError(errno.EPERM, advice, arguments[place])

    sys.addaudithook(hear)
