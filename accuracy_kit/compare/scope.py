"""Which rows a comparison covers, and how near they must be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from accuracy_kit.compare.pairing import Difference, Differences
from accuracy_kit.records.kinds import Is, kinds_that
from accuracy_kit.records.schema import Record

_SCALAR_KINDS = kinds_that(Is.logged)


class Tolerance(NamedTuple):
    rtol: float = 0.0
    atol: float = 0.0

    def admits(self, values: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """An infinity or a NaN is near only its like."""
        with np.errstate(all="ignore"):
            return np.isclose(values, reference, self.rtol, self.atol, equal_nan=True)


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
    return replace(scope, only=[kind for kind in _SCALAR_KINDS if len(record.of_kind(kind))])


def tolerated(differences: Differences, asked: Tolerance | None) -> np.ndarray:
    """For each difference, whether the tolerance that was asked for admits it."""
    result = np.zeros(len(differences), bool)
    if asked is not None:
        for index in differences.with_values():
            result[index] = _is_near(differences[index], asked)
    return result


def _is_near(difference: Difference, tolerance: Tolerance) -> bool:
    ours, theirs = difference
    if not ours or not theirs or any(ours[key] != theirs[key] for key in ("name", "dtype", "shape")):
        return False
    for column in ("value", "values"):
        if ours[column] is not None and theirs[column] is not None:
            return _admits(tolerance, np.array(ours[column]), np.array(theirs[column]), ours["dtype"])
    return False


def _admits(tolerance: Tolerance, ours: np.ndarray, theirs: np.ndarray, dtype: str) -> bool:
    """Where the record's column is narrower than the dtype, its rounding is taken off the tolerance."""
    rounding = 0.0
    if ours.ndim and dtype != "float32":
        rounding = 2.0**-22
    elif dtype.endswith("int64") and np.abs(theirs) >= 2**53:
        rounding = 2.0**-51
    if rounding and (rounding * np.abs(theirs) > tolerance.atol + tolerance.rtol * np.abs(theirs)).any():
        return False
    return bool(Tolerance(tolerance.rtol - rounding, tolerance.atol).admits(ours, theirs).all())
