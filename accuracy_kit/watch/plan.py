"""What the launcher asks of a job's processes, and where they all keep things."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accuracy_kit.launch import protocol

RECHECK_EVERY = 1000
NON_FINITE, SPIKE, UNREPEATABLE = OWN_CODES = "non-finite", "spike", "unrepeatable"
"""Those that the ranks find by themselves. The launcher finds the others."""
STOPPED = 1
"""The exit status after `--stop-on`."""


class Folder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.incidents, self.history, self.checks = (self.path / name for name in ("incidents", "history", "checks"))
        self.mark, self.page = self.path / "watch.json", self.path / "index.html"

    def stop_mark(self, launch: str) -> Path:
        return self.path / f"stopped-{launch}"


@dataclass(frozen=True)
class Plan:
    out: str
    launch: str
    """Tells this launcher's job from earlier ones in the folder."""
    recheck_every: int = RECHECK_EVERY
    stop_on: list[str] = field(default_factory=list)
    explained_step: int | None = None
    """For `explain`, which wants this step and nothing else."""
    rise: list[Any] | None = None
    """What its record shows at that step, if that is a spike."""

    @property
    def folder(self) -> Folder:
        return Folder(self.out)

    def as_variable(self) -> dict[str, str]:
        return {protocol.WATCH_VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def given(cls) -> "Plan":
        return cls(**json.loads(os.environ[protocol.WATCH_VARIABLE]))
