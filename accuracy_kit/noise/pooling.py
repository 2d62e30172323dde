"""Make one row of those that a step has under one name, from all ranks and calls."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from accuracy_kit.compare.pairing import Row
from accuracy_kit.noise.derived import RESOLUTION
from accuracy_kit.records import digests
from accuracy_kit.records.rows import COUNT_BITS
from accuracy_kit.records.schema import SKETCH

POOLED = " (pooled)"
Sides = tuple[list[Row], list[Row]]
"""Of the run and of the reference. A pooled row's `counted` says over how many parts an error in one is spread."""
DIVISORS = (False, False), (True, False), (False, True), (True, True)
"""A step's loss is the sum of its parts, or their mean over the ranks, or over each rank's calls, or over both."""


def name_of(row: Row) -> str:
    return row["name"].partition("#")[0]


def ranks_of(rows: Sequence[Row]) -> set[int | None]:
    return {row["rank"] for row in rows}


def hashes(ours: list[Row], theirs: list[Row]) -> Sides | None:
    """The same samples in the same proportions have the same mean hash, however many ranks see each."""
    if any(row["pooled"] is None for row in (*ours, *theirs)):
        return None
    counts = [sum(row["pooled"] % 2**COUNT_BITS for row in rows) for rows in (ours, theirs)]

    def pooled(rows: list[Row], factor: int) -> list[Row]:
        forms = sorted({(row["dtype"], len(row["shape"]), *row["shape"][2:]) for row in rows})
        total = sum(row["pooled"] for row in rows) * max(factor // (math.gcd(*counts) or 1), 1) % 2**64
        return [_whole(rows[0], repr((forms, total)), dtype=forms[0][0], floor=0.0)]

    return pooled(ours, counts[1]), pooled(theirs, counts[0])


def sketches(ours: list[Row], theirs: list[Row]) -> Sides | None:
    """The mean sample, scaled so that its distance is no more than that of all samples."""
    if any(len(row["sketch"] or ()) < 2 * SKETCH for row in (*ours, *theirs)):
        return None
    forms = [_samples_by_form(rows) for rows in (ours, theirs)]
    counts = [max(form.total(), 1) for form in forms]
    in_proportion = [{key: count * counts[1 - at] for key, count in form.items()} for at, form in enumerate(forms)]
    has_same_forms = in_proportion[0] == in_proportion[1]
    if ours[0]["kind"] != "input" and forms[0].keys() != {()}:
        repeats = _repeats(ours, theirs, counts)
        if not has_same_forms or counts[0] * repeats[0] != counts[1] * repeats[1]:
            return None

    def pooled(rows: list[Row], count: int) -> list[Row]:
        sketch = np.sum([row["sketch"][SKETCH:] for row in rows], axis=0) * math.sqrt(counts[1]) / count
        size = math.hypot(*(row["norm"] for row in rows)) * math.sqrt(counts[1] / count)
        # Padding adds to the norms, and scalars are means over batches of any size.
        norm = size if has_same_forms and forms[0].keys() != {()} else float(np.linalg.norm(sketch))
        floor = _joint_floor(rows)
        floor = floor if floor is None else max(floor, RESOLUTION * size)
        columns = {"sketch": sketch, "norm": norm, "floor": floor, "non_finite": _has_non_finite(rows)}
        return [_whole(rows[0], repr([*sketch, norm, columns["non_finite"]]), counted=max(counts), **columns)]

    return pooled(ours, counts[0]), pooled(theirs, counts[1])


def _samples_by_form(rows: list[Row]) -> Counter[tuple[int, ...]]:
    found = Counter[tuple[int, ...]]()
    for row in rows:
        found[(0, *row["shape"][1:]) if row["shape"] else ()] += math.prod(row["shape"][:1])
    return found


def token_losses(ours: list[Row], theirs: list[Row]) -> Sides | None:
    """In order of size, which brings no two sets further apart. Ignored tokens have a loss of 0."""
    sides = ours, theirs
    if any(row["values"] is None and row["value"] is None for row in (*ours, *theirs)):
        counts = [sum(math.prod(row["shape"]) for row in rows) for rows in sides]
        repeats = _repeats(ours, theirs, counts)
        if counts[0] * repeats[0] != counts[1] * repeats[1]:
            return None
        one, other = (_norm_alone(rows, times) for rows, times in zip(sides, repeats, strict=True))
        return [one], [other]
    values = [np.hstack([row["value"] if row["values"] is None else row["values"] for row in rows]) for rows in sides]
    counts = [int(np.count_nonzero(side)) for side in values]
    repeats = _repeats(ours, theirs, counts)
    values = [np.repeat(side[side != 0], times) for side, times in zip(values, repeats, strict=True)]
    length = max(map(len, values))
    if length - min(map(len, values)) > length / 2:  # as when padding has losses, which the script masks later
        return None

    def pooled(rows: list[Row], side: np.ndarray, times: int) -> list[Row]:
        ordered = np.sort(np.pad(side, (0, length - len(side))))
        columns = {"values": ordered, "shape": [length], "norm": float(np.linalg.norm(ordered))}
        return [_whole(rows[0], ordered.tobytes().hex(), floor=_joint_floor(rows, times), **columns)]

    return pooled(ours, values[0], repeats[0]), pooled(theirs, values[1], repeats[1])


def _norm_alone(rows: list[Row], times: int) -> Row:
    norm = math.hypot(*(row["value"] if row["norm"] is None else row["norm"] for row in rows)) * math.sqrt(times)
    content = repr([row["digest"] for row in rows])
    return _whole(rows[0], content, norm=norm, floor=_joint_floor(rows, times), non_finite=_has_non_finite(rows))


def _repeats(ours: list[Row], theirs: list[Row], counts: Sequence[int]) -> tuple[int, int]:
    """How often to take each side so that they have as many parts, since several ranks may see the same."""
    own, other = (
        [n for n in range(1, len(ranks_of(rows)) + 1) if not len(ranks_of(rows)) % n] for rows in (ours, theirs)
    )
    return min(itertools.product(other, own), key=lambda times: abs(counts[0] / times[1] - counts[1] / times[0]))


def step_loss(rows: list[Row], divisor: tuple[bool, bool]) -> Row:
    ranks = len(ranks_of(rows))
    by = (ranks if divisor[0] else 1) * (len(rows) / ranks if divisor[1] else 1)
    value = float(np.sum([np.sum(row["value"] if row["values"] is None else row["values"]) for row in rows])) / by
    floors = [row["floor"] for row in rows]
    return _whole(
        rows[0], repr(value), value=value, floor=None if None in floors else sum(floors) / by, counted=len(rows)
    )


def rates(ours: list[Row], theirs: list[Row]) -> Sides:
    """Layouts group the parameters otherwise."""

    def distinct(rows: list[Row]) -> list[Row]:
        by_rate = sorted({row["value"]: row for row in rows}.items(), reverse=True)
        return [
            _whole(row, repr(rate), name=f"rate.{place}", value=rate, floor=row["floor"])
            for place, (rate, row) in enumerate(by_rate)
        ]

    return distinct(ours), distinct(theirs)


def _joint_floor(rows: list[Row], times: int = 1) -> float | None:
    floors = [row["floor"] for row in rows]
    return None if None in floors else math.hypot(*floors) * math.sqrt(times)


def _has_non_finite(rows: list[Row]) -> int:
    return int(any(row["non_finite"] for row in rows))


def _whole(like: Row, content: str, **columns: Any) -> Row:
    usual = {"step": like["step"], "kind": like["kind"], "name": name_of(like) + POOLED, "dtype": "float64"}
    return (
        usual | {"shape": [], "digest": digests.of_bytes(content.encode()), "replica": False, "non_finite": 0} | columns
    )
