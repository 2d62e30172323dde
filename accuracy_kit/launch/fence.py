"""`python fence.py PLAN COMMAND...` runs a command where Linux keeps its writes from the user's files.

Overlays send every write to a scratch layer. They are in a namespace of the command's own, go when it ends, and need
the right to mount. A user namespace would give anybody that right, but its overlays cannot rename a folder. Failing
overlays, Landlock refuses every write outside some folders, for any user. This imports nothing of ours.
"""

import contextlib
import ctypes
import hashlib
import json
import os
import re
import stat
import struct
import sys
from pathlib import Path
from typing import Any

SHARED_MEMORY = "/dev/shm"
_NEW_NAMESPACE = 0x20000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446  # Landlock's calls, the same on every architecture
_NO_NEW_PRIVILEGES = 38
_BENEATH_A_PATH = 1
# Writing a file, and removing, making or moving an entry of any type.
_CHANGES = 0b11_1111_1111_0010
_TRUNCATION = 1 << 14
_SYSTEM = ("/dev", "/proc", "/sys")


def _call(function: str, *arguments: int | bytes | None) -> int:
    widened = (ctypes.c_long(item) if isinstance(item, int) else item for item in arguments)
    if (result := getattr(ctypes.CDLL(None, use_errno=True), function)(*widened)) < 0:
        raise OSError(ctypes.get_errno(), f"{function}{arguments[:2]}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def version() -> int:
    """Landlock's, or 0. The first refuses every move between folders, and so counts as none."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and (found := _call("syscall", _CREATE, None, 0, 1)) > 1:
            return found
    return 0


def _restrict(writable: list[str]) -> None:
    changes = _CHANGES | (_TRUNCATION if version() > 2 else 0)
    rules = _call("syscall", _CREATE, struct.pack("=Q", changes), 8, 0)
    for folder in (*_SYSTEM, *writable):
        with contextlib.suppress(OSError):  # a cache may be where we cannot write either
            os.makedirs(folder, exist_ok=True)
            rule = struct.pack("=Qi", changes, os.open(folder, os.O_PATH))
            _call("syscall", _ADD_RULE, rules, _BENEATH_A_PATH, rule, 0)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call("syscall", _RESTRICT, rules, 0)


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, os.fsencode(options))


def _mount_points() -> list[str]:
    """Each comes after those that it lies in."""
    fields = [line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    points = {os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), field)) for field in fields}
    is_system = re.compile(f"({'|'.join(_SYSTEM)})(/|$)").match
    return sorted({"/", SHARED_MEMORY, *(point for point in points if not is_system(point))})


def _sockets() -> list[str]:
    """One that is seen through an overlay refuses connections."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    return sorted({line[line.index(" /") + 1 :] for line in lines if " /" in line})


def _cover(point: str, target: str, scratch: str) -> None:
    if os.path.isdir(point) and not os.statvfs(point).f_flag & os.ST_RDONLY:
        place = f"{scratch}/{hashlib.sha256(os.fsencode(point)).hexdigest()}"
        for folder in ("upper", "work"):
            os.makedirs(f"{place}/{folder}", exist_ok=True)
        os.chmod(f"{place}/upper", stat.S_IMODE(os.stat(point).st_mode))
        lower, place = (re.sub(r"[\\,:]", r"\\\g<0>", path) for path in (point, place))
        folders = f"lowerdir={lower},upperdir={place}/upper,workdir={place}/work"
        _mount("overlay", target, 0, "overlay", f"{folders},redirect_dir=on,index=off")
        return
    _mount(point, target, _BIND)
    if os.path.isfile(point):  # a file that is mounted by itself can have no overlay
        _mount("", target, _REMOUNT | _BIND | _READ_ONLY)


def _overlay(plan: dict[str, Any]) -> None:
    folder, root = os.getcwd(), f"{plan['layer']}/root"
    os.makedirs(root, exist_ok=True)
    _call("unshare", _NEW_NAMESPACE)
    _mount("", "/", _RECURSIVE | _PRIVATE)
    for point in filter(os.path.exists, _mount_points()):
        # Shared memory has to stay in memory.
        _cover(point, root + point, plan["memory"] if point == SHARED_MEMORY else plan["layer"])
        for system in _SYSTEM if point == "/" else ():
            _mount(system, root + system, _BIND | _RECURSIVE)
    for path in map(os.path.realpath, [*plan["kept"], *_sockets()]):
        if os.path.exists(path) and os.path.exists(root + path):
            _mount(path, root + path, _BIND)
    os.chroot(root)
    os.chdir(folder)


if __name__ == "__main__":
    if (plan := json.loads(sys.argv[1]))["is_mounted"]:
        try:
            _overlay(plan)
        except OSError as error:
            sys.exit(f"your files could not be covered, so nothing was run: {error}. Set ACCURACY_KIT_GUARD=python.")
    else:
        _restrict([plan["layer"], *plan["kept"]])
    os.execvp(sys.argv[2], sys.argv[2:])
