"""Find, signal and end the processes that a child has started.

As a program, this is the guardian's last duty: it ends them once their launcher has been killed.
"""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import psutil

from accuracy_kit.launch.signals import NOTICES

VARIABLE = "ACCURACY_KIT_FAMILIES"
"""The names of all families that a process belongs to. It finds those that left the group or lost their parent."""

_ORPHANS_PATIENCE = 600.0  # seconds for a save that no launcher is left to wait for
_POLL = 0.05
_DATA_WORKER = "pt_data_worker"


class Family:
    def __init__(self, group: int, name: str, is_training: bool) -> None:
        self._group, self._name = group, name
        self._is_training = is_training
        """Otherwise it is a build or one of our own programs, which sees to what it starts in other groups."""

    def members(self, is_whole: bool = False) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == self._group or ((is_whole or self._is_training) and self._has(process)):
                    found.append(process)
        return living(found)

    def _has(self, process: psutil.Process) -> bool:
        return self._name in process.environ().get(VARIABLE, "").split()

    def addressees(self, number: int, trainers: Collection[int] = ()) -> list[psutil.Process]:
        """Those that must be sent a signal so that each gets it once.

        Where trainers are known, that is only they and what started them, since a save may need their helpers.
        """
        members = {process.pid: process for process in self.members()}
        members = _leading_to(trainers, members) or members
        catching = {pid for pid in members if _has_disposition(pid, "SigCgt", number)}
        chosen = []
        for process in members.values():
            with contextlib.suppress(psutil.Error, OSError):
                # torchrun starts its workers in other groups, and passes on the signals that it catches.
                is_served = os.getpgid(process.pid) != self._group and process.ppid() in catching
                is_served = is_served and not _is_shell(members[process.ppid()])
                # A DataLoader raises in the midst of a save if one of its workers dies.
                if not is_served and process.name() != _DATA_WORKER:
                    chosen.append(process)
        # A notice that the training can handle must not kill the shell or the torchrun around it.
        handling = [process for process in chosen if process.pid in catching]
        return handling if handling and number in NOTICES else chosen

    def bytes_written(self) -> int:
        total = 0
        for process in self.members():
            with contextlib.suppress(psutil.Error, AttributeError):  # only Linux counts them
                total += process.io_counters().write_chars
        return total

    def kill(self, is_whole: bool = False) -> None:
        members = self.members(is_whole)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, signal.SIGKILL)
        send(members, signal.SIGKILL)


def _leading_to(trainers: Collection[int], members: Mapping[int, psutil.Process]) -> dict[int, psutil.Process]:
    found: dict[int, psutil.Process] = {}
    for pid in trainers:
        with contextlib.suppress(psutil.Error):
            while pid in members and pid not in found:
                found[pid], pid = members[pid], members[pid].ppid()
    return found


def _is_shell(process: psutil.Process) -> bool:
    """One catches signals for its traps, and passes none on."""
    return bool(re.fullmatch(r"\w{0,3}sh|busybox", Path(process.exe()).name))


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def heeding(processes: Iterable[psutil.Process], number: int) -> list[psutil.Process]:
    """One that ignores a signal will not end on it, so there is no point in waiting for it."""
    return [process for process in processes if not _has_disposition(process.pid, "SigIgn", number)]


def living(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def end_within(awaited: Collection[psutil.Process], seconds: float, gives_up: Callable[[], object] = bool) -> bool:
    deadline = time.monotonic() + seconds
    while (left := living(awaited)) and time.monotonic() < deadline and not gives_up():
        time.sleep(_POLL)
    return not left


def _has_disposition(pid: int, kind: str, number: int) -> bool:
    """Without /proc, a process is taken to catch every signal."""
    try:
        mask = re.search(rf"^{kind}:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace"), re.MULTILINE)
    except OSError:
        mask = None
    return bool(int(mask[1], 16) >> (number - 1) & 1) if mask else kind == "SigCgt"


def _end_orphans(family: Family, saving: Collection[int]) -> None:
    """`saving` are those that the launcher had told to stop, and was waiting for."""
    if saving:
        awaited = [process for process in family.members() if process.pid in saving]
    else:
        addressees = family.addressees(signal.SIGTERM)
        awaited = heeding(addressees, signal.SIGTERM)
        send(addressees, signal.SIGTERM)
    family.kill(is_whole=not end_within(awaited, _ORPHANS_PATIENCE))


if __name__ == "__main__":
    _end_orphans(Family(int(sys.argv[1]), sys.argv[2], sys.argv[3] == "True"), set(map(int, sys.argv[4:])))
