"""How launchers on several hosts hear from each other, through nothing but a shared folder.

Each node keeps replacing one small file that no other writes. A reader times the changes by its own clock, so the
hosts' clocks need not agree, and the file system needs no locks or notifications.
"""

import contextlib
import dataclasses
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, Literal

from accuracy_kit.records.atomic import replacing

_BEAT = 0.25
_STATE = "state.json"


@dataclasses.dataclass(frozen=True)
class State:
    run: str
    """A random mark of this launch, so that a straggler from an earlier one in the same place is never heard."""
    host: str
    beat: int = 0
    phase: Literal["joining", "training", "stopping", "ended"] = "joining"
    status: int | None = None
    """Once node 0 has ended, this is the exit status of all. Another node's is 0 if its command did its part."""
    reason: str | None = None
    quoted: list[int] = dataclasses.field(default_factory=list)
    """The nodes whose output goes with node 0's reason. Each launcher reads that from their logs."""
    signal: int | None = None
    """The one that this launcher was told to stop by. Node 0 also repeats the others'."""


def folder_of(out: Path, node: int) -> Path:
    return out / "hosts" / str(node)


class Heartbeat:
    """Publishes this node's state from a thread, which goes on while the launcher merges or compares."""

    def __init__(self, out: Path, node: int, run: str) -> None:
        self._path = folder_of(out, node) / _STATE
        self.state = State(run, socket.gethostname())
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def start(self) -> None:
        self.post()
        threading.Thread(target=self._beat, daemon=True).start()

    def post(self, **changes: Any) -> None:
        with self._lock:
            self.state = dataclasses.replace(self.state, beat=self.state.beat + 1, **changes)
            # The next beat tries again. If none gets through, the others report this node as lost.
            with contextlib.suppress(OSError), replacing(self._path) as file:
                file.write(json.dumps(dataclasses.asdict(self.state)).encode())

    def close(self) -> None:
        self._closed.set()
        self.post()

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT):
            self.post()


class Listener:
    """Follows another node's state. Without `run`, it keeps to the first launch that it hears."""

    def __init__(self, out: Path, node: int, run: str | None = None) -> None:
        self.node, self._folder, self._run = node, folder_of(out, node), run
        self.state: State | None = None
        self.silence = 0.0
        """For how many seconds the state had not changed, when it was last read."""
        self._changed_at = time.monotonic()

    @property
    def label(self) -> str:
        return f"node {self.node} ({self.state.host})" if self.state else f"node {self.node}"

    def listen(self) -> State | None:
        asked_at = time.monotonic()  # before the read, so that our own slow file system is not their silence
        heard = self._read()
        if heard and heard != self.state and self._run in (None, heard.run):
            self.state, self._run, self._changed_at = heard, heard.run, time.monotonic()
        self.silence = max(asked_at - self._changed_at, 0.0)
        return self.state

    def _read(self) -> State | None:
        try:
            if self.state is None:
                for folder in reversed(self._folder.parents[:3]):
                    refresh(folder)
            refresh(self._folder)
            return State(**json.loads((self._folder / _STATE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None


def refresh(folder: Path) -> None:
    """Opening a folder makes an NFS client check what it has cached of the names in it."""
    with contextlib.suppress(OSError):
        os.scandir(folder).close()
