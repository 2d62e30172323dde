"""What a source that holds its tensors' data can tell, beyond their digests."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np


class Tolerance(NamedTuple):
    rtol: float = 0.0
    atol: float = 0.0

    def admits(self, values: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """An infinity or a NaN is near only its like."""
        with np.errstate(all="ignore"):
            return np.isclose(values, reference, self.rtol, self.atol, equal_nan=True)


@dataclass(frozen=True)
class Elements:
    """How two tensors of one shape differ. The distances pass over NaNs, and a complex number is text."""

    differing: int
    total: int
    first_index: list[int]
    reference: float | str
    run: float | str
    max_ulps: int | None
    max_absolute: float
    max_relative: float
    beyond_tolerance: int | None


class Held(Protocol):
    def elements(self, reference: Any, tolerance: Tolerance | None) -> Elements | None:
        """None unless the shapes agree and some element differs."""

    def transformation(self, reference: Any) -> tuple[str, str] | None:
        """A finding's code, and what was done to the reference to give this."""

    def joining(self, parts: Mapping[str, Any]) -> str | None:
        """Which of the parts this is made of, and how."""


@dataclass(frozen=True)
class History:
    """What a checkpoint's log holds of one metric."""

    points: tuple[tuple[Any, Any], ...]
    """Each step with its value."""
