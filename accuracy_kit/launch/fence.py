"""Have Linux refuse a rerun every write outside some folders. Landlock does that for any user.

As a program, this takes a rerun's plan and a command, and becomes that command. It imports nothing of ours.
"""

import contextlib
import ctypes
import json
import os
import struct
import sys

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446  # the same on every architecture
_NO_NEW_PRIVILEGES = 38
_BENEATH_A_PATH = 1
# Writing a file, and removing, making or moving an entry of any type.
_CHANGES = 0b11_1111_1111_0010
_TRUNCATION = 1 << 14
_SYSTEM = ("/dev", "/proc", "/sys")


def _call(number: int, *arguments: int | bytes | None) -> int:
    widened = (ctypes.c_long(item) if isinstance(item, int) else item for item in (number, *arguments))
    if (result := ctypes.CDLL(None, use_errno=True).syscall(*widened)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def version() -> int:
    """Landlock's, or 0. The first refuses every move between folders, and so counts as none."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and (found := _call(_CREATE, None, 0, 1)) > 1:
            return found
    return 0


def _enter(writable: list[str]) -> None:
    changes = _CHANGES | (_TRUNCATION if version() > 2 else 0)
    rules = _call(_CREATE, struct.pack("=Q", changes), 8, 0)
    for folder in (*_SYSTEM, *writable):
        with contextlib.suppress(OSError):  # a cache may be where we cannot write either
            os.makedirs(folder, exist_ok=True)
            _call(_ADD_RULE, rules, _BENEATH_A_PATH, struct.pack("=Qi", changes, os.open(folder, os.O_PATH)), 0)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT, rules, 0)


if __name__ == "__main__":
    plan = json.loads(sys.argv[1])
    _enter([plan["layer"], *plan["kept"]])
    os.execvp(sys.argv[2], sys.argv[2:])
