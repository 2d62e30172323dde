"""Read a temperature off two sets of numbers: logits, and what became of them."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

GRID = 2.0 ** (np.arange(-7, 5) / 3)
"""A curve has a token's log-probability at each of these temperatures."""
LEADERS = 16
"""How many of a position's greatest logits are followed."""
_FINE = np.arange(20, 251) / 100


class Slope(NamedTuple):
    """Of log-probabilities against logits: the reciprocal of the temperature."""

    value: float
    error: float


def curves(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """For logits by row, and one token of each row."""
    scaled = logits.float()[:, None] / torch.tensor(GRID, dtype=torch.float32, device=logits.device)[:, None]
    return scaled.gather(2, tokens[:, None, None].expand(-1, len(GRID), 1))[..., 0] - scaled.logsumexp(2)


def leeway(logits: np.ndarray, slope: float, spacing: float) -> np.ndarray:
    """How far a format with this spacing at 1 can move each row's scaled logits and their softmax."""
    return max(spacing, 2e-6) * (2 + np.abs(np.nan_to_num(logits, neginf=0)).max(-1) * abs(slope))


def centred(values: np.ma.MaskedArray) -> np.ma.MaskedArray:
    return values - values.mean(-1, keepdims=True)


@np.errstate(all="ignore")
def slope_of(logits: np.ndarray, logs: np.ndarray, spacing: float) -> Slope | None:
    """A penalty moves some tokens and not others, so the median of all pairs says which ones to fit."""
    logits, logs = logits[:64], logs[:64]
    pairs = (logs[:, :, None] - logs[:, None]) / (logits[:, :, None] - logits[:, None])
    if not np.isfinite(pairs).any():
        return None
    rough = float(np.median(pairs[np.isfinite(pairs)]))
    rest = np.ma.masked_invalid(logs - rough * logits)
    off = np.ma.abs(rest - np.ma.median(rest, -1, keepdims=True))
    is_out = (off > 4 * leeway(logits, rough, spacing)[:, None]).filled(True)
    across, up = (centred(np.ma.array(side, mask=is_out)).compressed() for side in (logits, logs))
    if len(across) < 3 or not across.any():
        return Slope(rough, abs(rough) / 10)
    value = float(across @ up / (across @ across))
    error = float(np.sqrt(np.mean((up - value * across) ** 2) / (across @ across)))
    return Slope(as_chosen(value, 4 * error), error)


def as_chosen(slope: float, doubt: float) -> float:
    """That of a temperature with two decimals, if it may be one."""
    chosen = 1 / max(round(1 / slope, 2), 0.01) if slope > 0 else slope
    return chosen if abs(chosen - slope) <= doubt + 1e-6 else slope


def own_slopes(logits: np.ndarray, logs: np.ma.MaskedArray, spacing: float) -> np.ndarray:
    """For each row that is a straight line by itself. Otherwise NaN."""
    up = centred(logs)
    across = centred(np.ma.array(logits, mask=np.ma.getmaskarray(up)))
    slopes = ((across * up).sum(-1) / (across * across).sum(-1)).filled(np.nan)
    left = np.ma.abs(up - slopes[..., None] * across).max(-1).filled(np.inf)
    return np.where((left <= leeway(logits, 1, spacing) * np.fmax(slopes, 1)) & (up.count(-1) > 3), slopes, np.nan)


@cache
def _mixing() -> np.ndarray:
    """It takes a curve to every temperature with two decimals."""
    places = np.log2(_FINE) * 3 + 7
    starts = np.clip(np.floor(places).astype(int) - 1, 0, len(GRID) - 4)
    mixing = np.zeros((len(GRID), len(_FINE)))
    for node in range(4):  # a cubic through the nearest four
        factors = [(places - starts - other) / (node - other) for other in range(4) if other != node]
        mixing[starts + node, np.arange(len(_FINE))] = np.prod(factors, 0)
    return mixing


def likeliest_temperature(curve: np.ndarray, other: float) -> tuple[float, float]:
    """Given the sum of the drawn tokens' curves. Also the logarithm of its odds against another."""
    likelihoods = curve @ _mixing()
    return float(_FINE[likelihoods.argmax()]), float(likelihoods.max() - likelihoods[np.abs(_FINE - other).argmin()])


def closest_temperature(curve: np.ndarray, logprobs: np.ndarray) -> tuple[float, float]:
    """The one at which the curves come nearest to the log-probabilities, and the mean distance that is left."""
    left = np.abs(curve @ _mixing() - logprobs[:, None]).mean(0)
    return float(_FINE[left.argmin()]), float(left.min())
