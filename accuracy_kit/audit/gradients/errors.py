"""Which gradients are further from their slopes than rounding explains."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from accuracy_kit.reports.layout import share

Key = TypeVar("Key", bound=Hashable)
_MARGIN = 4
_ALL_ROUNDING = 0.25
"""A gradient that should be zero, such as a key's bias, is nothing else."""


class Errors(Generic[Key]):
    """Rounding is measured: it is how far plain autograd in the training's dtypes is from the same in wider ones."""

    def __init__(
        self,
        real: Mapping[Key, Any],
        narrow: Mapping[Key, Any],
        wide: Mapping[Key, Any],
        keys: Collection[Key],
        floor: float,
    ) -> None:
        sizes = {key: size(wide.get(key, 0.0)) for key in keys}
        noises = {key: size(narrow.get(key, 0.0) - wide.get(key, 0.0)) for key in keys}
        # The noise of a small tensor is a draw of few numbers, and may be small by chance.
        usual = float(np.median([noises[key] / sizes[key] for key in keys if sizes[key]] or [0]))
        least = 1e-3 * floor * max(sizes.values(), default=0.0)
        limits = {key: _MARGIN * max(noises[key], usual * sizes[key]) + floor * sizes[key] + least for key in keys}
        self.right = {key for key in keys if size(real.get(key, 0.0) - wide.get(key, 0.0)) <= limits[key]}
        self.wrong = set(keys) - self.right
        seen = [limits[key] / sizes[key] for key in keys if limits[key] < _ALL_ROUNDING * sizes[key]]
        self.sensitivity = max(seen, default=floor)


def size(sketch: Any) -> float:
    return float(np.linalg.norm(sketch))


def difference(real: Any, slope: Any) -> str:
    if real is None or not size(real):
        return "is missing or zero, although the loss has a slope there"
    if slope is None or not size(slope):
        return "is not zero, although the loss does not depend on it"
    if not np.isfinite(real).all():
        return "is not finite, although the slope of the loss is"
    factor = float(real @ slope / (slope @ slope))
    if np.count_nonzero(slope) > 1 and size(real - factor * slope) < 0.1 * size(real - slope):
        return f"is {factor:.3g} times the slope of the loss"
    return f"is about {share(size(real - slope) / size(slope))} off the slope of the loss"


def and_others(count: int) -> str:
    return (
        "" if not count else ", and one other is wrong too" if count == 1 else f", and {count:,} others are wrong too"
    )
