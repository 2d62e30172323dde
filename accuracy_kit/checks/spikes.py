"""A loss or a gradient norm that leaps out of its own recent history."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from statistics import median
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.compare.distance import step_losses
from accuracy_kit.records.schema import AMP_SKIPPED, SCHEMA, Scan
from accuracy_kit.records.steps import Merged

LOSS, GRADIENT_NORM = "loss", "gradient norm"
_LEAST_FACTOR = {LOSS: 1.25, GRADIENT_NORM: 4.0}
_LEVEL, _NEAR, _MEMORY = 5, 32, 500
"""How many steps give the level, its recent movements, and the greatest rises that the job is known to make."""
_LEAST_KNOWN = 4
_DEVIATIONS = 5
_UNSEEN_NOISE = 5
"""The first few values of a noisy loss may lie close together by chance."""
_MATERIAL = 0.25
_COLUMNS = ("step", "kind", "name", "rank", "value", "norm", "non_finite")


class Rise(NamedTuple):
    what: str
    value: float
    usual: float
    excess: float
    """It is 1 at the limit."""
    is_sudden: bool
    """Whether most of it came about in this one step."""
    is_record: bool
    """Whether it is far above all that the job has had, its first steps included."""


class Trend:
    """A spike lies far above the last few values, and rises far more than this job's values are known to."""

    def __init__(self, what: str) -> None:
        self._what, self._least = what, math.log(_LEAST_FACTOR[what])
        self._recent: deque[float] = deque(maxlen=_LEVEL)
        self._sizes: deque[float] = deque(maxlen=_LEVEL)
        self._moves: deque[float] = deque(maxlen=_MEMORY)
        self._factors: deque[float] = deque(maxlen=_MEMORY)
        """Logarithms. There are none while the values may have either sign."""
        self._highest = -math.inf

    def rise(self, value: float, size: float = 1) -> Rise | None:
        """A batch of another `size`, such as an epoch's last, may differ by that factor."""
        if len(self._moves) < _LEAST_KNOWN or not math.isfinite(value):
            return None
        level = median(self._recent)
        if value - level <= abs(level) * math.expm1(self._least):
            return None
        slack = abs(math.log(size / median(self._sizes)))
        doubt = 1 + 6 / len(self._moves)
        if len(self._factors) >= len(self._moves) - _LEVEL and self._factors and level > 0:
            centre = median(self._factors)
            spread = 1.48 * median(abs(factor - centre) for factor in self._factors)
            *_, second, most = [0.0, *sorted(self._factors)]
            noise, known = _DEVIATIONS * spread, 2 * most
            if value > _MATERIAL * self._highest:
                # Neither the spread of a steep fall nor one earlier leap is to hide a way back to the beginning.
                noise, known = min(noise, 4 * most), max(2 * second, min(known, most + math.log(3)))
            limit = doubt * max(self._least, noise, known, _UNSEEN_NOISE / len(self._moves)) + slack
            excess = math.log(value / level) / limit
            is_clear = value - level > 2 * max(list(self._moves)[-_NEAR:])
        else:
            excess = (value - level) / (4 * doubt * math.exp(slack) * max(map(abs, self._moves)) or math.inf)
            is_clear = True
        if excess <= 1 or not is_clear:
            return None
        is_sudden = value - level > 4 * (max(list(self._recent)[-2:]) - level)
        return Rise(self._what, value, level, excess, is_sudden, value > self._highest + 2 * abs(self._highest))

    def add(self, value: float, size: float = 1, is_usual: bool = True) -> None:
        """An unusual value can move the level, and does not make the next spike harder to see."""
        if not math.isfinite(value) or (value == 0 and self._what == GRADIENT_NORM):
            return
        if is_usual and self._recent:
            level = median(self._recent)
            self._moves.append(value - level)
            if value > 0 and level > 0:
                slack = abs(math.log(size / median(self._sizes)))
                self._factors.append(min(factor := math.log(value / level), max(factor - slack, 0)))
            else:
                self._factors.clear()
        self._highest = max(self._highest, value) if is_usual else self._highest
        self._recent.append(value)
        self._sizes.append(size)


def first_trouble(scan: Scan) -> tuple[int, Rise | None] | None:
    """A run's first step with a spike or, without a rise, with a NaN or an infinity that no scaler expects."""
    trends = {what: Trend(what) for what in _LEAST_FACTOR}
    for step, values in _by_step(scan):
        if not all(map(math.isfinite, values.values())):
            return step, None
        rises = (trends[what].rise(value) for what, value in values.items())
        if rise := next((rise for rise in rises if rise and (rise.is_sudden or rise.is_record)), None):
            return step, rise
        for what, value in values.items():
            trends[what].add(value)
    return None


def _by_step(scan: Scan) -> Iterator[tuple[int, dict[str, float]]]:
    losses, squares, skipped = [SCHEMA.empty_table().select(_COLUMNS)], defaultdict[int, float](float), set[int]()
    for rows in (table.select(_COLUMNS) for table in scan(_COLUMNS)):
        losses.append(rows.filter(pc.field("kind") == "loss"))
        gradients = rows.filter((pc.field("kind") == "grad") & pc.field("norm").is_valid())
        terms = pc.if_else(pc.greater(gradients["non_finite"], 0), math.nan, pc.power(gradients["norm"], 2))
        sums = pa.table({"step": gradients["step"], "term": terms}).group_by("step").aggregate([("term", "sum")])
        for row in sums.to_pylist():
            squares[row["step"]] += row["term_sum"] or 0.0
        marks = rows.filter(pc.starts_with(pc.field("name"), AMP_SKIPPED) & (pc.field("value") > 0))
        skipped.update(marks["step"].to_pylist())
    by_step = step_losses(pa.concat_tables(losses))
    for step in sorted((by_step.keys() | squares.keys()) - skipped):
        values = {GRADIENT_NORM: math.sqrt(squares[step])} if step in squares else {}
        yield step, values | ({LOSS: by_step[step].value} if step in by_step else {})


class Spikes(Check):
    sentences = {
        "note": "the {what} leaps to {value:.4g} at step {step}, from about {usual:.4g}. `accuracy-kit explain` on "
        "this run looks for the samples and the layer"
    }

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        step, rise = first_trouble(run.scan) or (0, None)
        if rise:
            yield Finding(None, step, what=rise.what, value=rise.value, usual=rise.usual)
