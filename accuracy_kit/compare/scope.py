"""Which rows a comparison covers, and how near they must be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from accuracy_kit.compare.pairing import Row
from accuracy_kit.records.kinds import Is, kinds_that
from accuracy_kit.records.schema import Record


class Tolerance(NamedTuple):
    rtol: float = 0.0
    atol: float = 0.0

    def admits(self, values: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """An infinity or a NaN is near only its like."""
        with np.errstate(all="ignore"):
            return np.isclose(values, reference, self.rtol, self.atol, equal_nan=True)

    def admits_row(self, ours: Row | None, theirs: Row | None) -> bool:
        """Where the record's column is narrower than the dtype, its rounding is taken off the tolerance."""
        if not ours or not theirs or any(ours[key] != theirs[key] for key in ("name", "dtype", "shape")):
            return False
        column = next((key for key in ("value", "values") if None not in (ours[key], theirs[key])), None)
        if not column:
            return False
        size, rounding = np.abs(theirs[column]), 0.0
        if column == "values" and ours["dtype"] != "float32":
            rounding = 2.0**-22
        elif ours["dtype"].endswith("int64") and size >= 2**53:
            rounding = 2.0**-51
        if rounding and (rounding * size > self.atol + self.rtol * size).any():
            return False
        return bool(Tolerance(self.rtol - rounding, self.atol).admits(ours[column], theirs[column]).all())


@dataclass(frozen=True)
class Scope:
    """Which rows to compare, and how. By default all, bit for bit."""

    only: Sequence[str] = ()
    steps: int | None = None
    from_step: int | None = None
    require_same: Sequence[str] = ()
    ignore: Sequence[str] = ()
    """Globs over names."""
    rename: Sequence[tuple[str, str]] = ()
    """Regular expressions and their replacements, applied in turn to the names on both sides."""
    tolerance: Tolerance | None = None
    noise: bool = False
    """Whether to admit what lies within the reference's noise floor."""
    allow_unseen: Sequence[str] = ()
    """It adds to what the run's profile allows."""


def for_tolerance(scope: Scope, record: Record) -> Scope:
    """Tensors have only digests, which no tolerance admits. So by default a tolerance is held to the scalars."""
    if not scope.tolerance or scope.only:
        return scope
    return replace(scope, only=[kind for kind in kinds_that(Is.logged) if len(record.of_kind(kind))])
