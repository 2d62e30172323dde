"""Name why two programs give the same tokens other log-probabilities, by the structure that each cause must have.

Most tests look at log-odds, log p - log(1 - p). There, other weights, dropout and rounding move a likely token as far
as an unlikely one, and a temperature is a straight line.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.ma import MaskedArray

from accuracy_kit.errors import listed

_LEAST_TOKENS, _LEAST_IN_ROW = 16, 4
_CERTAIN, EXCLUDED = -1e-4, -1e4
"""Above the first, rounding has left nothing of 1 - p. Below the second, a token was masked out."""
_BEYOND_CHANCE = 6.0
"""In standard errors."""
_APART, _ROWS_APART = 4.0, 8.0
"""The factors between differences that count as being of two sorts. Rows differ in how sensitive they are."""
_LARGEST_ENTROPY = math.log(1e6)


class Cause(NamedTuple):
    code: str
    message: str


@np.errstate(all="ignore")
def causes_of(
    one: MaskedArray, other: MaskedArray, names: tuple[str, str], rounding: float, *, padding: np.ndarray | None = None
) -> list[Cause]:
    """The causes that two arrays of the same chosen tokens, [rows, positions], show. Most gaps show none.

    `rounding` is the mean absolute gap that rounding can explain. `padding` is each row's count of padding tokens on
    the left, where the arrays' own masks do not show it.
    """
    one, other = (np.ma.masked_invalid(np.ma.masked_less(side.astype(np.float64), EXCLUDED)) for side in (one, other))
    if cause := shift_of(one, other, names):
        return [cause]
    if (rows := _rows_apart(one, other, rounding)) is None:
        return [cause] if (cause := _of_sampling(one, other, names, rounding)) else []
    agreeing, off = rows
    if cause := shift_of(one[off], other[off], names) or _of_sampling(one[off], other[off], names, rounding):
        return [Cause(cause.code, f"in {len(off):,} of {len(one):,} rows, {cause.message}")]
    return [cause] if (cause := _positions(one, other, agreeing, off, padding)) else []


def _gaps(one: MaskedArray, other: MaskedArray) -> np.ndarray:
    return np.abs(np.ma.masked_invalid(one - other).compressed())


@np.errstate(all="ignore")
def shift_of(one: MaskedArray, other: MaskedArray, names: tuple[str, str]) -> Cause | None:
    """The positions are the last axis."""
    as_given = _gaps(one, other)
    for word, ours, theirs in (("later", one[..., 1:], other[..., :-1]), ("earlier", one[..., :-1], other[..., 1:])):
        moved = _gaps(ours, theirs)
        # A few values may come near each other by chance.
        factor = _APART if len(moved) >= _LEAST_TOKENS else 100
        if min(len(moved), len(as_given)) >= 3 and factor * moved.mean() < as_given.mean():
            return Cause(
                "shifted",
                f"each value of {names[0]} comes one token {word} than in {names[1]}. Moved back, the mean difference "
                f"falls from {as_given.mean():.2g} to {moved.mean():.2g}. Position t's logits score token t + 1",
            )
    return None


def _log_odds(values: MaskedArray) -> MaskedArray:
    uncertain = np.ma.masked_greater(values, _CERTAIN)
    return uncertain - np.log(-np.expm1(uncertain.filled(-1)))


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[which]


def _standard_errors(correlation: float, count: int) -> float:
    return correlation * math.sqrt((count - 2) / max(1 - correlation**2, 1e-12))


def _of_sampling(one: MaskedArray, other: MaskedArray, names: tuple[str, str], rounding: float) -> Cause | None:
    has_both = ~np.ma.getmaskarray(one - other)
    if has_both.sum() < _LEAST_TOKENS:
        return None
    ours, theirs = one.data[has_both], other.data[has_both]
    orders = ((ours, theirs, names), (theirs, ours, names[::-1]))
    truncation = next(filter(None, (_truncation(*order, rounding) for order in orders)), None)
    temperature = next(filter(None, (_temperature(*order, rounding) for order in orders)), None)
    # Where only likely tokens were drawn, a temperature raises them all too, but not all alike.
    if truncation and temperature:
        return truncation if _is_level(ours, theirs, rounding) else None
    return truncation or temperature


def _is_level(one: np.ndarray, other: np.ndarray, rounding: float) -> bool:
    """Top-p keeps the same mass wherever many tokens share it, and so does top-k where all positions are alike."""
    gaps = np.abs(one - other)[np.maximum(one, other) < math.log(0.3)]
    return len(gaps) >= _LEAST_IN_ROW and bool(gaps.std() <= 0.2 * gaps.mean() + min(rounding, gaps.mean()) / 2)


def _truncation(cut: np.ndarray, whole: np.ndarray, names: tuple[str, str], rounding: float) -> Cause | None:
    """Renormalising adds -log(the mass kept) to every token that is left, whichever it is.

    So no token loses, and the gain does not grow with the token's probability. Between two distributions over the same
    tokens, on the other hand, what some tokens gain the others lose.
    """
    gains = cut - whole
    losses, dropped = np.maximum(-gains, 0), -np.expm1(-gains)
    is_one_sided = losses.mean() <= min(rounding / 2, gains.mean() / 10) and losses.max() <= 10 * rounding
    is_large = dropped.mean() > max(rounding, _BEYOND_CHANCE * dropped.std() / math.sqrt(len(gains)))
    # An unrelated model likes the other's samples less too, but by amounts that vary as much as the values do.
    is_of_the_position = gains.std() <= min(1, max(0.8 * whole.std(), gains.mean() / 10)) + rounding
    rises = _standard_errors(_correlation(gains, cut), len(gains)) > 3 and _correlation(gains, whole) > 0.3
    if not (is_one_sided and is_large and is_of_the_position) or rises:
        return None
    # A cut leaves a likely token's chief rivals whole, or none of them. A low temperature leaves a trace of each.
    has_rivals = (whole > math.log(0.3)) & (whole < _CERTAIN) & (cut < 0)
    if has_rivals.any() and np.median(np.expm1(cut[has_rivals]) / np.expm1(whole[has_rivals])) < 0.15:
        return None
    # More is cut off where the distribution is flat, and there the tokens are less likely.
    if not (_is_level(cut, whole, rounding) or _correlation(_ranks(gains), _ranks(whole)) < -0.4):
        return None
    return Cause(
        "truncation",
        f"{names[0]} is above {names[1]} in {(gains > 0).mean():.0%} of {len(gains):,} tokens, by {gains.mean():.2g} "
        f"on average, and below it by rounding at most. That is what top-k, top-p or min-p does if {names[0]} alone "
        f"renormalises over the tokens that are left, which hold {1 - dropped.mean():.0%} of the probability",
    )


def _temperature(cold: np.ndarray, hot: np.ndarray, names: tuple[str, str], rounding: float) -> Cause | None:
    """Logits times b add (b - 1) * (log-odds + H) to a token's log-odds, where H is an entropy of the other tokens.

    Noise on either side can only flatten the slope of one side against the other, so a slope above 1 is none.
    """
    is_uncertain = (hot <= 100 * _CERTAIN) & (cold < 0)
    if is_uncertain.sum() < _LEAST_TOKENS:
        return None
    odds, colder = (_log_odds(np.ma.array(np.minimum(side[is_uncertain], _CERTAIN))).data for side in (hot, cold))
    gains = colder - odds
    correlation = _correlation(gains, odds)
    # Values on a coarse grid can have a slope of their own.
    least = 0.4 if np.abs(cold - hot).mean() > rounding else 0.7
    slope = correlation * gains.std() / odds.std() if correlation else 0.0
    # A very low temperature draws only likely tokens, so H varies as much as their log-odds. It spares none of them.
    is_likely = odds > 1
    is_steep = slope > 0.5 and is_likely.sum() >= _LEAST_IN_ROW and bool((gains > slope)[is_likely].all())
    if correlation < math.sqrt(0.15 if is_steep else least):
        return None
    entropy = gains.mean() / slope - odds.mean()
    is_sure = _standard_errors(_correlation(_ranks(gains), _ranks(odds)), len(odds)) > _BEYOND_CHANCE
    likely_losses = np.maximum(hot - cold, 0)[hot > math.log(0.5)]
    keeps_the_likely = likely_losses.sum() <= rounding * len(likely_losses)
    if not (slope > 0.02 and is_sure and keeps_the_likely and 0 <= entropy <= _LARGEST_ENTROPY):
        return None
    # H is lower where tokens are likelier, which flattens the fitted line.
    factor = 1 + slope / correlation
    return Cause(
        "temperature",
        f"{names[0]} looks as if its logits were divided by a temperature of about {1 / factor:.2g}, or those of "
        f"{names[1]} by {factor:.2g}. That explains {correlation**2:.0%} of the differences in {len(odds):,} tokens",
    )


def _rows_apart(one: MaskedArray, other: MaskedArray, rounding: float) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows that agree to rounding and those that do not, if they are of two sorts with nothing between."""
    gaps, moves = abs(one - other), abs(_log_odds(one) - _log_odds(other))
    rows = np.flatnonzero(moves.count(1) >= _LEAST_IN_ROW)
    if len(rows) < 2:
        return None
    levels = np.ma.median(moves[rows], axis=1).filled(0)
    rows, levels = rows[np.argsort(levels)], np.sort(levels)
    means_below = np.cumsum(gaps[rows].sum(1).filled(0)) / np.cumsum(gaps[rows].count(1))
    steps = levels[1:] / np.maximum(levels[:-1], 1e-300)
    # Where rounding is about as large as its limit, the other rows must be off by that much more.
    is_rounding = means_below[:-1] <= rounding * np.clip(steps / _ROWS_APART, 1, 2)
    steps = np.where(is_rounding & (levels[1:] > rounding / 2), steps, 0)
    if steps.max() < _ROWS_APART:
        return None
    agreeing, off = np.split(rows, [steps.argmax() + 1])
    low, high = moves[agreeing].compressed(), moves[off].compressed()
    is_high = np.arange(len(low) + len(high)) >= len(low)
    surprise = _correlation(_ranks(np.concatenate([low, high])), is_high.astype(float)) * math.sqrt(len(is_high))
    return (np.sort(agreeing), np.sort(off)) if surprise > 4 and gaps[off].mean() > rounding else None


def _positions(
    one: MaskedArray, other: MaskedArray, agreeing: np.ndarray, off: np.ndarray, padding: np.ndarray | None
) -> Cause | None:
    """Positions that count the padding are right for a row that has none, and wrong from the start for the others."""
    gaps, moves = abs(one - other), abs(_log_odds(one) - _log_odds(other))
    is_early = np.cumsum(~np.ma.getmaskarray(moves[off]), 1) <= _LEAST_IN_ROW
    if np.ma.median(moves[off][is_early]) <= _APART * np.ma.median(moves[agreeing]):
        return None
    # An update on these very rows raises some and lowers others, and may leave those without advantage alone.
    signed = (one - other)[off]
    drifts = (signed.mean(1) / signed.std(1) * np.sqrt(signed.count(1))).filled(0)
    if min(drifts.max(), -drifts.min()) > 4:
        return None
    if padding is None:
        leading = np.ma.getmaskarray(gaps).argmin(1)
        padding = leading if np.ptp(leading[np.concatenate([agreeing, off])]) else None
    if padding is not None and padding[agreeing].max() >= padding[off].min():
        return None
    measured = (
        f"{len(agreeing):,} of {len(one):,} rows agree to {gaps[agreeing].mean():.2g}, and {len(off):,} are off from "
        f"their first token on, by {gaps[off].mean():.2g} on average (rows {listed([str(row) for row in off])})"
    )
    if padding is None:
        reading = (
            "Left padding does that if one side counts it in its positions or attends to it. Check that those rows"
        )
        return Cause("positions", f"{measured}. {reading} are the padded ones")
    reading = (
        "Those are the rows with more padding on the left, so one side counts it in its positions or attends to it"
    )
    return Cause("positions", f"{measured}. {reading}")
