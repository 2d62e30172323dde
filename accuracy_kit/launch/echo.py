"""Pass on what a training writes to its log. It writes to the file alone, so a slow terminal never holds it up."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from accuracy_kit.records import redaction

_CHUNK = 1 << 14
_LONGEST_LINE = 1 << 16
_CUT = " ... (the rest of this line is in the log)"
_LINE_END = re.compile(rb"[\r\n]")
# A colour between a name and its value would hide that the value is a secret.
_STYLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Echo:
    """Only whole lines are shown, since half a secret cannot be told for one."""

    def __init__(self, log: Path, command: Sequence[str], show: Callable[[str], None]) -> None:
        self._log, self._command, self._show = log, command, show
        self._file: BinaryIO | None = None
        self._pending, self._last_word, self._is_skipping = b"", "", False

    def look(self) -> bool:
        """Show some more, and say whether yet more is waiting."""
        if self._file is None and self._log.exists():
            self._file = self._log.open("rb")
        data = self._file.read(_CHUNK) if self._file else b""
        is_behind = len(data) == _CHUNK
        if self._is_skipping:
            found = _LINE_END.search(data)
            data, self._is_skipping = data[found.start() :] if found else b"", not found
        data = self._pending + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end:
            self._show(self._redacted(data[:end]))
        self._pending = data[end:]
        if len(self._pending) > _LONGEST_LINE:
            self._show(self._redacted(self._pending)[: _LONGEST_LINE // 16] + _CUT)
            self._pending, self._is_skipping = b"", True
        return is_behind

    def finish(self) -> None:
        """Up to where the log ends now, since what the command left in the background may write on."""
        size = self._log.stat().st_size if self._log.exists() else 0
        while self.look() and self._file and self._file.tell() < size:
            pass
        if self._pending or self._is_skipping:
            self._show(self._redacted(self._pending + b"\n"))
        if self._file:
            self._file.close()

    def _redacted(self, data: bytes) -> str:
        """An option may end one line, and its value begin the next."""
        text, before = _STYLE.sub("", data.decode(errors="replace")), self._last_word
        self._last_word = "".join(text.rsplit(None, 1)[-1:])[-100:] or before
        return redaction.redacted(f"{before}\n{text}", self._command).partition("\n")[2]
