"""Which line of the script is running."""

import sys
from collections.abc import Collection
from types import CodeType, FrameType

import torch

import accuracy_kit_kernels
from accuracy_kit.profile import files

_LIBRARIES = tuple(map(str, (*torch.__path__, *accuracy_kit_kernels.__path__, files.PACKAGE, "<")))


def current_line(within: Collection[CodeType] = ()) -> str:
    """The innermost line that is neither torch's nor ours. The search ends at a frame of the code `within`."""
    frame: FrameType | None = sys._getframe()
    while frame and not (within and frame.f_code in within):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
