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
    micro_batches: int | None = None
    noise: bool = False
    """Whether to admit what lies within the reference's noise floor."""
    shift: int = 0
    """What to add to the steps of a log that does not say how it counts."""
    log_every: int | None = None
    averaged: bool = False
    """Whether a log's losses are means since the previous one, where it does not say."""
    next_rate: str | None = None
    """The side, "run" or "reference", that logs the next step's learning rate."""
    step_loss: str | None = None
    allow_unseen: Sequence[str] = ()
    """It adds to what the run's profile allows."""


def for_tolerance(scope: Scope, record: Record) -> Scope:
    """Tensors have only digests, which no tolerance admits. So by default a tolerance is held to the scalars."""
    if not scope.tolerance or scope.only:
        return scope
    return replace(scope, only=[kind for kind in _SCALAR_KINDS if len(record.of_kind(kind))])


def tolerated(differences: Differences, run: Record, reference: Record, asked: Tolerance | None) -> np.ndarray:
    """For each difference, whether the tolerance that was asked for, or a source's rounding, admits it."""
    result = np.zeros(len(differences), bool)
    tolerance = _with_rounding(asked, run.metadata.decimals, reference.metadata.decimals)
    if tolerance is not None:
        for index in differences.with_values():
            result[index] = _is_near(differences[index], tolerance)
    return result


def _with_rounding(asked: Tolerance | None, *decimals: int | None) -> Tolerance | None:
    """Sources that were rounded alike must agree. Otherwise the coarser may be half its last place away."""
    if len(set(decimals)) == 1:
        return asked
    half = 0.5 * 10.0 ** -min(places for places in decimals if places is not None) * (1 + 1e-9)
    rtol, atol = asked or Tolerance()
    return Tolerance(rtol, atol + half)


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
