"""The files that ranks write while they train, one each, with a line of JSON for each step.

A line is written whole when its step ends, so a crash loses only the step that it interrupts.
"""

import binascii
import contextlib
import copy
import dataclasses
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from accuracy_kit.errors import RecordError
from accuracy_kit.records.atomic import replacing
from accuracy_kit.records.schema import Metadata

FOLDER = "parts"
UNMATCHED = "unmatched "
"""Begins the capability by which a rank says that a pattern matches none of its names."""
SAVED_ELSEWHERE = "saved-"
"""Begins the name of the mark that a process leaves if it saves and does not train."""
SPREAD = "spread"
"""The name of the mark which says that the ranks may be on several hosts."""
_GAP = "\0array"


class PartWriter:
    def __init__(self, run: Path, rank: int, header: dict[str, Any]) -> None:
        (run / FOLDER).mkdir(parents=True, exist_ok=True)
        self._ending, self._has_ending = _ending_of(run, rank), False
        self._end_mark: Path | None = _end_mark(run, rank)
        try:
            self._file: BinaryIO = path_of(run, rank).open("xb")
        except FileExistsError:
            raise RecordError(
                f"{run} already holds a recording of rank {rank}. Record into a new folder, and start the processes "
                "of one run as ranks of one group, as torchrun does. A rank that died cannot be started again."
            ) from None
        self.write(header)

    def finish(self, facts: Mapping[str, Any]) -> None:
        self.write({**facts, "end": True})
        if self._end_mark:
            self._end_mark.touch()

    def close(self) -> None:
        # Without its end the part counts as unfinished, so an error here would only hide the first one.
        with contextlib.suppress(OSError):
            self._file.close()

    def ending(self) -> "PartWriter":
        """A writer of the lines that follow this part's, unless it gets more of its own."""
        twin = copy.copy(self)
        twin._file, twin._has_ending, self._has_ending = self._ending.open("wb"), False, True
        twin._end_mark = None
        return twin

    def withdraw_ending(self) -> None:
        if self._has_ending:
            self._has_ending = False
            self._ending.unlink(missing_ok=True)

    def write(self, entry: dict[str, Any]) -> None:
        """Arrays are written as little-endian bytes in hex."""
        line = _line_of(entry)
        try:
            self.withdraw_ending()
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            raise RecordError(
                f"cannot write {self._file.name}: {error.strerror}. Free some space on its disk."
            ) from None


class HeldPart(PartWriter):
    """It stays in memory, where no disk can hold the training up, and is handed over once it is whole."""

    def __init__(self, deliver: Callable[[bytes], None], run: Path, rank: int, header: dict[str, Any]) -> None:
        self._held = self._file = io.BytesIO()
        self._deliver, self._has_ending, self._end_mark = deliver, False, None
        self.write(header)

    def finish(self, facts: Mapping[str, Any]) -> None:
        super().finish(facts)
        self._deliver(self._held.getvalue())


def _line_of(entry: dict[str, Any]) -> bytes:
    """Nearly all of it is hex, which is put in afterwards, since `json` would search it for characters to escape."""
    arrays: list[np.ndarray] = []

    def set_aside(array: np.ndarray) -> str:
        arrays.append(array)
        return _GAP

    texts = f"{json.dumps(entry, default=set_aside)}\n".encode().split(json.dumps(_GAP)[1:-1].encode())
    if len(texts) != len(arrays) + 1:  # a name looks like a gap
        return f"{json.dumps(entry, default=lambda array: _as_hex(array).decode())}\n".encode()
    return b"".join([*chain.from_iterable(zip(texts, map(_as_hex, arrays), strict=False)), texts[-1]])


def _as_hex(array: np.ndarray) -> bytes:
    return binascii.hexlify(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())


def _end_mark(run: Path, rank: int) -> Path:
    return run / FOLDER / f"finished-{rank}"


def path_of(run: Path, rank: int) -> Path:
    return run / FOLDER / f"rank-{rank}.jsonl"


def _ending_of(run: Path, rank: int) -> Path:
    """A worker that has done its work may be killed without warning, as Ray's are. So it writes its end beforehand."""
    return run / FOLDER / f"ending-{rank}.jsonl"


def ranks_present(run: Path) -> list[int]:
    names = (re.fullmatch(r"rank-([0-9]+)\.jsonl", path.name) for path in (run / FOLDER).glob("rank-*"))
    return sorted(int(found[1]) for found in names if found)


def entries(run: Path, rank: int) -> Iterator[dict[str, Any]]:
    """The header and then the other whole lines."""
    yield from Lines(path_of(run, rank))
    yield from Lines(_ending_of(run, rank))


class Lines:
    """Each pass gives the lines that are new. The file is reopened for each, since there may be thousands of files."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._position)
                line = file.readline()
            if not line.endswith(b"\n"):
                return
            self._position += len(line)
            try:
                yield json.loads(line)
            except ValueError:
                raise RecordError(f"{self._path} is damaged at byte {self._position}. Make the run again.") from None


class Progress:
    """Follows a rank's part as it grows."""

    def __init__(self, run: Path, rank: int = 0) -> None:
        self._lines = Lines(path_of(run, rank))
        self.ranks, self._last = 0, -1

    def new_steps(self) -> Iterator[int]:
        with contextlib.suppress(RecordError):  # the merge reports a damaged part
            for entry in self._lines:
                self.ranks = self.ranks or entry["ranks"]
                if entry.get("step", -1) > self._last:
                    self._last = entry["step"]
                    yield self._last


def last_step(run: Path, rank: int = 0) -> int:
    return max(Progress(run, rank).new_steps(), default=0)


def is_finished(run: Path, rank: int) -> bool:
    return _end_mark(run, rank).exists()


def has_end(run: Path, rank: int) -> bool:
    """Whether the part is whole if its process writes no more."""
    return is_finished(run, rank) or _ending_of(run, rank).exists()


def write_plan(run: Path, metadata: Metadata) -> None:
    """Keep what the launcher knows beside the parts, so that they can be merged if it dies."""
    (run / FOLDER).mkdir(parents=True, exist_ok=True)
    with replacing(run / FOLDER / "plan.json") as file:
        file.write(json.dumps(dataclasses.asdict(metadata)).encode())


def read_plan(run: Path) -> Metadata:
    path = run / FOLDER / "plan.json"
    try:
        return Metadata.from_json(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return Metadata(name=run.resolve().name)
    except (ValueError, TypeError, KeyError):
        raise RecordError(f"{path} is damaged. Make the run again.") from None
