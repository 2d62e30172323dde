"""Tell when reruns cannot repeat a run because they start from the files that it left."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accuracy_kit.errors import IncomparableError, TrainingError, listed
from accuracy_kit.records.schema import Record


class Leftovers:
    def __init__(self, run: Record) -> None:
        self.read: list[str] = []
        self.span: tuple[int, int] | None = None
        """When the run began and ended, by the clock of the file system."""
        if (logs := run.path.parent / "logs").is_dir() and run.path.is_file():
            self.span = (logs.stat().st_mtime_ns, run.path.stat().st_mtime_ns)

    def advice(self) -> str | None:
        names = [os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path for path in self.read]
        if not (names := list(dict.fromkeys(names))):
            return None
        return (
            f"the rerun read {listed(names, 3)}, which the run itself wrote. A script that resumes "
            "from its own files starts where the run ended. Move them away, or put back those that the run started from"
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add the advice to a failure in the block."""
        try:
            yield
        except (TrainingError, IncomparableError) as error:
            if advice := self.advice():
                error.args = (f"{error}\n{advice[0].upper()}{advice[1:]}.",)
            raise
