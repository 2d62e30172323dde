"""Weights in half precision whose updates are too small for them, and will stay so."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from accuracy_kit.checks.base import Finding, some
from accuracy_kit.checks.updates.samples import WIDTH, Samples

_MOST_KEPT = 0.05
"""The share of its updates that a weight may get, and still count as losing them."""
_LEAST_STEPS = 2
_LEAST_DRAWS = 8
"""Stochastic rounding is ruled out once it would have moved so many elements, and none has moved."""
_GROWING = 0.6


class _Look(NamedTuple):
    """At one weight, in one step."""

    step: int
    lr: float
    stated_peak: float
    default_lr: float
    kept: float
    """The share of the due update that fell on elements that moved."""
    needed_lr: float
    """From this rate on, more than a little of this update would count."""
    size: float
    """The mean update at a rate of 1, relative to the weight."""


class Losses:
    def __init__(self) -> None:
        self._looks = defaultdict[str, list[_Look]](list)
        self._holders: dict[str, tuple[str, str]] = {}
        """Each weight's optimizer and dtype."""
        self._draws = defaultdict[str, float](float)
        self._careful: set[str] = set()
        """The optimizers that round stochastically, or have state that may keep what rounding loses."""
        self._opaque: set[str] = set()

    def add(self, step: int, samples: Samples, due: np.ndarray, is_right: np.ndarray) -> None:
        """`due` are the weights by the formula."""
        weight, lr, optimizer = samples.before["weight"], samples.settings["lr"], samples.optimizer
        if not samples.is_half or lr <= 0 or samples.claim == "unnamed":
            return
        move = np.where(samples.is_finite & (samples.gradient != 0), np.nan_to_num(due - weight), 0.0)
        least, has_moved = samples.least_move(move), samples.after["weight"] != weight
        if samples.claim == "torch":
            self._draws[optimizer] = np.inf
        else:
            decay = abs(lr * samples.settings.get("decay", 0.0) * weight)
            is_short = (move != 0) & (abs(move) + 2 * decay < 0.8 * samples.least_move(-weight))
            chances = np.where(is_short, abs(move) / (2 * least), 0.0).sum(1)
            self._draws[optimizer] += chances @ np.minimum(samples.sizes / WIDTH, 1)
            if samples.more_state or (is_short & has_moved).any():
                self._careful.add(optimizer)
            if samples.foreign:
                self._opaque.add(optimizer)
        peak = max(samples.settings.get(key, 0.0) for key in ("initial_lr", "max_lr"))
        default = next(iter(samples.elsewhere["lr"]), 0.0)
        for row in np.flatnonzero(is_right & move.any(1)):
            shares, needed = abs(move[row]) / abs(move[row]).sum(), lr * least[row] / abs(move[row])
            order = np.argsort(needed)
            needed_lr = needed[order][np.searchsorted(shares[order].cumsum(), _MOST_KEPT)]
            size = abs(move[row]).sum() / lr / abs(weight[row][move[row] != 0]).sum()
            name = samples.names[row]
            self._looks[name].append(_Look(step, lr, peak, default, shares @ has_moved[row], needed_lr, size))
            self._holders[name] = optimizer, samples.dtype

    def findings(self) -> Iterator[Finding]:
        lost = [name for name, looks in self._looks.items() if _loses(looks)]
        lost = [name for name in lost if self._holders[name][0] not in self._careful]
        proven = [name for name in lost if self._rounds_to_nearest(self._holders[name][0])]
        if names := proven or lost:
            (optimizer, dtype), looks = self._holders[names[0]], self._looks[names[0]]
            facts = {"weights": some(names), "optimizer": optimizer, "dtype": dtype, "lr": _peak_of(looks)}
            facts["needed_lr"] = min(look.needed_lr for look in looks)
            yield Finding(
                "updates-lost" if proven else None, looks[0].step, "lost" if proven else "maybe lost", **facts
            )

    def _rounds_to_nearest(self, optimizer: str) -> bool:
        return self._draws[optimizer] >= _LEAST_DRAWS and optimizer not in self._opaque


def _peak_of(looks: list[_Look]) -> float:
    """The highest rate that the schedule is known to reach. A script's own usually scales the optimizer's default."""
    rates = [look.lr for look in looks]
    stated = max(look.stated_peak for look in looks)
    return max(*rates, stated or (looks[0].default_lr if len(set(rates)) > 1 else 0.0))


def _loses(looks: list[_Look]) -> bool:
    by_step = defaultdict(list)
    for look in looks:
        by_step[look.step].append(look)
    if len(by_step) < _LEAST_STEPS:
        return False
    *_, previous, last = by_step.values()
    peak, sizes = _peak_of(looks), [np.mean([look.size for look in own]) for own in (previous, last)]
    will_grow = previous[0].lr < last[0].lr > (last[0].stated_peak or last[0].default_lr) * (1 + 1e-6)
    # As behind a weight that starts at zero. And what FP32 would lose too is no fault of the dtype.
    if will_grow or sizes[0] < _GROWING * sizes[1] or max(sizes) * peak < 2.0**-23:
        return False
    highest = max(look.lr for look in looks)
    kept = np.mean([look.kept for look in looks if 2 * look.lr >= highest])
    return bool(kept <= _MOST_KEPT and (peak == highest or min(look.needed_lr for look in looks) > peak))
