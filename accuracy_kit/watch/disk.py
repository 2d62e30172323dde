"""A rank's files and messages. A disk that is full, or does not answer, must not hold the job up."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from accuracy_kit.launch.signals import tell
from accuracy_kit.records.atomic import replacing

Result = TypeVar("Result")
_MOST_WAITING = 4
PATIENCE = 20.0


class Disk:
    def __init__(self, is_speaker: bool) -> None:
        self._may_complain, self._process = is_speaker, os.getpid()
        self._threads: list[threading.Thread] = []
        self._turn = threading.Lock()

    def do(self, work: Callable[[], Result], wait: float = 0) -> Result | None:
        """In a thread. The result is None unless that ends well within `wait` seconds."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= _MOST_WAITING or self._process != os.getpid():
            return None
        results: list[Result] = []
        thread = threading.Thread(target=self._try, args=(work, results), name="accuracy-kit-disk", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python starts no thread while it exits
            self._try(work, results)
        else:
            self._threads.append(thread)
            thread.join(wait) if wait else None
        return results[0] if results else None

    def _try(self, work: Callable[[], Result], results: list[Result]) -> None:
        try:
            with self._turn:
                results.append(work())
        except OSError as error:
            if self._may_complain:
                self._may_complain = False
                say(f"cannot write {error.filename or 'its files'}: {error.strerror}. Incidents still show here")

    def write(self, path: Path, content: bytes, wait: float = 0) -> None:
        def work() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(content)

        self.do(work, wait)

    def close(self) -> None:
        with suppress(IndexError):
            self._threads[-1].join(PATIENCE)


def say(text: str) -> None:
    tell(f"accuracy-kit: {text}.")
