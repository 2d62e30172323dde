"""Take rows out of two sides, and book them."""

import dataclasses
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.records.schema import Record

Sides = tuple[Record, Record]


def without_names(
    sides: Sides, names: Sequence[Collection[str]], ground: Ground, what: str, coverage: Coverage
) -> Sides:
    """`names` has those of the run and those of the reference."""
    ours, theirs = (
        dataclasses.replace(side, rows=side.rows.filter(~pc.field("name").isin(pa.array(own, pa.string()))))
        if own
        else side
        for side, own in zip(sides, names, strict=True)
    )
    coverage.omit_between(ground, what, sides, (ours, theirs))
    return ours, theirs


def of_one(place: int, names: Collection[str]) -> tuple[Collection[str], Collection[str]]:
    return ((), names) if place else (names, ())


UNJUDGED = Ground.not_held, "what could not be judged, and so allows no pass"
"""Rows are booked like this only together with a doubt, so that they are not also reported as lost."""
