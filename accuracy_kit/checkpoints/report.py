"""What a comparison says of a checkpoint's entries that differ."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc

from accuracy_kit.checkpoints import findings, plain_entries
from accuracy_kit.checkpoints.source import Checkpoint
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.result import Change, Comparison, Detail, Finding, Sections
from accuracy_kit.compare.scope import Tolerance
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import PLAIN
from accuracy_kit.reports.comparison import change_lines, from_to
from accuracy_kit.reports.layout import inserted

_MOST_TENSORS = 4


class CheckpointReport(Detail):
    def __init__(self, differences: Differences, sides: Sequence[Checkpoint], tolerance: Tolerance | None) -> None:
        self._differences, self._sides = differences, sides
        self.tensors = findings.examine(differences, sides, tolerance)
        self._plain = list(plain_entries.changes(differences, *sides))
        self._values = [Change(*found[1:]) for found in self._plain if not entry_names.is_setting(found.name)]

    def findings(self, step: int) -> list[Finding]:
        of_tensors = findings.findings_of_tensors(self._differences, self.tensors, step)
        return [*of_tensors, *findings.fusions(self._differences, self._sides, step)]

    def settings(self) -> list[Change]:
        changes = [Change(*found[1:]) for found in self._plain if entry_names.is_setting(found.name)]
        return sorted(changes, key=lambda change: change.key.count("/"))  # subfolders often repeat them

    def amend(self, sections: Sections, comparison: Comparison) -> Sections:
        if comparison.looser_verdict:
            return sections
        if self._plain and all(row is None or row["name"] == self._plain[0].name for row in self._differences[0]):
            sections["First"] = [sections["First"][0], from_to(self._plain[0].reference, self._plain[0].run)]
        added = {"Tensors": self._tensor_lines(), "Values": change_lines(self._values, _MOST_TENSORS)}
        return inserted(sections, "First", added)

    def _tensor_lines(self) -> list[str]:
        if len(self._plain) == len(self._differences):
            count = len(self._differences.run.filter(~pc.starts_with(pc.field("dtype"), PLAIN)))
            return [f"no tensor differs ({count:,} compared), only settings, numbers or text"] * bool(count)
        return [f"{name}: {found.in_words()}" for name, found, _ in self.tensors[:_MOST_TENSORS] if found]

    def as_json(self, comparison: Comparison) -> dict[str, Any]:
        tensors = [
            {"name": name, **(dataclasses.asdict(elements) if elements else {}), "finding": how and how[0]}
            for name, elements, how in self.tensors
        ]
        return {"tensors": tensors, "values": [change._asdict() for change in self._values]}
