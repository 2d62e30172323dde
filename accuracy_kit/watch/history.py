"""A job's curves in a fixed amount of room: the latest steps in full, and older ones ever more thinly."""

import io
import json
import zipfile
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.checks import GRADIENT_NORM, LOSS
from accuracy_kit.watch.plan import Folder

CURVES = (LOSS, GRADIENT_NORM, "learning rate")
MOST_LAYERS = 512
_KEPT_STEPS, _KEPT_SAMPLES = 1000, 64
_KEEPING_RANKS = 7
_STEP, _ROWS, _SUM, _COUNT, _HIGH = range(5)


class Points(NamedTuple):
    steps: np.ndarray
    means: np.ndarray
    highs: np.ndarray
    """Both have a column for each curve. A stretch with no finite value has NaN."""


class Thinned:
    """As many recent rows as `room`, and as many again that each stand for a stretch of older ones."""

    def __init__(self, room: int, columns: int) -> None:
        self._room, self._columns = room, columns
        self._recent: deque[tuple[int, Sequence[float]]] = deque()
        self._older = np.zeros((room, 5, columns))
        self._used = 0

    def add(self, step: int, values: Sequence[float]) -> None:
        self._recent.append((step, values))
        if len(self._recent) > self._room:
            self._retire(*self._recent.popleft())

    @np.errstate(all="ignore")
    def _retire(self, step: int, values: Sequence[float]) -> None:
        older = self._older
        rows = older[: self._used, _ROWS, 0]
        if self._used < self._room or rows[-1] >= rows[:-1].min():
            if self._used == self._room:  # the two shortest neighbours make room
                at = int((rows[:-1] + rows[1:]).argmin())
                older[at], older[at + 1 : -1] = _joined(older[at], older[at + 1]), older[at + 2 :].copy()
                self._used -= 1
            older[self._used] = 0
            older[self._used, _HIGH] = np.nan
            self._used += 1
        is_finite = np.isfinite(values)
        finite = np.where(is_finite, values, np.nan)
        row = np.array([np.full(self._columns, step), np.ones(self._columns), np.nan_to_num(finite), is_finite, finite])
        older[self._used - 1] = _joined(older[self._used - 1], row)

    @np.errstate(all="ignore")
    def points(self) -> Points:
        older, steps = self._older[: self._used], [step for step, _ in self._recent]
        recent = np.array([values for _, values in self._recent], np.float64).reshape(-1, self._columns)
        return Points(
            np.concatenate([older[:, _STEP, 0], steps]).astype(np.int64),
            np.concatenate([older[:, _SUM] / older[:, _COUNT], recent]),
            np.concatenate([older[:, _HIGH], recent]),
        )

    def rewind(self, step: int) -> None:
        """The job goes on from a checkpoint, so what followed that is void."""
        self._recent = deque(row for row in self._recent if row[0] <= step)
        self._used = int((self._older[: self._used, _STEP, 0] <= step).sum())

    def as_arrays(self, name: str) -> dict[str, Any]:
        """Their size never changes."""
        recent = np.zeros((self._room, 1 + self._columns))
        if self._recent:
            steps, values = zip(*self._recent, strict=True)
            recent[: len(steps), 0], recent[: len(steps), 1:] = steps, values
        older = self._older.copy()
        older[self._used :] = 0
        return {f"{name}_recent": recent, f"{name}_older": older}

    @classmethod
    def from_arrays(cls, arrays: Any, name: str) -> "Thinned":
        recent, older = arrays[f"{name}_recent"], arrays[f"{name}_older"]
        table = cls(len(older), older.shape[2])
        table._older, table._used = older, int((older[:, _ROWS, 0] > 0).sum())
        table._recent.extend((int(row[0]), row[1:]) for row in recent if row[0])
        return table


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    both = first + second
    both[..., _STEP, :], both[..., _HIGH, :] = second[..., _STEP, :], np.fmax(first, second)[..., _HIGH, :]
    return both


class History:
    def __init__(self) -> None:
        self.curves, self.updates = Thinned(_KEPT_STEPS, len(CURVES)), Thinned(_KEPT_SAMPLES, 1)
        self.facts: dict[str, Any] = {"layers": [], "step": 0, "starts": 0}

    def add_updates(self, step: int, ratios: dict[str, float]) -> None:
        """The layers are those of the first call."""
        if not self.facts["layers"] and ratios:
            self.facts["layers"] = list(ratios)
            self.updates = Thinned(_KEPT_SAMPLES, len(ratios))
        if ratios:
            self.updates.add(step, np.array([ratios.get(name, np.nan) for name in self.facts["layers"]]).tolist())

    def rewind(self, step: int) -> None:
        self.curves.rewind(step)
        self.updates.rewind(step)
        self.facts |= {"step": step, "starts": self.facts["starts"] + 1}

    def as_bytes(self) -> bytes:
        facts = np.frombuffer(json.dumps(self.facts).encode(), np.uint8)
        np.savez(
            file := io.BytesIO(), facts=facts, **self.curves.as_arrays("curves"), **self.updates.as_arrays("updates")
        )
        return file.getvalue()

    @classmethod
    def read(cls, path: Path) -> "History | None":
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as arrays:
            history = cls()
            history.facts = json.loads(arrays["facts"].tobytes())
            history.curves, history.updates = (Thinned.from_arrays(arrays, name) for name in ("curves", "updates"))
            return history
        return None


def path_of(folder: Folder, rank: int) -> Path:
    return folder.history / f"rank-{rank}.npz"


def is_kept_by(rank: int, ranks: int) -> bool:
    """The last one has a pipeline's loss."""
    return rank < _KEEPING_RANKS or rank == ranks - 1
