"""An incident, its words, and its folder."""

import dataclasses
import itertools
import json
import linecache
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accuracy_kit.errors import listed
from accuracy_kit.records.atomic import replacing
from accuracy_kit.reports.layout import Section, as_text, inert, strict
from accuracy_kit.watch.plan import Folder

FILE_NAME, BATCH = "incident.json", "batch.pt"
_MOST_KEPT, _MOST_BATCHES = 100, 10
"""Half of them are the first, and half the latest."""


@dataclass
class Incident:
    code: str
    step: int
    message: str
    rank: int | None = None
    module: str | None = None
    operator: str | None = None
    line: str | None = None
    samples: list[int] = field(default_factory=list)
    """Places in the rank's batch of that step, through all of its micro-batches."""
    micro_batch: int | None = None
    samples_in_micro_batch: list[int] = field(default_factory=list)
    in_backward: bool | None = None
    forward_line: str | None = None
    host: str | None = None
    device: str | None = None
    symptom: str | None = None
    """The NaN or the spike by which a result that does not repeat came to light."""
    cause: str | None = None
    limits: list[str] = field(default_factory=list)
    launch: str = ""

    def as_json(self) -> dict[str, Any]:
        return strict(dataclasses.asdict(self))

    def sections(self) -> list[Section]:
        machine = f", on {self.host}, device {self.device}" if self.host else ""
        within = f"micro-batch {self.micro_batch}" if self.micro_batch is not None else ""
        if within and self.samples_in_micro_batch != self.samples:
            within += f", at {_numbers(self.samples_in_micro_batch)} in it"
        samples = "; ".join(filter(None, [_numbers(self.samples), within]))
        direction = ", in the backward pass" if self.in_backward else ""
        lines = [_quoted(line) for line in (self.line, self.forward_line) if line]
        return [
            ("What", [self.message]),
            ("Cause", [self.cause] if self.cause else []),
            ("Rank", [] if self.rank is None else [f"{self.rank}{machine}"]),
            ("Samples", [samples] if samples else []),
            ("Module", [self.module] if self.module else []),
            ("Operator", [f"{self.operator}{direction}"] * bool(self.operator) + lines),
            ("Limits", self.limits),
        ]

    def as_text(self, place: Path | None) -> str:
        kept = [("Kept", [str(place)] if place else [])]
        return inert(as_text(f"INCIDENT  {self.code} at step {self.step}", [*self.sections(), *kept]))


def _numbers(numbers: list[int]) -> str:
    return listed(list(map(str, numbers)), 16)


def _quoted(line: str) -> str:
    file, _, number = line.rpartition(":")
    source = linecache.getline(file, int(number)).strip() if number.isdecimal() and file.endswith(".py") else ""
    return f"{line}: {source:.160}" if source else line


def write(folder: Folder, incident: Incident, batch: bytes | None = None) -> Path | None:
    """None if another process has told of it. A restarted job may meet a step again, which gets `STEP-2`."""
    folder.incidents.mkdir(parents=True, exist_ok=True)
    draft = folder.incidents / f".{incident.step}-{os.uname().nodename}-{os.getpid()}"
    try:
        draft.mkdir(exist_ok=True)
        with replacing(draft / FILE_NAME) as file:
            file.write(json.dumps(incident.as_json(), indent=2).encode())
        with suppress(OSError):  # the account matters more than the batch
            if batch:
                with replacing(draft / BATCH) as file:
                    file.write(batch)
        for count in itertools.count(1):
            place = folder.incidents / f"{incident.step}{f'-{count}' if count > 1 else ''}"
            try:
                draft.rename(place)
                break
            except OSError:
                if not place.exists():
                    raise
            if (other := read(place)) and (other.launch, other.code) == (incident.launch, incident.code):
                return None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _thin_out(folder)
    return place


def _thin_out(folder: Folder) -> None:
    kept = sorted(places(folder), key=lambda place: (place / FILE_NAME).stat().st_mtime)
    for place in kept[_MOST_KEPT // 2 : -_MOST_KEPT // 2]:
        shutil.rmtree(place, ignore_errors=True)
    with_batch = [place for place in kept if (place / BATCH).exists()]
    for place in with_batch[_MOST_BATCHES // 2 : -_MOST_BATCHES // 2]:
        (place / BATCH).unlink(missing_ok=True)


def places(folder: Folder) -> list[Path]:
    """By step."""
    found = (file.parent for file in folder.incidents.glob(f"*/{FILE_NAME}"))
    named = [place for place in found if re.fullmatch(r"[0-9]+(-[0-9]+)?", place.name)]
    return sorted(named, key=lambda place: tuple(map(int, place.name.split("-"))))


def read(place: Path) -> Incident | None:
    with suppress(OSError, ValueError, TypeError):  # it may just have been thinned out
        return Incident(**json.loads((place / FILE_NAME).read_bytes()))
    return None


def all_in(folder: Folder) -> Iterator[tuple[Path, Incident]]:
    return ((place, incident) for place in places(folder) if (incident := read(place)))
