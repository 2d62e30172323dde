"""Name why two programs give other whole distributions, which show what each did to its logits."""

import math

import numpy as np
from numpy.ma import MaskedArray

from accuracy_kit.compare.log_probs import EXCLUDED, Cause, causes_of

_MOST_VALUES, _LEAST_STEPS = 1 << 23, 16
_MOST = 0.9
"""The share of positions that must show a rule. Ties and rounding bend it in the others."""


@np.errstate(all="ignore")
def causes_in(
    one: MaskedArray, other: MaskedArray, names: tuple[str, str], rounding: float, padding: np.ndarray | None
) -> list[Cause]:
    """Both are [rows, positions, vocabulary]."""
    rows = max(1, _MOST_VALUES // one[0].size)
    has_both = ~(np.ma.getmaskarray(one[:rows]) | np.ma.getmaskarray(other[:rows])).all(-1)
    ours, theirs = (side[:rows].filled(np.nan)[has_both] for side in (one, other))
    is_kept = (ours > EXCLUDED) & (theirs > EXCLUDED)
    factor, temperature = _temperature(ours, theirs, is_kept, names)
    rests = np.ma.array(ours - factor * theirs, mask=~is_kept)
    causes = [
        temperature,
        _truncation(ours, theirs, factor, names, rounding)
        or _truncation(theirs, ours, 1 / factor, names[::-1], rounding),
        _penalty(rests, np.nonzero(has_both)[0], names, rounding) if is_kept.any() else None,
    ]
    if any(causes):
        return [cause for cause in causes if cause]
    likeliest = (one + other).argmax(-1)[..., None]
    chosen = [np.ma.array(np.take_along_axis(side, likeliest, -1)[..., 0]) for side in (one, other)]
    return [it for it in causes_of(chosen[0], chosen[1], names, rounding, padding=padding) if it.code == "positions"]


def _temperature(
    ours: np.ndarray, theirs: np.ndarray, is_kept: np.ndarray, names: tuple[str, str]
) -> tuple[float, Cause | None]:
    """It scales the step from any token to any other. Medians leave out the few that a penalty has moved."""
    is_within = np.diff(is_kept.nonzero()[0]) == 0
    one, other = (np.diff(side[is_kept])[is_within] for side in (ours, theirs))
    if len(one) < _LEAST_STEPS:
        return 1.0, None
    # Chosen by both sides alike, so that noise on either gives no factor.
    sizes = np.abs(one + other)
    one, other = (side[sizes >= np.median(sizes)] for side in (one, other))
    factor = float(np.median(one / other))
    rest, gap = np.median(np.abs(one - factor * other)), np.median(np.abs(one - other))
    if not (factor > 0 and abs(factor - 1) > 0.02 and rest < 0.25 * gap and rest < 0.1 * np.median(np.abs(one))):
        return 1.0, None
    side, temperature = (names[1], factor) if factor < 1 else (names[0], 1 / factor)
    return factor, Cause(
        "temperature",
        f"{side} looks as if its logits were divided by a temperature of {temperature:.2g}, or the other's by "
        f"{1 / temperature:.2g}. That explains {1 - (rest / gap) ** 2:.0%} of the differences",
    )


def _truncation(
    cut: np.ndarray, whole: np.ndarray, factor: float, names: tuple[str, str], rounding: float
) -> Cause | None:
    """`factor` brings the whole side to the other's temperature."""
    is_dropped = (cut <= EXCLUDED) & (whole > EXCLUDED)
    if not (has_cut := is_dropped.any(1)).any():
        return None
    logits = np.where(whole > EXCLUDED, factor * whole, -np.inf)[has_cut]
    logits -= logits.max(1, keepdims=True)
    is_kept, total = cut[has_cut] > EXCLUDED, np.exp(logits).sum(1)
    least, next_best = np.where(is_kept, logits, 0).min(1), np.where(is_kept, -np.inf, logits).max(1)
    counts, mass = is_kept.sum(1), np.where(is_kept, np.exp(logits), 0).sum(1) / total
    if np.mean(next_best <= least + 10 * rounding) < _MOST:
        rule = "not only the least likely ones, as a ban or a grammar does"
    elif np.mean(counts == np.median(counts)) >= _MOST:
        rule = f"top-k with k = {np.median(counts):.0f}"
    elif (share := _common(mass - np.exp(least) / total, mass, rounding / 5)) is not None:
        rule = f"top-p with p = {share:.2g}"
    elif (floor := _common(next_best, least, rounding)) is not None:
        rule = f"min-p with p = {math.exp(floor):.2g}"
    else:
        rule = f"the least likely ones, leaving from {counts.min():,} to {counts.max():,}, as top-k with top-p does"
    return Cause(
        "truncation",
        f"{names[0]} rules out tokens that {names[1]} does not, in {has_cut.mean():.0%} of the positions: {rule}. What "
        f"is left holds {mass.mean():.0%} of the probability",
    )


def _common(lows: np.ndarray, highs: np.ndarray, slack: float) -> float | None:
    """A value that lies between the bounds in nearly all positions."""
    low, high = np.quantile(lows, _MOST), np.quantile(highs, 1 - _MOST)
    return float(low + high) / 2 if low <= high + slack else None


def _penalty(rests: MaskedArray, rows: np.ndarray, names: tuple[str, str], rounding: float) -> Cause | None:
    """A penalty lowers the tokens that have occurred and no others, so they stay lowered, and there are ever more."""
    rests = rests - np.ma.median(rests, axis=1)[:, None]
    noise = np.ma.median(abs(rests))
    is_moved = np.abs(rests.filled(0)) > max(10 * noise, 2 * rounding)
    if noise > 4 * rounding or is_moved.sum() < _LEAST_STEPS:
        return None
    lowered = np.mean(rests.data[is_moved] < 0)
    is_seen = ~np.ma.getmaskarray(rests)
    is_followed = (np.diff(rows) == 0)[:, None] & is_seen[:-1] & is_seen[1:]
    stays = is_moved[1:][is_moved[:-1] & is_followed].mean()
    changes = (is_moved[1:].astype(np.int8) - is_moved[:-1])[is_followed].sum()
    if not (max(lowered, 1 - lowered) >= 0.98 and stays >= 0.8 and changes >= is_followed.any(1).sum() / 5):
        return None
    side, other = names if lowered > 0.5 else names[::-1]
    return Cause(
        "penalty",
        f"{side} lowers {is_moved.sum(1).mean():.3g} tokens a position, by {abs(rests.data[is_moved]).mean():.2g} on "
        f"average, and agrees with {other} on the rest. They stay lowered and grow in number along a row, as with a "
        "repetition, presence or frequency penalty",
    )
