"""Build a record of scalars by step, and work out which of its steps are missing."""

import itertools
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from accuracy_kit.errors import RecordError, suggest
from accuracy_kit.logs.source import Curves
from accuracy_kit.logs.traits import SCALAR_KINDS, Gap, Traits
from accuracy_kit.records import digests, limits
from accuracy_kit.records.kinds import KINDS
from accuracy_kit.records.migrate import METRICS_BY_FORM
from accuracy_kit.records.schema import PRINTED, SCHEMA, Metadata, Record

_LEAST_EVEN_STRIDES = 3


@dataclass(frozen=True)
class Curve:
    """One metric's values by step, counted from 1, and what the file declares about its steps."""

    values: Mapping[int, float]
    kind: str = "loss"
    name: str = "loss"
    interval: int | None = None
    first_step: int | None = None
    last_step: int | None = None
    may_overflow_until: int = 0
    """The step before which a value that is not finite is no fault."""


def scalar_record(
    path: Path,
    curves: Sequence[Curve],
    *,
    form: str,
    description: str,
    decimals: int | None = None,
    kinds: Sequence[str] = SCALAR_KINDS,
    notes: Sequence[str] = (),
) -> Record:
    """Make the record of a file that holds `curves`.

    `form` names the format's baselines, and `description` is what messages call such a file. `decimals` is what the
    values were rounded to, if they were. `kinds` are those that the format can hold.
    """
    for curve in curves:
        if curve.kind not in kinds:
            raise RecordError(f"{path}: {description} cannot hold the kind {curve.kind}. {suggest(curve.kind, kinds)}")
        if wrong := [step for step in curve.values if not 0 <= step <= limits.STEPS]:
            raise RecordError(f"{path}: {curve.name} has the step {wrong[0]}. Number steps from 1 to {limits.STEPS:,}.")
    rows = [_row(curve, step, float(value)) for curve in curves for step, value in curve.values.items()]
    rows.sort(key=lambda row: (row["step"], KINDS.index(row["kind"])))
    empty = [curve.name for curve in curves if not curve.values]
    notes = [*notes, f"not compared, since no step has a value: {', '.join(empty)}"] if empty else list(notes)
    # A loss that stops ends the run, though its learning rate goes on.
    leading = [curve for curve in curves if (curve.kind, curve.name) == ("loss", "loss")] or curves
    metadata = Metadata("", form=form, steps=max(map(_reach, leading), default=0), decimals=decimals, notes=notes)
    traits = Traits(
        list(kinds),
        declares_end=any(curve.last_step is not None for curve in curves),
        gaps=list(gaps_in(curves)),
        metrics=METRICS_BY_FORM.get(form),
    )
    return Curves(pa.Table.from_pylist(rows, SCHEMA), metadata.as_foreign("curves", description, traits), path)


def digest_of(value: float) -> str:
    return digests.of_bytes(struct.pack("<d", value))


def _row(curve: Curve, step: int, value: float) -> dict[str, Any]:
    return {
        "step": step,
        "kind": curve.kind,
        "name": curve.name,
        "digest": digest_of(value),
        "value": value,
        "dtype": PRINTED,
        "shape": [],
        "non_finite": int(not math.isfinite(value) and step >= curve.may_overflow_until),
        "replica": False,
    }


def _reach(curve: Curve) -> int:
    """Return the declared end if only the sampling keeps the last value short of it, and else that value's step."""
    last = max(curve.values, default=0)
    if curve.last_step and curve.interval and 0 < curve.last_step - last < curve.interval:
        return curve.last_step
    return last


def gaps_in(curves: Sequence[Curve]) -> Iterator[Gap]:
    """Yield the stretches in which a value was due. Steps before all curves begin are left to a resume to explain."""
    begin = min((min(curve.values) for curve in curves if curve.values), default=1)
    end = max((max(curve.values) for curve in curves if curve.values), default=0)
    for curve in curves:
        steps = sorted(curve.values)
        interval = (curve.interval or _even_interval(steps)) if steps else 1
        before = max(begin, curve.first_step or 0) - 1
        after = (curve.last_step or end) + 1
        for earlier, later in itertools.pairwise([before, *steps, after]):
            if later - earlier > interval:
                yield curve.kind, curve.name, earlier + 1, later - 1


def _even_interval(steps: Sequence[int]) -> int:
    """Return the stride of evenly spaced steps, or else 1. Loggers also print the first and the last step."""
    strides = [later - earlier for earlier, later in itertools.pairwise(steps)]
    widest = max(strides, default=1)
    is_even = all(stride == widest for stride in strides[1:-1]) and strides.count(widest) >= _LEAST_EVEN_STRIDES
    return widest if is_even else 1
