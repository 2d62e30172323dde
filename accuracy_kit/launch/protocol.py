"""What a launcher and its training processes tell each other.

Our own ranks send lines of JSON on a pipe, and keep a table of what each waits for. A user's
command may close both, so its processes leave files.
"""

import json
import os
import select
from pathlib import Path
from typing import Any, Literal

OUT_VARIABLE = "ACCURACY_KIT_OUT"
NODE_VARIABLE = "ACCURACY_KIT_NODE_RANK"
PROFILE_VARIABLE = "ACCURACY_KIT_PROFILE"
TRACE_VARIABLE = "ACCURACY_KIT_TRACE"
AUDIT_VARIABLE = "ACCURACY_KIT_AUDIT"
WATCH_VARIABLE = "ACCURACY_KIT_WATCH"
NOISE_VARIABLE = "ACCURACY_KIT_NOISE"
TAP_VARIABLE = "ACCURACY_KIT_TAP"
TREE_VARIABLE = "ACCURACY_KIT_TREE"
LAYER_VARIABLE = "ACCURACY_KIT_LAYER"
PACKAGES_VARIABLE = "ACCURACY_KIT_PACKAGES"
CLUSTER_VARIABLE = "ACCURACY_KIT_ON_CLUSTER"
"""Set in a job on a Ray cluster that the command did not start."""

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


def is_in_rerun() -> bool:
    return LAYER_VARIABLE in os.environ


def determinism_variables(is_deterministic: bool) -> dict[str, str]:
    """Those that must be set before Python starts. The user's own values win."""
    usual = {"PYTHONHASHSEED": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if is_deterministic else {}
    return {name: os.environ.get(name, value) for name, value in usual.items()}


def refusal_path(run: Path) -> Path:
    return run / "parts" / "refusal.txt"


def spread_path(run: Path) -> Path:
    """Tells the merge that the ranks may be on several hosts."""
    return run / "parts" / "spread"


def stopped_path(run: Path, rank: int) -> Path:
    return run / "parts" / f"stopped-{rank}"


def mark_path(run: Path, event: Literal["training", "failed", "dead", "broken"], process: int | None = None) -> Path:
    """By default this process's. The mark "training" holds its rank, and "broken" says why the recorder failed."""
    return run / "parts" / f"{event}-{os.environ.get(NODE_VARIABLE, '0')}-{process or os.getpid()}"


def marks(run: Path, event: str, node: int) -> dict[int, Path]:
    """By process, of one node: processes on different hosts may have the same number."""
    return {int(path.name.rpartition("-")[2]): path for path in sorted((run / "parts").glob(f"{event}-{node}-*"))}


def broken_marks(run: Path) -> list[Path]:
    return sorted((run / "parts").glob("broken-*"))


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
