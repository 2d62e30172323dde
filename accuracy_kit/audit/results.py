"""What the launcher asks of the ranks, and what each rank answers. It loads without torch."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from accuracy_kit.records.atomic import replacing

Result = Literal["passed", "failed", "inapplicable", "unable"]

EXPERIMENTS = (
    *("future", "documents", "padding", "samples"),
    *("functions", "gradients", "gradients across ranks"),
    *("operators", "compiled", "recomputation"),
    "decoding",
)


class Plan(NamedTuple):
    step: int
    """The one that is examined. It runs eagerly."""
    last_step: int
    """The experiments run as it ends. Compiled regions are examined in the step before `step`, or else in this one."""
    draws: bool = False
    """Whether to measure which positions each token depends on, for the page."""
    skipped: Sequence[str] = ()
    """The experiments that the user leaves out."""

    def compiled_step(self, first_step: int) -> int:
        return self.step - 1 if self.step - 1 > first_step else self.last_step


@dataclass
class Fault:
    code: str
    message: str
    module: str | None = None
    script: str | None = None
    """The name of a file in `folder_of(run)` that reproduces it."""


@dataclass
class Outcome:
    name: str
    result: Result
    reason: str
    """What was tried, or why nothing was."""
    sensitivity: float | None = None
    """The smallest relative error that it could have seen, where it sees least."""
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    picture: dict[str, Any] | None = None
    """`moves[i][j]` is how far the outputs at `starts[i]` move, relatively, when the tokens at `starts[j]` change.
    Each stands for the positions up to the next start, or `length`. `forbidden[i][j]` says that they must not."""
    shards: list[str] = field(default_factory=list)
    """The weights of which each rank has proved to hold a part of its own, under one name."""


def judged(name: str, tried: str, sensitivity: float | None, faults: list[Fault], notes: list[str]) -> Outcome:
    return Outcome(name, "failed" if faults else "passed", tried, sensitivity, faults, notes)


def folder_of(run: Path) -> Path:
    return run / "audit"


def write(run: Path, rank: int, outcomes: list[Outcome]) -> None:
    folder_of(run).mkdir(exist_ok=True)
    with replacing(folder_of(run) / f"rank-{rank}.json") as file:
        file.write(json.dumps(list(map(asdict, outcomes))).encode())


def read(run: Path, rank: int) -> list[Outcome]:
    """A rank writes after each experiment, so those that a crash cut off are missing."""
    path = folder_of(run) / f"rank-{rank}.json"
    stored = json.loads(path.read_text()) if path.exists() else []
    return [Outcome(**entry | {"faults": [Fault(**fault) for fault in entry["faults"]]}) for entry in stored]
