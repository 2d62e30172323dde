"""Start child processes that get our signals, have the time to act on them, and do not outlive us."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import psutil

from accuracy_kit.launch import family, signals
from accuracy_kit.profile import files

_GRACE = 30.0  # seconds between SIGTERM and SIGKILL, where we end a child for a reason of our own
_POLL = 0.02

Trainers = Callable[[], Collection[int]] | None
"""For a user's training, it says which processes have trained so far."""


def module_command(module: str) -> list[str]:
    # -P keeps the working folder from hiding installed modules, unless that is where we came from ourselves.
    flags = [] if str(files.PACKAGE.parent) == sys.path[0] else ["-P"]
    return [sys.executable, *flags, "-m", module]


class Child:
    """A command with all that it starts. Whoever waits for it must keep calling `poll`."""

    def __init__(self, process: subprocess.Popen[bytes], name: str, inbox: signals.Inbox, trainers: Trainers) -> None:
        self.pid, self._process, self._inbox = process.pid, process, inbox
        self._trained: Callable[[], Collection[int]] = trainers or tuple
        facts = process.pid, name, trainers is not None
        self.family = family.Family(*facts)
        self._guardian = signals.Guardian([*module_command(family.__name__), *map(str, facts)])
        self.notices = 0
        """How many it has been given."""
        self.before_notice: Callable[[], None] = lambda: None
        self._stops = 0
        self._is_stopping = self._is_let_go = False

    def poll(self) -> int | None:
        """Its exit status, if it has one. After a signal to stop, wait for its end and raise KeyboardInterrupt."""
        status = self._process.poll()
        if number := self._next_stop():
            self._stop(number, is_sent=self._guardian.also_got(number))
        return status

    def count_as_interrupted(self) -> NoReturn:
        """It has ended on a notice. Wait for its workers, and then stop as on Ctrl-C."""
        self._inbox.stops.append(signal.SIGINT)
        self._await(self._awaited([]))

    def let_go(self) -> None:
        """It has ended well, so what it left in the background, such as an upload, may go on."""
        self._is_let_go = not self._awaited([])

    def _next_stop(self) -> int | None:
        """Notices are passed on at once."""
        self._guardian.listen()
        for number in self._inbox.take():
            if number in signals.STOPS:
                self._stops += 1
                return number
            self.notices += 1
            addressees = [] if self._guardian.also_got(number) else self.family.addressees(number, self._trained())
            self.before_notice()
            family.send(addressees, number)
        return None

    def _stop(self, number: int, is_sent: bool) -> NoReturn:
        addressees = self.family.addressees(number, self._trained())
        awaited = self._awaited(family.heeding(addressees, number))
        self._guardian.note_saving(process.pid for process in awaited)
        if not is_sent:
            family.send(addressees, number)
        name = signal.Signals(number).name
        signals.tell(f"{name} was passed on. Waiting for the command to end; a second signal ends it at once.")
        self._await(awaited)

    def _awaited(self, signalled: Sequence[psutil.Process]) -> list[psutil.Process]:
        """A worker may outlive the shell that started it. A helper that got no signal may never end."""
        wanted = {self.pid, *self._trained()}
        return [*signalled, *(process for process in self.family.members() if process.pid in wanted)]

    def _await(self, awaited: Sequence[psutil.Process]) -> NoReturn:
        self._is_stopping = True
        if not family.end_within(awaited, math.inf, lambda: self._next_stop() and self._stops > 1):
            self.family.kill(is_whole=True)
        raise KeyboardInterrupt

    def end(self) -> None:
        if not self._is_let_go:
            if not self._is_stopping and (addressees := self.family.addressees(signal.SIGTERM)):
                awaited = family.heeding(self._awaited([]), signal.SIGTERM)
                family.send(addressees, signal.SIGTERM)
                family.end_within(awaited, _GRACE, lambda: len(self._inbox.stops) > 1)
            self.family.kill()
        self._process.wait()
        self._guardian.dismiss()


@contextlib.contextmanager
def started(
    command: Sequence[str], variables: Mapping[str, str], trainers: Trainers = None, **options: Any
) -> Iterator[Child]:
    """Run a command for the length of the block. `options` are Popen's, and must give it a process group of its own."""
    name = uuid.uuid4().hex
    environment = {**variables, family.VARIABLE: f"{variables.get(family.VARIABLE, '')} {name}".strip()}
    with signals.held_back() as inbox:
        process = subprocess.Popen(command, env=environment, **{"stdin": subprocess.DEVNULL, **options})
        child = Child(process, name, inbox, trainers)
        try:
            yield child
        finally:
            child.end()


def run_child(command: Sequence[str], folder: Path, variables: Mapping[str, str | None]) -> tuple[int, str, str]:
    """Return a command's status, its standard output and its errors. A variable that is None is unset."""
    environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        with started(command, environment, cwd=folder, stdout=output, stderr=errors, process_group=0) as child:
            while (status := child.poll()) is None:
                time.sleep(_POLL)
            if status and child.notices:
                child.count_as_interrupted()
        output.seek(0)
        errors.seek(0)
        return status, output.read().decode(errors="replace"), errors.read().decode(errors="replace")
