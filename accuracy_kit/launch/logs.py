"""Where a command's output is kept, and what the terminal is shown of it."""

import os
from collections.abc import Sequence
from pathlib import Path

from accuracy_kit.records import redaction

_LAST_LINES = 20


def path_of(out: Path, node: int) -> Path:
    return out / "logs" / (f"command-{node}.log" if node else "command.log")


def quoted(lines: Sequence[str], whose: str = "its", command: Sequence[str] = ()) -> str:
    text = "\n".join([f"The end of {whose} output:", *(f"    {line}" for line in lines)])
    return redaction.redacted(text, command) if lines else ""


def end_of(out: Path, node: int) -> list[str]:
    try:
        with path_of(out, node).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - (1 << 16), 0))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except OSError:  # another host's command may never have started
        return []
    # A launcher's own report comes last, and would push out the error that matters.
    errors = [index for index, line in enumerate(lines) if line.endswith("Traceback (most recent call last):")]
    shown = lines[-_LAST_LINES:]
    if len(errors) > 1 and errors[0] < len(lines) - _LAST_LINES:
        shown = [*lines[errors[0] : errors[1]][:_LAST_LINES], "...", *shown]
    return shown
