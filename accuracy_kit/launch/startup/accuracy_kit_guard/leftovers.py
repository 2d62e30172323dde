"""Report the files that a rerun reads and that the original run wrote, as a script that resumes itself does."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from typing import Any

NATIVE_READ = "accuracy_kit.read"


def install(span: list[int], kept: list[str], report: str) -> None:
    """`span` has the times, in nanoseconds, at which the original run began and ended."""
    ignored = tuple(f"{folder}/" for folder in ("/dev", "/proc", "/sys", *kept))

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event != NATIVE_READ and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_TRUNC)):
            return
        if isinstance(arguments[0], int) or "__pycache__" in os.fsdecode(arguments[0]):
            return
        with contextlib.suppress(OSError, ValueError):  # the call itself will report a bad path
            facts = os.stat(arguments[0])
            if stat.S_ISREG(facts.st_mode) and span[0] < facts.st_mtime_ns <= span[1]:
                path = os.path.realpath(os.fsdecode(arguments[0]))
                if not path.startswith(ignored):
                    with open(report, "ab") as file:
                        file.write(os.fsencode(path) + b"\0")

    sys.addaudithook(hear)
