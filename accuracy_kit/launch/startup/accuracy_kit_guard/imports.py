"""Let Python import what the rerun has written. Its import system calls `posix` and `_io` by itself."""

from __future__ import annotations

import posix
import sys
from types import SimpleNamespace
from typing import Any

from .calls import absolute
from .layer import Layer
from .targets import replace_everywhere


def install(layer: Layer) -> None:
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
