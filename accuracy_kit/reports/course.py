"""The course of one run, as `course.js` draws it: its curves, each layer's updates, and what happened when."""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.records.schema import Record
from accuracy_kit.reports import course_rows
from accuracy_kit.reports.record import Review
from accuracy_kit.reports.thinning import COLUMNS, greatest_of_each, width_of

_CELLS = 160_000
"""Of the layers' map. Each takes four bytes."""
_MARKS = 200
_NO_CELL, _ZERO, _NOT_FINITE = 0, 1, 0xFFFF
_LEVEL_OF_ONE, _LEVELS_AN_OCTAVE = 0x8000, 512
"""A cell's level is the logarithm of its value, which keeps three digits."""


class Series(NamedTuple):
    steps: Sequence[int]
    """Ascending, and not always evenly spaced."""
    values: Sequence[float]
    highs: Sequence[float] | None = None
    """The greatest value of the stretch that a thinned point stands for."""


class Mark(NamedTuple):
    step: int
    code: str
    text: str


class Course(NamedTuple):
    curves: Mapping[str, Series]
    """Any of "loss", "gradient norm" and "learning rate"."""
    layers: Mapping[str, Series]
    """The norm of each one's update over the norm of its weight."""
    marks: Sequence[Mark]


def of_record(record: Record, review: Review) -> Course:
    if not record.has_steps:
        return Course({}, {}, [])
    marks = [Mark(found.step, found.code, found.message) for found in review.findings]
    # A note on the run as a whole has step 0.
    notes = (seen for seen in review.observations if not seen["code"] and seen.get("step"))
    marks += [Mark(seen["step"], "note", seen["message"]) for seen in notes]
    curves = {name: Series(list(own), list(own.values())) for name, own in course_rows.curves(record).items()}
    layers = {name: Series(steps.tolist(), ratios.tolist()) for name, steps, ratios in course_rows.updates(record)}
    return Course(curves, layers, marks)


def pictures(course: Course, is_live: bool = False) -> dict[str, Any]:
    """For `page.write_document`. Its size is bounded, and a spike of one step stays in it."""
    curves, layers = ({name: own for name, own in group.items() if len(own.steps)} for group in course[:2])
    marks = sorted(course.marks, key=lambda mark: mark.step)
    ends = [int(own.steps[end]) for own in (*curves.values(), *layers.values()) for end in (0, -1)]
    ends += [int(mark.step) for mark in marks]
    first, last = min(ends, default=0), max(ends, default=0)
    kept = marks if len(marks) <= _MARKS else [*marks[: _MARKS // 2], *marks[-_MARKS // 2 :]]
    shown = {
        "first": first,
        "last": last,
        "live": is_live,
        "curves": [[name, _points(own, width_of(first, last))] for name, own in curves.items()],
        "layers": _map(layers, first, last) if layers else None,
        "marks": [[int(mark.step), mark.code, mark.text] for mark in kept],
        "unmarked": len(marks) - len(kept),
    }
    return {"course": shown}


def _arrays(series: Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    values = np.asarray(series.values, float)
    highs = values if series.highs is None else np.maximum(values, np.asarray(series.highs, float))
    return np.asarray(series.steps, np.int64), values, highs


def _points(series: Series, width: int) -> list[list[Any]]:
    """Of each stretch, the least and greatest point and the first that is not finite, each at its own step."""
    steps, values, highs = _arrays(series)
    stretches, kept = steps // width, {0, len(steps) - 1}
    for rank in (values, -values, highs):
        kept.update(greatest_of_each(stretches, np.where(np.isfinite(rank), rank, -np.inf)).tolist())
    is_broken = ~(np.isfinite(values) & np.isfinite(highs))
    kept.update(place for place in greatest_of_each(stretches, is_broken * 1.0).tolist() if is_broken[place])
    points = []
    for place in sorted(kept):
        value, high = _short(values[place]), _short(highs[place])
        points.append([int(steps[place]), value, *([high] if high != value else [])])
    return points


def _short(value: float) -> float | str:
    """JSON has no NaN or infinity."""
    if math.isfinite(value):
        return float(f"{value:.6g}")
    return "NaN" if math.isnan(value) else "infinity" if value > 0 else "-infinity"


def _map(layers: Mapping[str, Series], first: int, last: int) -> dict[str, Any]:
    """A cell has its stretch's greatest value, and that value's step. The more layers, the fewer stretches."""
    columns = max(2, min(COLUMNS, _CELLS // len(layers)))
    width, fine = width_of(first, last, columns), width_of(first, last)
    unit = -(-width // 0x10000)
    cells = np.zeros((len(layers), columns, 2), "<u2")
    ends = np.full(columns, first)
    # Across the layers, the stretches stay short however many layers there are.
    peaks, peak_steps = np.full((len(layers), COLUMNS), -1.0), np.zeros((len(layers), COLUMNS), np.int64)
    for row, series in enumerate(layers.values()):
        steps, _, highs = _arrays(series)
        highs = np.where(np.isfinite(highs), highs.clip(min=0), np.inf)
        stretches, offsets = steps // width - first // width, steps % width
        kept = greatest_of_each(stretches, highs)
        cells[row, stretches[kept]] = np.stack([_levels(highs[kept]), offsets[kept] // unit], 1)
        np.maximum.at(ends, stretches, steps)
        kept = greatest_of_each(stretches := steps // fine - first // fine, highs)
        peaks[row, stretches[kept]], peak_steps[row, stretches[kept]] = highs[kept], steps[kept]
    used = np.flatnonzero((cells[..., 0] != _NO_CELL).any(axis=0))
    greatest, median = [], []
    for column in np.flatnonzero((peaks >= 0).any(axis=0)):
        own, top = peaks[:, column], int(peaks[:, column].argmax())
        step, moving = int(peak_steps[top, column]), own[own > 0]
        greatest.append([step, _ratio(own[top]), top])
        median.append([step, _ratio(np.sort(moving)[(len(moving) - 1) // 2] if len(moving) else 0.0)])
    return {
        "names": list(layers),
        "starts": ((first // width + used) * width).tolist(),
        "ends": ends[used].tolist(),
        "unit": unit,
        "cells": base64.b64encode(cells[:, used].tobytes()).decode(),
        "greatest": greatest,
        "median": median,
    }


def _ratio(value: float) -> float | str:
    return float(f"{value:.3g}") if math.isfinite(value) else "not finite"


@np.errstate(divide="ignore")
def _levels(values: np.ndarray) -> np.ndarray:
    levels = np.rint(_LEVEL_OF_ONE + _LEVELS_AN_OCTAVE * np.log2(values)).clip(_ZERO + 1, _NOT_FINITE - 1)
    return np.where(values == 0, _ZERO, np.where(np.isinf(values), _NOT_FINITE, levels))
