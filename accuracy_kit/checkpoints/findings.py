"""Say what happened to a checkpoint's tensors."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from accuracy_kit.checkpoints.source import held_by
from accuracy_kit.compare import naming
from accuracy_kit.compare.pairing import Difference, Differences, Row
from accuracy_kit.compare.result import Finding
from accuracy_kit.records import entry_names
from accuracy_kit.records.schema import PLAIN, Record
from accuracy_kit.records.tensor_data import Elements, Tolerance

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


def examine(
    differences: Differences, run: Record, reference: Record, tolerance: Tolerance | None
) -> list[TensorDifference]:
    found: list[TensorDifference] = []
    size = 0
    for index in differences.indices("checkpoint") if held_by(run) and held_by(reference) else ():
        ours, theirs = differences[index]
        if ours and theirs and ours["digest"] != theirs["digest"]:
            after, before = held_by(run).get(ours["name"]), held_by(reference).get(theirs["name"])
            size += math.prod(ours["shape"])
            if len(found) >= _LEAST_TENSORS and size > _MOST_ELEMENTS:
                break
            if after and before:
                found.append(
                    TensorDifference(ours["name"], after.elements(before, tolerance), after.transformation(before))
                )
    return found


def findings_of_tensors(differences: Differences, tensors: Sequence[TensorDifference], step: int) -> Iterator[Finding]:
    by_code = defaultdict(list)
    for name, _, transformation in tensors:
        if transformation:
            by_code[transformation[0]].append(f"{name} {transformation[1]}")
    for code, messages in by_code.items():
        yield Finding(code, f"{messages[0]}{_more(len(messages) - 1)}", step)
    if moved := [differences[index] for index in differences.renamed]:
        yield Finding("renamed", _renaming(moved), step)


def fusions(differences: Differences, run: Record, reference: Record, step: int) -> Iterator[Finding]:
    """Among the tensors that have no partner of their shape, find those that are several of the other side's."""
    if not (held_by(run) and held_by(reference)):
        return
    changed = [differences[index] for index in differences.indices("checkpoint")]
    lone = [pair for pair in changed if not (pair[0] and pair[1]) or pair[0]["shape"] != pair[1]["shape"]]
    ours, theirs = (
        {row["name"]: (row, held[row["name"]]) for pair in lone if (row := pair[place]) and row["name"] in held}
        for place, held in enumerate((held_by(run), held_by(reference)))
    )
    directions = ("{} is the reference's {}", ours, theirs), ("the reference's {} is {}", theirs, ours)
    for wording, own, others in directions:
        parts, by_role, size = {name: held for name, (_, held) in others.items()}, defaultdict(list), 0
        for place, (name, (row, held)) in enumerate(own.items()):
            size += math.prod(row["shape"])
            if place >= _LEAST_TENSORS and size > _MOST_ELEMENTS:
                break
            if how := held.joining(parts):
                by_role[re.sub(r"\d+|weight|bias", "", name)].append((len(row["shape"]) < 2, wording.format(name, how)))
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
