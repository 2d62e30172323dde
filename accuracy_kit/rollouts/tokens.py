"""The sampled tokens of one update side by side with the trainer's scores, as flat arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from accuracy_kit.rollouts.pairing import Pair
from accuracy_kit.rollouts.pool import Session


class Tokens:
    def __init__(self, pairs: Sequence[Pair], is_fresh: Mapping[Session, bool], shift: int) -> None:
        self.pairs = pairs
        self.row = np.repeat(np.arange(len(pairs)), [pair.length for pair in pairs])
        self.position = np.concatenate([np.arange(pair.length) for pair in pairs])
        self.sampler = np.concatenate([pair.rollout.draws[: pair.length] for pair in pairs])
        self.trainer = np.concatenate([pair.table for pair in pairs])
        self.is_fresh = self.by_row([is_fresh[pair.rollout.session] for pair in pairs])
        """Whether the token was drawn with the weights that the trainer has now."""
        self.drawn = self.sampler["drawn"].astype(np.float64)
        self.actual = np.concatenate([_shifted(pair, shift) for pair in pairs]) if shift else self.trainer["actual"]
        self.actual = np.where(np.isnan(self.sampler["slope"]) | ~np.isfinite(self.trainer["raw"]), self.actual, np.nan)
        self.is_handed = self.by_row([pair.rollout.session.is_handed for pair in pairs])
        self.has_logits = self.by_row([pair.sequence.scores.raw_slope is not None for pair in pairs])
        is_alike = self.by_row([pair.sequence.scores.raw_slope == _raw_slope(pair) for pair in pairs])
        self.between_raws = np.where(is_alike & ~self.is_handed, self.trainer["raw"] - self.sampler["raw"], np.nan)
        """The gap at one temperature and with no token ruled out, which the sampling has no part in."""
        bent = self.drawn - self.sampler["raw"]
        with np.errstate(all="ignore"):
            self.processing = np.where(self.sampler["is_bent"], bent, -np.log1p(-self.sampler["lost"]) + 0 * bent)
        """What the sampler's top-k, top-p and penalties added to each log-probability."""

    def by_row(self, values: Sequence[Any]) -> np.ndarray:
        return np.array(values)[self.row]

    def as_rows(self, values: np.ndarray, chosen: np.ndarray) -> np.ma.MaskedArray:
        rows, places = np.unique(self.row[chosen], return_inverse=True)
        table = np.full((len(rows), self.position[chosen].max() + 1), np.nan)
        table[places, self.position[chosen]] = values[chosen]
        return np.ma.masked_invalid(table)


def _raw_slope(pair: Pair) -> float:
    slope = pair.rollout.session.slope
    return slope.value if slope else 1.0


def _shifted(pair: Pair, shift: int) -> np.ndarray:
    """What the trainer takes for each token's log-probability."""
    table, places = pair.sequence.table, np.arange(pair.length) + pair.start - 1 - shift
    column = table["actual" if pair.sequence.scores.raw_slope is None else "raw_before" if shift < 0 else "raw_after"]
    return np.where((places >= 0) & (places < len(table)), column[places.clip(0, len(table) - 1)], np.nan)
