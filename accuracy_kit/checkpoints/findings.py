"""Say what happened to a checkpoint's tensors."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from accuracy_kit.checkpoints.elements import Elements
from accuracy_kit.checkpoints.source import Checkpoint
from accuracy_kit.compare import naming
from accuracy_kit.compare.pairing import Difference, Differences, Row
from accuracy_kit.compare.result import Finding
from accuracy_kit.compare.scope import Tolerance
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import PLAIN

# Sizing reads the data again, and slowly. The first few tensors are always sized, and more up to this many elements.
_LEAST_TENSORS, _MOST_ELEMENTS = 4, 1 << 27


class TensorDifference(NamedTuple):
    name: str
    elements: Elements | None
    transformation: tuple[str, str] | None


def match_renamed(differences: Differences) -> None:
    """Join the rows of a tensor that was renamed. They stay a difference, but as one row under two names."""
    lone = {int(index): differences[index] for index in differences.one_sided("checkpoint")}
    # A setting that is gone and another that is new are two changes, even if one name ends with the other.
    lone = {index: found for index, found in lone.items() if not _is_setting(found.row)}
    ours = {index: found.run for index, found in lone.items() if found.run}
    theirs = {index: found.reference for index, found in lone.items() if found.reference}
    differences.join(list(naming.likely_pairs(ours, theirs)))


def _is_setting(row: Row) -> bool:
    return row["dtype"].startswith(PLAIN) and entry_names.is_setting(row["name"])


def _affordable(names: Iterable[str], side: Checkpoint) -> Iterator[str]:
    size = 0
    for place, name in enumerate(names):
        size += side.held[name].stored.size
        if place >= _LEAST_TENSORS and size > _MOST_ELEMENTS:
            return
        yield name


def _with_data(differences: Differences, sides: Sequence[Checkpoint]) -> list[Difference]:
    has_data = all(side.held for side in sides)
    return [differences[index] for index in differences.indices("checkpoint")] if has_data else []


def examine(
    differences: Differences, sides: Sequence[Checkpoint], tolerance: Tolerance | None
) -> list[TensorDifference]:
    run, reference = sides
    before = {
        ours["name"]: reference.held[theirs["name"]]
        for ours, theirs in _with_data(differences, sides)
        if ours and theirs and ours["digest"] != theirs["digest"]
        if ours["name"] in run.held and theirs["name"] in reference.held
    }
    pairs = ((name, run.held[name], before[name]) for name in _affordable(before, run))
    return [TensorDifference(name, new.elements(old, tolerance), new.transformation(old)) for name, new, old in pairs]


def findings_of_tensors(differences: Differences, tensors: Sequence[TensorDifference], step: int) -> Iterator[Finding]:
    by_code = defaultdict(list)
    for name, _, transformation in tensors:
        if transformation:
            by_code[transformation[0]].append(f"{name} {transformation[1]}")
    for code, messages in by_code.items():
        yield Finding(code, f"{messages[0]}{_more(len(messages) - 1)}", step)
    if moved := [differences[index] for index in differences.renamed]:
        yield Finding("renamed", _renaming(moved), step)


def fusions(differences: Differences, sides: Sequence[Checkpoint], step: int) -> Iterator[Finding]:
    """Among the tensors that have no partner of their shape, find those that are several of the other side's."""
    changed = _with_data(differences, sides)
    lone = [pair for pair in changed if not (pair[0] and pair[1]) or pair[0]["shape"] != pair[1]["shape"]]
    held = [
        {row["name"]: side.held[row["name"]] for pair in lone if (row := pair[place]) and row["name"] in side.held}
        for place, side in enumerate(sides)
    ]
    for place, wording in enumerate(("{} is the reference's {}", "the reference's {} is {}")):
        by_role = defaultdict(list)
        for name in _affordable(held[place], sides[place]):
            if how := (whole := held[place][name]).joining(held[1 - place]):
                is_vector = len(whole.stored.shape) < 2
                by_role[re.sub(r"\d+|weight|bias", "", name)].append((is_vector, wording.format(name, how)))
        for found in by_role.values():
            yield Finding("fused", min(found, key=lambda item: item[0])[1] + _more(len(found) - 1), step)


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
