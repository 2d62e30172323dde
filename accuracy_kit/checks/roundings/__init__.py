"""Tell stochastic rounding from weights that are stale, by where they lie between their main copies' neighbours."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from accuracy_kit.checks.base import Check, Finding, some
from accuracy_kit.records.schema import Metadata
from accuracy_kit.records.steps import Merged, Step

_GRIDS = {"bfloat16": (7, -126), "float16": (10, -14)}
"""The bits after the point, and the least exponent."""
_LEAST_DRAWS = 3
_MOST_DEVIATIONS = 5


class Roundings(Check):
    """Stochastic rounding takes either neighbour afresh, and leans neither to zero nor to where the weight was."""

    codes = ("stale-weights",)
    watcher = f"{__name__}.watcher:Copies"
    sentences = {
        "note": "the compute weights are the main weights rounded stochastically",
        "stale-weights": "step {step} ran on compute weights that no rounding of the main weights gives "
        "({weights:some})",
    }

    def __init__(self) -> None:
        self._before: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = {}
        self._sums = defaultdict[str, np.ndarray](lambda: np.zeros(4))
        """The fresh draws of the farther neighbour, the two leanings, and their variance."""
        self._far: dict[str, int] = {}

    @np.errstate(all="ignore")
    def add(self, step: Step) -> None:
        for rank, (forms, *texts) in step.on("roundings"):
            ends = np.cumsum([size for *_, size in forms])[:-1]
            samples = zip(forms, *(np.split(step.floats(text), ends) for text in texts), strict=True)
            for (name, dtype, _), main, weight in (sample for sample in samples if sample[0][1] in _GRIDS):
                old_main, old_weight = self._before.get((rank, name), (main, weight))
                self._before[rank, name] = main, weight
                off, off_old = (_places_between(weight, own, dtype) for own in (main, old_main))
                if (abs(off) >= 1).any():
                    self._far.setdefault(name, step.number)
                draws = ((abs(off) > 0.5) & (abs(off_old) > 0.5) & (weight != old_weight)).sum()
                leanings = [off @ np.nan_to_num(np.sign(way)) for way in (main, main - old_main)]
                self._sums[name] += [draws, *leanings, off @ off]

    @property
    def _are_stochastic(self) -> bool:
        near = (sums for name, sums in self._sums.items() if name not in self._far)
        draws, *leanings, variance = sum(near, np.zeros(4))
        return bool(draws >= _LEAST_DRAWS and max(map(abs, leanings)) < _MOST_DEVIATIONS * math.sqrt(variance))

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        if not self._are_stochastic:
            return
        yield Finding(None, 0)
        if self._far:
            yield Finding("stale-weights", min(self._far.values()), weights=some(list(self._far)))

    def amended(self, metadata: Metadata) -> Metadata:
        rounding = {"rounds_stochastically": True} if self._are_stochastic else {}
        return dataclasses.replace(metadata, capabilities=metadata.capabilities | rounding)


def _places_between(weight: np.ndarray, main: np.ndarray, dtype: str) -> np.ndarray:
    bits, least = _GRIDS[dtype]
    exponents = np.where(main == 0, least, np.frexp(main)[1] - 1).clip(min=least)
    return np.nan_to_num(np.ldexp(weight - main, bits - exponents), posinf=0, neginf=0)
