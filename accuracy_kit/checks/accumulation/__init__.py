"""A window of accumulation whose losses are divided by another window's count of micro-batches."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.records.steps import Step

_TOLD = (
    ", but each loss is divided by {divisor}, the count of step {usual_step}. So they carry the total weight "
    "{weight:.3g} and not 1, unless the gradients are scaled later. Divide by the window's own count"
)
_ROUNDING = 0.01
"""A loss, and so its gradient, may be in BF16."""


class _Window(NamedTuple):
    step: int
    length: int
    divisors: list[float]
    later_factor: float
    """What the gradients were multiplied by after the last backward pass."""


class Accumulation(Check):
    codes = ("step-weight-differs",)
    watcher = f"{__name__}.watcher:Windows"
    sentences = {
        "one": "step {odd_step} has 1 micro-batch" + _TOLD,
        "several": "step {odd_step} has {count} micro-batches" + _TOLD,
    }

    def __init__(self) -> None:
        self._windows: dict[tuple[int, int], list[_Window]] = defaultdict(list)
        """By rank and optimizer, the first of each length."""

    def add(self, step: Step) -> Iterator[Finding]:
        for rank, entry in step.on("window"):
            window = _Window(step.number, entry["count"], _divisors_in(entry["factors"]), _factor(*entry["samples"]))
            earlier = self._windows[rank, entry["optimizer"]]
            for other in earlier:
                yield from _judged(other, window, step.number)
                yield from _judged(window, other, step.number)
            earlier.append(window)


def _judged(usual: _Window, odd: _Window, step: int) -> Iterator[Finding]:
    full, share = usual.length, odd.length / usual.length
    if full == 1 or abs(share - 1) < 3 * _ROUNDING:
        return
    if not _is_among(full, usual.divisors) or not _is_among(full, odd.divisors):
        return
    # The script may make up for it by another factor, or by scaling the gradients.
    rescaled = odd.later_factor / usual.later_factor
    if (_is_among(share, odd.divisors) and not _is_among(share, usual.divisors)) or _is_among(1 / share, [rescaled]):
        return
    # If the gradients were changed by more than a factor, that is not known.
    code, sign = "step-weight-differs" if math.isfinite(rescaled) else None, "one" if odd.length == 1 else "several"
    facts = {"odd_step": odd.step, "count": odd.length, "usual_step": usual.step, "divisor": full}
    yield Finding(code, step, sign, weight=share, **facts)


def _is_among(number: float, measured: Sequence[float]) -> bool:
    return any(math.isclose(number, other, rel_tol=_ROUNDING) for other in measured)


def _divisors_in(losses: Sequence[Sequence[Sequence[str]]]) -> list[float]:
    """Those that the window's first and last loss have in common."""
    pairs = ([[Step.floats(gradient).item() for gradient in pair] for pair in factors] for factors in losses)
    first, *others = ([before / after for before, after in own if after] for own in pairs)
    return [divisor for divisor in first if all(_is_among(divisor, other) for other in others)]


@np.errstate(all="ignore")
def _factor(before: str | None, after: str | None) -> float:
    """What a gradient was multiplied by, or NaN if it changed in another way."""
    if before is None or after is None:
        return 1.0
    old, new = Step.floats(before), Step.floats(after)
    factor = float(old @ new / (old @ old)) if old.shape == new.shape else 0.0
    return factor if factor and np.linalg.norm(new - factor * old) <= 0.02 * np.linalg.norm(new) else math.nan
