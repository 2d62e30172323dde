"""Tell the user of a run while it goes on. Threads do that, so the launcher's signals and deadlines wait for none."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from accuracy_kit.checks import Lookout
from accuracy_kit.compare.result import Finding
from accuracy_kit.launch.echo import Echo

_FINDINGS_POLL, _OUTPUT_POLL = 0.5, 0.1
_OF_THE_CORES, _OF_ONE_CORE = 1 / 12, 1 / 2
"""The most that a thread takes. It shares the ranks' cores, and rather falls behind."""
_PATIENCE = 1.0


class Audience(NamedTuple):
    on_finding: Callable[[Finding], None] | None = None
    on_output: Callable[[str], None] | None = None

    @contextlib.contextmanager
    def told_of_findings(self, run: Path) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Whatever fails here fails in the merge too, which reports it.
            with contextlib.suppress(Exception, SystemExit):
                if self.on_finding:
                    stack.enter_context(_repeating(Lookout(run, self.on_finding).look, _FINDINGS_POLL, _PATIENCE))
            yield

    @contextlib.contextmanager
    def shown(self, log: Path, command: Sequence[str] = ()) -> Iterator[None]:
        if self.on_output is None:
            yield
            return
        echo = Echo(log, command, self.on_output)
        try:
            with _repeating(echo.look, _OUTPUT_POLL, None):
                yield
        finally:
            with contextlib.suppress(OSError):  # there may be no terminal any more
                echo.finish()


NOBODY = Audience()


@contextlib.contextmanager
def _repeating(look: Callable[[], bool], poll: float, patience: float | None) -> Iterator[None]:
    """`look` says whether it is behind. An error ends the looking, and nothing else."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    has_ended, rest = threading.Event(), 1 / min(_OF_THE_CORES * cores, _OF_ONE_CORE) - 1

    def repeat() -> None:
        pause = poll
        with contextlib.suppress(Exception, SystemExit):
            while not has_ended.wait(pause):
                start = time.monotonic()
                least = 0 if look() else poll
                pause = max(least, rest * (time.monotonic() - start))

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join(patience)
