"""Hold a log's values against another source's: each at its printed precision, and a mean against the same mean."""

import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from accuracy_kit.compare.accounts import UNJUDGED
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.naming import ignore_flag
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.logs.alignment.step_losses import FP32_ROUNDING, StepLosses
from accuracy_kit.logs.metric_names import LOSS, Metric, is_occasional
from accuracy_kit.logs.precision import single
from accuracy_kit.logs.scalars import digest_of
from accuracy_kit.logs.traits import FP32, Mean, traits_of
from accuracy_kit.records.schema import SCHEMA, Record

_LEAST_TELLING_VALUES = 2
_COARSEST = 0.005
"""How far rounding to three digits can move a value, as a share of it."""


class _Pair(NamedTuple):
    ours: float
    theirs: float
    slack: float
    """How far apart rounding alone may have put them."""

    def is_within(self, more: float = 0.0) -> bool:
        return repr(self.ours) == repr(self.theirs) or abs(self.ours - self.theirs) <= (self.slack + more) * (1 + 1e-9)


class Side:
    """One source's values at all its steps, since a mean may reach back beyond those that are compared."""

    def __init__(self, record: Record, rows: pa.Table, scope: Scope, losses: StepLosses | None = None) -> None:
        self.path, self._decimals, self._losses = record.path, record.metadata.decimals, losses
        self._has_own_metrics = traits_of(record).logging is not None
        self.values: dict[Metric, dict[int, float]] = defaultdict(dict)
        for row in rows.select(["step", "kind", "name", "value"]).to_pylist():
            self.values[row["kind"], row["name"]][row["step"]] = row["value"]
        self._formats = dict(traits_of(record).formats)
        for pattern, replacement in scope.rename:
            self._formats = {re.sub(pattern, replacement, name): form for name, form in self._formats.items()}
        self._means: dict[int, list[Mean]] = defaultdict(list)
        for first, last, count in traits_of(record).means:
            self._means[last].append((first, last, count))

    def means(self, metric: Metric, step: int) -> Sequence[Mean]:
        """Return the steps that the value may cover."""
        kind, name = metric
        # What a trainer logs beside its loss, such as an accuracy, covers the same steps.
        is_mean = (kind == "loss" or (kind == "buffer" and self._has_own_metrics)) and not is_occasional(name)
        return self._means[step] if is_mean and step in self._means else [(step, step, 1)]

    def format_of(self, metric: Metric) -> str | None:
        return self._formats.get(metric[1], None if self._decimals is None else f".{self._decimals}f")

    def rounding(self, metric: Metric, step: int) -> float:
        """Return half of the value's last printed place, or for an exact value its distance from FP32."""
        form, value = self.format_of(metric), self.values[metric][step]
        if not abs(value) <= float(np.finfo(np.float32).max):
            return 0.0
        if form is None:  # Megatron sends the rate and the norms through FP32 tensors before it prints them
            return abs(float(np.float32(value)) - value)
        return sum(_half_a_place(part, value) for part in form.split())

    def error(self, metric: Metric, step: int) -> float:
        """Return how far a loss that was formed from several may lie from the one that was logged."""
        return self._losses.mean([step])[1] if self._losses and metric == LOSS else 0.0

    def averages(self, metric: Metric, wanted: Mean, last_part: Mean) -> Iterator[tuple[float, float]]:
        """Yield the mean over the wanted steps and its possible error, for each way in which its values cover them."""
        first, last, count = wanted
        is_plain_mean = count == last - first + 1 and (metric == LOSS or not self._has_own_metrics)
        values, ways = self.values[metric], [[last_part]] if is_plain_mean else []
        while ways:
            parts = ways.pop()
            while parts[-1][0] > first and parts[-1][0] - 1 in values:
                usual, *others = self.means(metric, parts[-1][0] - 1)
                ways += [[*parts, other] for other in others]
                parts.append(usual)
            if parts[-1][0] == first and sum(steps for _, _, steps in parts) == count:
                yield self._average(metric, parts[::-1], count)

    def _average(self, metric: Metric, parts: Sequence[Mean], count: int) -> tuple[float, float]:
        values = self.values[metric]
        if self._losses and metric == LOSS:
            return self._losses.mean([last for _, last, _ in parts])
        # The logger's own FP32 sum can be repeated from each step's exact value.
        if self.format_of(metric) is None and len(parts) == count:
            with np.errstate(all="ignore"):
                return float(np.cumsum([values[last] for _, last, _ in parts], dtype=np.float32)[-1]) / count, 0.0
        mean = sum(values[last] * steps for _, last, steps in parts) / count
        rounding = sum(self.rounding(metric, last) * steps for _, last, steps in parts) / count
        return mean, rounding + count * FP32_ROUNDING * abs(mean) if math.isfinite(mean) else 0.0


def _half_a_place(form: str, value: float) -> float:
    if form == FP32:
        return abs(float(np.spacing(single(value)))) / 2
    if form.endswith("f"):
        return 0.5 * 10.0 ** -int(form[1:-1])
    return 0.5 * 10.0 ** (Decimal(repr(value)).adjusted() - int(form[1:-1])) if value else 0.0


def agree(run: Side, reference: Side, metric: Metric, scope: Scope) -> bool | None:
    """Tell whether a metric matches at all the steps that both have, or None if too few values show it."""
    matches = set()
    for step in run.values[metric].keys() & reference.values[metric].keys():
        if step >= (scope.from_step or 0) and (pair := _best_pair(run, reference, metric, step, scope)):
            rtol, atol = scope.tolerance or (0.0, 0.0)
            if not pair._replace(slack=0.0).is_within(atol + rtol * abs(pair.theirs)):
                return False
            matches.add(repr(pair.theirs))
    return len(matches) >= _LEAST_TELLING_VALUES or None


def reconciled(
    run: Side, ours: pa.Table, reference: Side, theirs: pa.Table, scope: Scope, coverage: Coverage
) -> tuple[pa.Table, pa.Table, list[str], bool]:
    """Make equal what only rounding sets apart, and drop the means that the other side cannot form.

    It also returns notes, and whether any values were made equal.
    """
    our_rows, their_rows = ({_point(row): row for row in rows.to_pylist()} for rows in (ours, theirs))
    dropped, averaged, is_rounded, last_loss = [], False, False, 0
    unformed: dict[str, int] = {}
    for point in sorted(our_rows.keys() & their_rows.keys()):
        step, metric = point
        pair = _best_pair(run, reference, metric, step, scope)
        if pair is None:
            dropped.append(step)
            if metric[0] in (scope.only or [metric[0]]):
                unformed.setdefault(metric[1], step)
            del our_rows[point], their_rows[point]
            continue
        for row, value in ((our_rows[point], pair.ours), (their_rows[point], pair.theirs)):
            is_rounded |= repr(row["value"]) != repr(value)
            row.update(value=value, digest=digest_of(value))
        if metric[0] == "loss" and not is_occasional(metric[1]):
            last_loss = step
            averaged |= any(side.means(metric, step)[0][0] < step for side in (run, reference))
    if dropped and dropped[-1] > last_loss and "loss" in (scope.only or ["loss"]):
        raise IncomparableError(
            f"the losses of {run.path} and {reference.path} at step {dropped[-1]} cover different steps, because "
            "Megatron and Trainer log the mean since their previous line, and Megatron leaves out skipped steps. "
            "Log every step, or compare the rest, as with --only grad_norm."
        )
    notes = ["a log's loss is the mean since its previous line, and is held against that mean"] if averaged else []
    for name, step in unformed.items():
        what = f"the means of {name} in {run.path} and {reference.path} cover different steps at step {step}"
        coverage.doubt(what, f"Log both at the same steps, or leave it out with {ignore_flag(name)}")
    coverage.omit(*(UNJUDGED if unformed else (Ground.asked, "--only")), len(dropped), len(dropped))
    our_table, their_table = (pa.Table.from_pylist(list(rows.values()), SCHEMA) for rows in (our_rows, their_rows))
    return our_table, their_table, notes, is_rounded


def require_precision(run: Side, reference: Side, scope: Scope, coverage: Coverage) -> None:
    """Numbers that are not the same agree only as far as they were printed, which takes three digits to mean much."""
    rtol, atol = scope.tolerance or (0.0, 0.0)
    for metric in sorted(run.values.keys() & reference.values.keys()):
        ours, theirs = run.values[metric], reference.values[metric]
        steps = [step for step in ours.keys() & theirs.keys() if step >= (scope.from_step or 0)]
        steps = [step for step in steps if math.isfinite(ours[step]) and math.isfinite(theirs[step])]
        pairs = [(ours[step], theirs[step]) for step in steps]
        is_asked = metric[0] in (scope.only or [metric[0]])
        if not is_asked or all(abs(one - other) <= atol + rtol * abs(other) for one, other in pairs):
            continue
        size = statistics.median(larger for pair in pairs if (larger := max(map(abs, pair))))
        for side in (run, reference):
            rounding = statistics.median(side.rounding(metric, step) for step in steps)
            if rounding > max(_COARSEST * size * (1 + 1e-9), atol + rtol * size):
                what = f"{side.path} prints {metric[1]} only to within {rounding:.1g}, and it is about {size:.2g}"
                remedy = f"Log more digits, admit that with --atol {rounding:.1g}, or give {ignore_flag(metric[1])}"
                coverage.doubt(what, remedy)


def _point(row: dict[str, Any]) -> tuple[int, Metric]:
    return row["step"], (row["kind"], row["name"])


def _best_pair(run: Side, reference: Side, metric: Metric, step: int, scope: Scope) -> _Pair | None:
    """Return the two values to compare, or None if a reading that cannot be checked might explain a difference."""
    our_means, their_means = run.means(metric, step), reference.means(metric, step)
    readings = [list(_pairs(run, reference, metric, *means)) for means in itertools.product(our_means, their_means)]
    pairs = list(itertools.chain(*readings))
    rtol, atol = scope.tolerance or (0.0, 0.0)
    for pair in pairs:
        if pair.is_within():
            return pair._replace(ours=pair.theirs)
    for pair in pairs:
        asked = atol + rtol * abs(pair.theirs)
        if math.isfinite(asked) and pair.is_within(asked):
            return pair if abs(pair.ours - pair.theirs) <= asked else pair._replace(ours=pair.theirs)
    if not all(readings) and our_means != their_means:
        return None
    return pairs[0]


def _pairs(run: Side, reference: Side, metric: Metric, our_mean: Mean, their_mean: Mean) -> Iterator[_Pair]:
    step = our_mean[1]
    ours, theirs = run.values[metric][step], reference.values[metric][step]
    our_rounding, their_rounding = run.rounding(metric, step), reference.rounding(metric, step)
    if our_mean[0] == their_mean[0]:
        formats = {run.format_of(metric), reference.format_of(metric)}
        error = run.error(metric, step) + reference.error(metric, step)
        if formats == {None, FP32}:
            is_same = repr(single(ours)) == repr(single(theirs))
            yield _Pair(ours, theirs, abs(ours - theirs) if is_same else error)
        else:
            is_rounded_alike = len(formats) == 1 or (None not in formats and our_rounding == their_rounding)
            yield _Pair(ours, theirs, error if is_rounded_alike else error + our_rounding + their_rounding)
    elif our_mean[0] < their_mean[0]:
        for mean, error in reference.averages(metric, our_mean, their_mean):
            yield _Pair(ours, mean, our_rounding + error)
    else:
        for mean, error in run.averages(metric, their_mean, our_mean):
            yield _Pair(mean, theirs, their_rounding + error)
