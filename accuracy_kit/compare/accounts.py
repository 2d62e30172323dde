"""Take rows out of two sides, and book them."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.records.schema import Record

Sides = tuple[Record, Record]
Names = Sequence[Collection[str]]
"""Those of the run and those of the reference."""

UNJUDGED = Ground.unjudged, "rows were set aside, since they could not be judged"


def without_rows(sides: Sides, unwanted: Sequence[np.ndarray], ground: Ground, what: str, coverage: Coverage) -> Sides:
    coverage.omit(ground, what, *(int(mask.sum()) for mask in unwanted))
    return _without(sides, unwanted)


def without_names(sides: Sides, names: Names, ground: Ground, what: str, coverage: Coverage) -> Sides:
    return without_rows(sides, _rows_named(sides, names), ground, what, coverage)


def in_doubt(sides: Sides, names: Names, what: str, remedy: str, coverage: Coverage) -> Sides:
    """Set aside rows that cannot be judged, under a doubt that counts them."""
    unwanted = _rows_named(sides, names)
    coverage.doubt(what, remedy, *(int(mask.sum()) for mask in unwanted))
    return _without(sides, unwanted)


def of_one(place: int, names: Collection[str]) -> tuple[Collection[str], Collection[str]]:
    return ((), names) if place else (names, ())


def _rows_named(sides: Sides, names: Names) -> list[np.ndarray]:
    return [
        pc.is_in(side.rows["name"], pa.array(own, pa.string())).to_numpy() if own else np.zeros(len(side.rows), bool)
        for side, own in zip(sides, names, strict=True)
    ]


def _without(sides: Sides, unwanted: Sequence[np.ndarray]) -> Sides:
    ours, theirs = (
        dataclasses.replace(side, rows=side.rows.filter(~mask)) if mask.any() else side
        for side, mask in zip(sides, unwanted, strict=True)
    )
    return ours, theirs
