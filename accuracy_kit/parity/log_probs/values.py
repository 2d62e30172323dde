"""The log-probabilities that a program gave to tokens."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from accuracy_kit.parity.taps import Precision


@dataclass(frozen=True)
class LogProbs:
    path: Path
    values: np.ma.MaskedArray
    """In FP64. Padding is masked."""
    precision: Precision
    tokens: np.ndarray | None

    @property
    def is_distribution(self) -> bool:
        """Whether the last axis runs over a whole vocabulary."""
        with np.errstate(over="ignore"):
            return self.values.ndim > 1 and bool(np.ma.allclose(np.ma.exp(self.values).sum(-1), 1, atol=0.05))
