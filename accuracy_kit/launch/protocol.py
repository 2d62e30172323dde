"""What a launcher and its training processes tell each other.

Our own ranks send lines of JSON on a pipe, and keep a table of what each waits for. A user's
command may close both, so its processes leave files.
"""

import json
import os
import select
from pathlib import Path
from typing import Any

OUT_VARIABLE = "ACCURACY_KIT_OUT"
NODE_VARIABLE = "ACCURACY_KIT_NODE_RANK"
PROFILE_VARIABLE = "ACCURACY_KIT_PROFILE"
TRACE_VARIABLE = "ACCURACY_KIT_TRACE"
NOISE_VARIABLE = "ACCURACY_KIT_NOISE"
TAP_VARIABLE = "ACCURACY_KIT_TAP"
TREE_VARIABLE = "ACCURACY_KIT_TREE"

_SLOT = 128


class Reporter:
    def __init__(self, events: int, waits: int, rank: int) -> None:
        self._events, self._waits, self._rank = events, waits, rank

    def send(self, event: str, **details: Any) -> None:
        line = json.dumps({"event": event, "rank": self._rank, **details}).encode() + b"\n"
        # Only a write up to this size is sure not to mix with another rank's.
        if len(line) > select.PIPE_BUF:
            self.send(event, **details | {"message": details["message"][: len(details["message"]) * 3 // 4] + "..."})
        else:
            os.write(self._events, line)

    def waiting_for(self, label: str) -> None:
        os.pwrite(self._waits, label.encode()[:_SLOT].ljust(_SLOT, b"\0"), self._rank * _SLOT)


def waiting_for(waits: int, rank: int) -> str:
    """The collective that a rank is in, or "" if it is in none."""
    return os.pread(waits, _SLOT, rank * _SLOT).rstrip(b"\0").decode(errors="replace")


def refusal_path(run: Path) -> Path:
    return run / "parts" / "refusal.txt"


def stopped_path(run: Path, rank: int) -> Path:
    return run / "parts" / f"stopped-{rank}"


def training_path(run: Path, process: int) -> Path:
    return _mark(run, "training", os.environ.get(NODE_VARIABLE, "0"), process)


def failed_path(run: Path, process: int) -> Path:
    return _mark(run, "failed", os.environ.get(NODE_VARIABLE, "0"), process)


def broken_path(run: Path, process: int) -> Path:
    """The recorder has failed in that process, and the training goes on unrecorded. The file's text says why."""
    return _mark(run, "broken", os.environ.get(NODE_VARIABLE, "0"), process)


def broken_marks(run: Path) -> list[Path]:
    return sorted((run / "parts").glob("broken-*"))


def _mark(run: Path, event: str, node: int | str, process: int) -> Path:
    """Processes on different hosts may have the same number."""
    return run / "parts" / f"{event}-{node}-{process}"


def trainers(run: Path, node: int) -> list[int]:
    """The processes of a node that trained."""
    return sorted(int(path.name.rpartition("-")[2]) for path in (run / "parts").glob(f"training-{node}-*"))


def failed_trainers(run: Path, node: int) -> list[int]:
    """The processes of a node that trained and then failed."""
    return [process for process in trainers(run, node) if _mark(run, "failed", node, process).exists()]


def any_stopped(run: Path) -> bool:
    return any((run / "parts").glob("stopped-*"))


def all_stopped(run: Path, ranks: int) -> bool:
    return ranks > 0 and all(stopped_path(run, rank).exists() for rank in range(ranks))


FAULTS = (
    "stale-weights",
    "unordered-refresh",
    "norm-counts-replicas",
    "norm-drops-shards",
    "norm-skips-expert-gtp",
    "combine-row-by-node",
    "clip-disabled",
)
