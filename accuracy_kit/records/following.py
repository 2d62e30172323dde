"""Read the ranks' parts while they grow, as the merge will once they are whole."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.records import merge, parts, stage_names
from accuracy_kit.records.rows import Columns, Reader
from accuracy_kit.records.schema import SCHEMA
from accuracy_kit.records.steps import Step

_ROWS = 1 << 13
_VALUES = 1 << 20
_FIRST_STEPS = 2
"""What excuses a row of the initial state, as that it is a mask's, may come with these."""


class Follower:
    """It holds one stretch of steps at a time, and writes nothing."""

    def __init__(self, run: Path, on_step: Callable[[Step], None]) -> None:
        self._run, self._on_step, self._reader = run, on_step, Reader()
        self.metadata = parts.read_plan(run)
        """As far as the steps so far tell."""
        self.is_behind = False
        self._files = [parts.Lines(parts.path_of(run, 0))]
        self._entries: list[dict[str, Any]] = []
        self._new_names: list[Any] | None = None
        self._step: int | None = None
        self._open = SCHEMA.empty_table()

    def next_rows(self) -> pa.Table:
        """Of whole steps. The latest is held back, since a rank may yet add to it."""
        batch: Columns = {name: [] for name in SCHEMA.names}
        size, self.is_behind = 0, False
        while not self.is_behind and (entries := self._next_entries()):
            for columns in self._columns(entries):
                for name, pending in batch.items():
                    pending += columns[name]
                size += sum(len(values) for values in columns["values"] if values is not None)
            self.is_behind = len(batch["step"]) >= _ROWS or size >= _VALUES
        if self._step is None or not batch["step"]:
            return SCHEMA.empty_table()
        rows = pa.concat_tables([self._open, merge.taken(batch)])
        has_begun = self._step >= self.metadata.first_step + _FIRST_STEPS
        is_whole = pc.field("step") < (self._step if has_begun else 0)
        self._open = rows.filter(~is_whole)
        return rows.filter(is_whole)

    def _columns(self, entries: list[dict[str, Any]]) -> list[Columns]:
        if self._new_names is None:
            self.metadata, self._new_names = merge.begun(self.metadata, entries[0]), stage_names.by_rank(entries)
            return []
        entries = list(map(stage_names.applied, entries, self._new_names))
        groups = self._reader.columns(entries)
        if (step := entries[0]["step"]) != self._step:
            self._step = step
            self._on_step(Step(step, merge.by_kind(groups), entries, self._reader.latest))
        self.metadata = merge.continued(self.metadata, entries)
        return merge.as_kept(groups, self.metadata, step)

    def _next_entries(self) -> list[dict[str, Any]] | None:
        """A line of each rank, once all have one. At their end, or where they part ways, the merge ends too."""
        while len(self._entries) < len(self._files):
            if (entry := next(iter(self._files[len(self._entries)]), None)) is None:
                return None
            self._entries.append(entry)
            if self._new_names is None and len(self._files) < self._entries[0]["ranks"]:
                self._files.append(parts.Lines(parts.path_of(self._run, len(self._files))))
        if any("end" in entry or entry.get("step") != self._entries[0].get("step") for entry in self._entries):
            return None
        entries, self._entries = self._entries, []
        return entries
