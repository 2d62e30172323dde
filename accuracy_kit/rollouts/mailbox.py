"""Carry what any process has sampled to the ranks, through files beside their parts. Nobody waits for anybody."""

import itertools
import json
import os
import threading
import uuid
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from accuracy_kit.records import digests, parts
from accuracy_kit.records.atomic import replacing
from accuracy_kit.rollouts.lines import Edges

_KEPT_WEIGHTS = 64
_KEPT_MARKS = 64
_names: dict[int, str] = {}
new_session = itertools.count().__next__


def own_name() -> str:
    """A fork gets another."""
    return _names.setdefault(os.getpid(), uuid.uuid4().hex)


def _folder(run: Path) -> Path:
    return run / parts.FOLDER / "rollouts"


class Outbox:
    """An event is in the file before the tokens can reach a trainer."""

    def __init__(self, run: Path) -> None:
        self.run, self._folder = run, _folder(run)
        self._weights: deque[Path] = deque()
        self._lock = threading.RLock()

    def post(self, *events: dict[str, Any]) -> None:
        own = {"thread": threading.get_ident()}
        lines = [json.dumps(event | own, default=lambda array: array.tobytes().hex()) + "\n" for event in events]
        with self._lock:
            if lines and self._is_open():
                with (self._folder / f"{own_name()}.jsonl").open("ab") as file:
                    file.write("".join(lines).encode())

    def _is_open(self) -> bool:
        """A process may outlive its run."""
        if not self._folder.exists() and self._folder.parent.exists():
            self._folder.mkdir(exist_ok=True)
        return self._folder.exists()

    def post_weights(self, edges: Edges) -> str:
        """Return their key. An engine that has not changed writes nothing."""
        key = f"{own_name()}-{digests.of_bytes(edges.names.tobytes() + edges.sums.tobytes())}"
        with self._lock:
            if (path := self._folder / f"{key}.npz") not in self._weights and self._is_open():
                with replacing(path) as file:
                    np.savez(file, **edges._asdict())
                self._weights.append(path)
                if len(self._weights) > _KEPT_WEIGHTS:
                    self._weights.popleft().unlink(missing_ok=True)
        return key


class Inbox:
    """Other processes' files are read only on demand, so a rank notes how far each had come at each update."""

    def __init__(self, run: Path) -> None:
        self._folder = _folder(run)
        self._read: dict[str, int] = {}
        self._marks: deque[tuple[int, dict[str, int]]] = deque()

    def _sizes(self) -> dict[str, int]:
        try:
            with os.scandir(self._folder) as entries:
                return {entry.name[:-6]: entry.stat().st_size for entry in entries if entry.name.endswith(".jsonl")}
        except FileNotFoundError:
            return {}

    def mark(self, step: int) -> None:
        """What is there now was sampled before the policy moved on from this step."""
        if sizes := self._sizes():
            self._marks.append((step, sizes))
        if len(self._marks) > _KEPT_MARKS:
            self._marks.popleft()

    def events(self, step: int, of_others: bool) -> Iterator[tuple[str, int, dict[str, Any]]]:
        """The new ones, each with its process and the step that the policy was at."""
        for name, size in sorted(self._sizes().items()):
            if (of_others or name == own_name()) and size > (done := self._read.get(name, 0)):
                with (self._folder / f"{name}.jsonl").open("rb") as file:
                    file.seek(done)
                    for line in file:
                        if not line.endswith(b"\n"):
                            break
                        done = self._read[name] = done + len(line)
                        at = next((then for then, sizes in self._marks if sizes.get(name, 0) >= done), step)
                        yield name, at, json.loads(line)

    def weights(self, key: str) -> Edges | None:
        try:
            with np.load(self._folder / f"{key}.npz") as stored:
                return Edges(**stored)
        except FileNotFoundError:
            return None
