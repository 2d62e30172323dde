"""Hold a log's values against another source's: each at its printed precision, and a mean against the same mean."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.naming import ignore_flag
from accuracy_kit.compare.scope import Scope
from accuracy_kit.logs import precision
from accuracy_kit.logs.alignment.runs import FP32_ROUNDING
from accuracy_kit.logs.metric_names import LOSS, Metric, is_occasional
from accuracy_kit.logs.model import Chart, Charts, Mean
from accuracy_kit.records import limits

_COARSEST = 0.005
"""How far rounding to three digits can move a value, as a share of it."""
_MARGIN = 1 + 1e-9

Reading = tuple[float, float, float]
"""The run's value, the reference's, and how far apart rounding alone may have put them."""


class Pairs(NamedTuple):
    """One metric's values on both sides, made equal where only rounding sets them apart."""

    steps: list[int]
    ours: np.ndarray
    theirs: np.ndarray
    unformed: list[int]
    """The steps that were dropped, since their means cover different steps."""
    is_adjusted: bool


class _Side:
    """One metric's values at all its steps, since a mean may reach back beyond those that are compared."""

    def __init__(self, chart: Chart, metric: Metric, steps: Sequence[int]) -> None:
        curve, is_freeform = chart.curves[metric], chart.writer.is_freeform
        self.precision, self._all = curve.precision, curve.values
        self.values = np.fromiter(map(curve.values.__getitem__, steps), float, len(steps))
        self.rounding = precision.rounding(curve.precision, self.values)
        self._mean_loss = chart.mean_loss if metric == LOSS else None
        self.errors = np.array([self._mean_loss([step])[1] for step in steps]) if self._mean_loss else 0.0
        # What a trainer logs beside its loss, such as an accuracy, covers the same steps, perhaps with other weights.
        is_mean = (curve.kind == "loss" or (curve.kind == "buffer" and is_freeform)) and not is_occasional(curve.name)
        self.means, self._has_plain_means = chart.means if is_mean else {}, metric == LOSS or not is_freeform

    def covered(self, step: int) -> Sequence[Mean]:
        return self.means.get(step) or [(step, step, 1)]

    def averages(self, wanted: Mean, last_part: Mean) -> Iterator[tuple[float, float]]:
        """Yield the mean over the wanted steps and its possible error, for each way in which its values cover them."""
        first, last, count = wanted
        ways = [[last_part]] if count == last - first + 1 and self._has_plain_means else []
        while ways:
            parts = ways.pop()
            while parts[-1][0] > first and parts[-1][0] - 1 in self._all:
                usual, *others = self.covered(parts[-1][0] - 1)
                ways += [[*parts, other] for other in others]
                parts.append(usual)
            if parts[-1][0] == first and sum(steps for _, _, steps in parts) == count:
                yield self._average(parts[::-1], count)

    def _average(self, parts: Sequence[Mean], count: int) -> tuple[float, float]:
        _, steps, weights = zip(*parts, strict=True)
        if self._mean_loss:
            return self._mean_loss(steps)
        values = np.array([self._all[step] for step in steps])
        # The logger's own FP32 sum can be repeated from each step's exact value.
        if self.precision is None and len(parts) == count:
            return float(np.cumsum(values, dtype=np.float32)[-1]) / count, 0.0
        mean, rounding = (float(own @ weights) / count for own in (values, precision.rounding(self.precision, values)))
        return mean, rounding + count * FP32_ROUNDING * abs(mean) if math.isfinite(mean) else 0.0


def is_asked(kind: str, scope: Scope) -> bool:
    return not scope.only or kind in scope.only


def steps_asked(steps: Collection[int], scope: Scope) -> list[int]:
    first, last = scope.from_step or 0, scope.steps or limits.STEPS
    return sorted(step for step in steps if first <= step <= last)


def _asked(theirs: np.ndarray, scope: Scope) -> np.ndarray:
    rtol, atol = scope.tolerance or (0.0, 0.0)
    return np.where(np.isfinite(theirs), atol + rtol * np.abs(theirs), 0.0)


def _are_within(ours: np.ndarray, theirs: np.ndarray, distance: np.ndarray | float) -> np.ndarray:
    return (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | (np.abs(ours - theirs) <= distance)


@np.errstate(all="ignore")
def paired(charts: Charts, metric: Metric, scope: Scope, coverage: Coverage | None = None) -> Pairs:
    """With `coverage`, a precision that is too coarse to prove anything is a doubt."""
    steps = steps_asked(charts[0].curves[metric].values.keys() & charts[1].curves[metric].values.keys(), scope)
    run, reference = (_Side(chart, metric, steps) for chart in charts)
    if coverage and is_asked(metric[0], scope):
        _doubt_coarse_values(charts, (run, reference), metric[1], scope, coverage)
    readings = np.stack([run.values, reference.values, _slack(run, reference)], axis=1)
    is_formed = np.ones(len(steps), bool)
    for index, step in enumerate(steps) if run.means or reference.means else ():
        if len(covered := run.covered(step)) > 1 or covered != reference.covered(step):
            best = _best_reading(run, reference, index, step, tuple(readings[index]), scope)
            readings[index], is_formed[index] = best or 0.0, best is not None
    ours, theirs, slack = (readings[is_formed, column] for column in range(3))
    steps_array = np.array(steps, int)
    asked = _asked(theirs, scope)
    is_tolerated = np.abs(ours - theirs) <= asked
    ours = np.where(_are_within(ours, theirs, (slack + asked * ~is_tolerated) * _MARGIN), theirs, ours)
    is_kept = _are_within(ours, run.values[is_formed], 0.0) & _are_within(theirs, reference.values[is_formed], 0.0)
    return Pairs(steps_array[is_formed].tolist(), ours, theirs, steps_array[~is_formed].tolist(), not is_kept.all())


@np.errstate(all="ignore")
def agree(charts: Charts, metric: Metric, scope: Scope) -> bool | None:
    """Tell whether a metric matches at all the steps that both have, or None if too few values show it."""
    if not all(metric in chart.curves for chart in charts):
        return None
    _, ours, theirs, _, _ = paired(charts, metric, scope)
    if not _are_within(ours, theirs, _asked(theirs, scope) * _MARGIN).all():
        return False
    return len(np.unique(theirs)) > 1 or None


def _slack(run: _Side, reference: _Side) -> np.ndarray:
    """Values that cover the same steps and were rounded alike must be equal."""
    forms, errors = {run.precision, reference.precision}, run.errors + reference.errors
    if forms == {None, precision.FP32}:
        is_same = precision.single(run.values) == precision.single(reference.values)
        return np.where(is_same, np.abs(run.values - reference.values), errors)
    is_alike = (len(forms) == 1) | ((None not in forms) & np.isclose(run.rounding, reference.rounding, 1e-9, 0))
    return errors + np.where(is_alike, 0.0, run.rounding + reference.rounding)


def _best_reading(run: _Side, reference: _Side, index: int, step: int, plain: Reading, scope: Scope) -> Reading | None:
    """Return the values to compare, or None if a reading that cannot be checked might explain a difference."""
    ways: list[list[Reading]] = []
    for ours, theirs in itertools.product(run.covered(step), reference.covered(step)):
        if ours[0] == theirs[0]:
            ways.append([plain])
        elif ours[0] < theirs[0]:
            means = reference.averages(ours, theirs)
            ways.append([(plain[0], mean, run.rounding[index] + error) for mean, error in means])
        else:
            means = run.averages(theirs, ours)
            ways.append([(mean, plain[1], reference.rounding[index] + error) for mean, error in means])
    readings = list(itertools.chain(*ways))
    if len(readings) == len(ways) == 1:
        return readings[0]
    our_values, their_values, slack = np.array(readings).reshape(-1, 3).T
    for distance in (slack, slack + _asked(their_values, scope)):
        if (is_near := _are_within(our_values, their_values, distance * _MARGIN)).any():
            return readings[is_near.argmax()]
    return readings[0] if all(ways) or run.covered(step) == reference.covered(step) else None


def _doubt_coarse_values(charts: Charts, sides: Sequence[_Side], name: str, scope: Scope, coverage: Coverage) -> None:
    """Numbers that are not the same agree only as far as they were printed, which takes three digits to mean much."""
    is_finite = np.isfinite(sides[0].values) & np.isfinite(sides[1].values)
    ours, theirs = (side.values[is_finite] for side in sides)
    if _are_within(ours, theirs, _asked(theirs, scope)).all():
        return
    sizes = np.maximum(np.abs(ours), np.abs(theirs))
    size = np.median(sizes[sizes > 0])
    for chart, side in zip(charts, sides, strict=True):
        if (rounding := np.median(side.rounding[is_finite])) > max(_COARSEST * size, _asked(size, scope)) * _MARGIN:
            what = f"{chart.path} prints {name} only to within {rounding:.1g}, and it is about {size:.2g}"
            coverage.doubt(what, f"Log more digits, admit that with --atol {rounding:.1g}, or give {ignore_flag(name)}")
