"""Say what happened to a checkpoint's tensors, and give both values of its settings, counters and logs."""

import dataclasses
import itertools
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from accuracy_kit.checkpoints.elements import Elements
from accuracy_kit.checkpoints.source import Checkpoint, History
from accuracy_kit.compare import naming
from accuracy_kit.compare.pairing import Difference, Differences, Row
from accuracy_kit.compare.result import Change, Comparison, Detail, Finding, Sections
from accuracy_kit.compare.scope import Tolerance
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import PLAIN
from accuracy_kit.reports.comparison import change_lines, from_to
from accuracy_kit.reports.layout import inserted

_MOST_TENSORS = 4
# Sizing reads the data again, and slowly. The first few tensors are always sized, and more up to this many elements.
_LEAST_TENSORS, _MOST_ELEMENTS = 4, 1 << 27
_NOT_KEPT, _NULL = "<not kept>", "<null>"
_NUMBERS = {f"{PLAIN}{kind.__name__}": kind for kind in (bool, int, float)}


class CheckpointReport(Detail):
    def __init__(self, differences: Differences, sides: Sequence[Checkpoint], tolerance: Tolerance | None) -> None:
        self._differences, self._sides = differences, sides
        has_data = all(side.held for side in sides)
        self._with_data = [differences[index] for index in differences.indices("checkpoint")] if has_data else []
        self.tensors = list(self._examined(tolerance))
        self._plain = list(_plain_changes(differences, *sides))
        self._values = [change for name, change in self._plain if not entry_names.is_setting(name)]

    def _examined(self, tolerance: Tolerance | None) -> Iterator[tuple[str, Elements | None, tuple[str, str] | None]]:
        run, reference = self._sides
        before = {
            ours["name"]: reference.held[theirs["name"]]
            for ours, theirs in self._with_data
            if ours and theirs and ours["digest"] != theirs["digest"]
            if ours["name"] in run.held and theirs["name"] in reference.held
        }
        for name in _affordable(before, run):
            yield name, run.held[name].elements(before[name], tolerance), run.held[name].transformation(before[name])

    def findings(self, step: int) -> list[Finding]:
        by_code = defaultdict(list)
        for name, _, transformation in self.tensors:
            if transformation:
                by_code[transformation[0]].append(f"{name} {transformation[1]}")
        found = [Finding(code, messages[0] + _more(len(messages) - 1), step) for code, messages in by_code.items()]
        if moved := [self._differences[index] for index in self._differences.renamed]:
            found.append(Finding("renamed", _renaming(moved), step))
        return found + [Finding("fused", message, step) for message in self._fusions()]

    def _fusions(self) -> Iterator[str]:
        """Among the tensors that have no partner of their shape, find those that are several of the other side's."""
        lone = [pair for pair in self._with_data if not (pair[0] and pair[1]) or pair[0]["shape"] != pair[1]["shape"]]
        held = [
            {row["name"]: side.held[row["name"]] for pair in lone if (row := pair[place]) and row["name"] in side.held}
            for place, side in enumerate(self._sides)
        ]
        for place, wording in enumerate(("{} is the reference's {}", "the reference's {} is {}")):
            by_role = defaultdict(list)
            for name in _affordable(held[place], self._sides[place]):
                if how := (whole := held[place][name]).joining(held[1 - place]):
                    is_vector = len(whole.stored.shape) < 2
                    by_role[re.sub(r"\d+|weight|bias", "", name)].append((is_vector, wording.format(name, how)))
            yield from (min(found, key=lambda item: item[0])[1] + _more(len(found) - 1) for found in by_role.values())

    def settings(self) -> list[Change]:
        changes = [change for name, change in self._plain if entry_names.is_setting(name)]
        return sorted(changes, key=lambda change: change.key.count("/"))  # subfolders often repeat them

    def amend(self, sections: Sections, comparison: Comparison) -> Sections:
        if comparison.looser_verdict:
            return sections
        for name, change in self._plain[:1]:
            if all(row is None or row["name"] == name for row in self._differences[0]):
                sections["First"] = [sections["First"][0], from_to(change.reference, change.run)]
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


def _affordable(names: Iterable[str], side: Checkpoint) -> Iterator[str]:
    size = 0
    for place, name in enumerate(names):
        size += side.held[name].stored.size
        if place >= _LEAST_TENSORS and size > _MOST_ELEMENTS:
            return
        yield name


def _renaming(moved: list[Difference]) -> str:
    pairs = [(ours, theirs) for ours, theirs in moved if ours and theirs]
    changed = sum(ours["digest"] != theirs["digest"] for ours, theirs in pairs)
    ours, theirs = (row["name"] for row in pairs[0])
    bits = f"{changed:,} of them also differ in their bits" if changed else "the bits are the same"
    rule = shlex.quote(naming.rule_for(ours, theirs) or "PATTERN=REPLACEMENT")
    return (
        f"{ours} is {theirs} in the reference{_more(len(pairs) - 1)}; {bits}. Loading with strict=False would skip "
        f"them silently. If it is intended, pass --rename {rule}"
    )


def _more(count: int) -> str:
    return f" (and {count:,} more)" if count else ""


def _plain_changes(differences: Differences, run: Checkpoint, reference: Checkpoint) -> Iterator[tuple[str, Change]]:
    for index in _without_tensors(differences):
        ours, theirs = found = differences[index]
        name = found.row["name"]
        label, before, after = entry_names.shortened(name), _value(theirs, reference), _value(ours, run)
        if before is None and after is None:  # a missing key means the default, which need not be null
            before, after = (_NULL if row else None for row in (theirs, ours))
        if isinstance(before, History) and isinstance(after, History):
            pairs = itertools.zip_longest(before.points, after.points, fillvalue=(None, None))
            # By repr, since a NaN does not equal itself.
            (step, before), (our_step, after) = next(pair for pair in pairs if repr(pair[0]) != repr(pair[1]))
            if step != our_step:  # the earlier one is logged on one side only
                is_theirs = our_step is None or (type(step) is type(our_step) is int and step < our_step)
                step, before, after = (step, before, None) if is_theirs else (our_step, None, after)
            label += f" at step {step}"
        yield name, Change(label, _shown(name, before), _shown(name, after))


def _without_tensors(differences: Differences) -> np.ndarray:
    found = differences.indices("checkpoint")
    for table, places in zip((differences.run, differences.reference), differences.places, strict=True):
        is_plain = pc.starts_with(table["dtype"], PLAIN).fill_null(False).to_numpy()
        found = found[np.append(is_plain, True)[places[found]]]  # a side that lacks the row has the place -1
    return found


def _value(row: Row | None, record: Checkpoint) -> Any:
    if row is None or row["dtype"] == f"{PLAIN}NoneType":
        return None
    if row["value"] is not None:
        return _NUMBERS.get(row["dtype"], float)(row["value"])
    return record.plain.get(row["name"], record.metadata.texts.get(row["name"], _NOT_KEPT))


def _shown(name: str, value: Any) -> Any:
    if value is None or value is _NOT_KEPT or value is _NULL or isinstance(value, int | float):
        return value
    if isinstance(value, History):
        return f"<a log up to step {value.points[-1][0]}>"
    return entry_names.without_secrets(name, value if isinstance(value, str) else repr(value))
