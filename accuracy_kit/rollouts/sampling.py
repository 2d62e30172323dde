"""Do sampler and trainer make the same distribution of the logits: by temperature, truncation and penalties?"""

import math
from collections.abc import Iterable

import numpy as np

from accuracy_kit.compare import log_probs
from accuracy_kit.rollouts.pairing import Pair
from accuracy_kit.rollouts.spans import Cause
from accuracy_kit.rollouts.temperatures import closest_temperature, likeliest_temperature
from accuracy_kit.rollouts.tokens import Tokens

_NEGLIGIBLE = 1e-3
_LEAST_CURVES = 8
_BEYOND_CHANCE = 16
_OF_A_CURVE = 0.01
"""How far a log-probability may be off when it is read between a curve's points."""


def split(tokens: Tokens, limit: float) -> tuple[Cause | None, np.ndarray]:
    """The cause, if there is one, and each token's gap without it, or NaN. `limit` is what rounding explains."""
    rest, causes = np.full(len(tokens.row), np.nan), []
    for chosen, judge in (
        (~tokens.is_handed & tokens.has_logits, _with_both_logits),
        (~tokens.is_handed & ~tokens.has_logits, _with_the_samplers_logits),
        (tokens.is_handed, _handed),
    ):
        if chosen.any():
            cause, gaps = judge(tokens, chosen, limit)
            rest[chosen] = gaps[chosen]
            causes.append(cause)
    return next(filter(None, causes), None), rest


def _temperatures(sampler: float, trainer: float) -> Cause:
    return Cause("temperature", {"sampler": float(f"{sampler:.3g}"), "trainer": float(f"{trainer:.3g}")})


def _with_both_logits(tokens: Tokens, chosen: np.ndarray, limit: float) -> tuple[Cause | None, np.ndarray]:
    if np.isfinite(tokens.sampler["slope"][chosen]).mean() > 0.1:
        return _with_many_temperatures(tokens, chosen), tokens.between_raws
    for pair in (tokens.pairs[row] for row in np.unique(tokens.row[chosen])):
        theirs, scores = pair.rollout.session.slope, pair.sequence.scores
        if theirs and scores.slope and pair.table["weight"].any():
            leeway = 0 if scores.raw_slope == theirs.value else 0.03 * theirs.value + 5 * theirs.error
            if abs(scores.slope - theirs.value) > leeway:
                return _temperatures(1 / theirs.value, 1 / scores.slope), tokens.between_raws
    own = tokens.trainer["actual"] - tokens.trainer["raw"]
    chosen = chosen & (tokens.trainer["weight"] != 0) & np.isfinite(own + tokens.processing + tokens.between_raws)
    if chosen.any() and not own[chosen].any():
        is_off = np.abs(tokens.processing[chosen]).mean() > _NEGLIGIBLE
        return _processing(tokens, chosen, False) if is_off else None, tokens.between_raws
    chosen &= tokens.is_fresh
    if chosen.sum() < _LEAST_CURVES:
        return None, tokens.between_raws
    ours, theirs = own[chosen], tokens.processing[chosen]
    doubt = 5 * np.std(ours - theirs) / math.sqrt(len(ours)) + _NEGLIGIBLE + limit / 4
    is_off = abs(ours.mean() - theirs.mean()) > max(abs(ours.mean()), abs(theirs.mean())) / 4 + doubt
    return _processing(tokens, chosen, abs(ours.mean()) > doubt) if is_off else None, tokens.between_raws


def _with_many_temperatures(tokens: Tokens, chosen: np.ndarray) -> Cause | None:
    """Each row or position may have its own."""
    theirs, ours = tokens.sampler["slope"][chosen], tokens.trainer["slope"][chosen]
    apart = np.abs(np.log(theirs / ours))
    if np.isfinite(apart).sum() < _LEAST_CURVES or np.nanmedian(apart) < 0.1:
        return None
    return _temperatures(1 / theirs[np.nanargmax(apart)], 1 / ours[np.nanargmax(apart)])


class Likelihood:
    """Where no draw is heard, the tokens themselves tell their temperature, given enough of them."""

    def __init__(self) -> None:
        self._sums: dict[float, np.ndarray] = {}

    def add(self, pairs: Iterable[Pair]) -> Cause | None:
        for pair in pairs:
            slope, curve = pair.sequence.scores.slope, pair.rollout.curve[: pair.length]
            if slope and pair.table["weight"].any() and np.isnan(pair.rollout.draws["drawn"]).all():
                self._sums[slope] = self._sums.get(slope, 0) + np.nansum(curve, 0)
        for slope, curve in self._sums.items():
            found, odds = likeliest_temperature(curve, 1 / slope)
            if odds > _BEYOND_CHANCE and abs(math.log(found * slope)) > 0.15:
                return Cause("likelihood", _temperatures(found, 1 / slope).facts)
        return None


def _with_the_samplers_logits(tokens: Tokens, chosen: np.ndarray, limit: float) -> tuple[Cause | None, np.ndarray]:
    plain = tokens.actual - tokens.sampler["raw"]
    mirrored = plain - tokens.processing
    chosen = chosen & tokens.is_fresh & np.isfinite(mirrored)
    if not chosen.any():
        return None, mirrored
    places: list[int] = np.flatnonzero(chosen).tolist()
    owners = [(place, tokens.pairs[tokens.row[place]].rollout, tokens.position[place]) for place in places]
    curved = [(place, rollout.curve[at]) for place, rollout, at in owners if at < len(rollout.curve)]
    slope = owners[0][1].session.slope
    found = _other_temperature(curved, tokens.actual, np.fmin(np.abs(plain), np.abs(mirrored)), limit)
    if found and slope and abs(found * slope.value - 1) > 0.015:
        return _temperatures(1 / slope.value, found), np.full(len(chosen), np.nan)
    added, seen = tokens.processing[chosen], plain[chosen]
    if np.abs(added).mean() > _NEGLIGIBLE:
        followed = added @ seen / (added @ added)  # 1 if the trainer does the same
        error = math.sqrt(np.mean((seen - followed * added) ** 2) / (added @ added))
        if abs(followed) < 0.5 and 1 - followed > 5 * error:
            return _processing(tokens, chosen, False), plain
        if abs(followed - 1) > 3 * error and np.abs(seen).mean() < np.abs(seen - added).mean():
            return None, plain
    return None, mirrored


def _handed(tokens: Tokens, chosen: np.ndarray, limit: float) -> tuple[Cause | None, np.ndarray]:
    gaps, unknown = tokens.actual - tokens.drawn, np.full(len(chosen), np.nan)
    chosen = chosen & tokens.is_fresh & np.isfinite(gaps)
    if not chosen.any() or np.abs(gaps[chosen]).mean() < _NEGLIGIBLE:
        return None, gaps
    curved, slope = [], None
    for row in np.unique(tokens.row[chosen]):
        pair, first = tokens.pairs[row], np.searchsorted(tokens.row, row)
        curves, slope = pair.sequence.scores.curves, pair.sequence.scores.slope or slope
        keys = enumerate(((pair.sequence.row, column) for column in pair.columns.tolist()), int(first))
        curved += [(place, curves[key]) for place, key in keys if key in curves and chosen[place]]
    found = _other_temperature(curved, tokens.drawn, np.abs(gaps), limit)
    if found and slope and abs(found * slope - 1) > 0.015:
        return _temperatures(found, 1 / slope), unknown
    sides = (tokens.as_rows(side, chosen) for side in (tokens.actual, tokens.drawn))
    for cause in log_probs.causes_of(next(sides), next(sides), ("the trainer", "the sampler"), limit):
        if cause.code != "positions":  # the batch itself shows more of those
            return Cause(cause.code if cause.code == "shifted" else "processed", {"told": cause.message}), unknown
    return None, gaps


def _other_temperature(
    curved: Iterable[tuple[int, np.ndarray]], logprobs: np.ndarray, gaps: np.ndarray, limit: float
) -> float | None:
    """One that takes the gap down to rounding, and by more than chance would."""
    known = {place: curve for place, curve in curved if np.isfinite(curve).all()}
    if len(known) < _LEAST_CURVES:
        return None
    places = list(known)
    found, left = closest_temperature(np.array(list(known.values())), logprobs[places])
    share = 0.3 if len(places) < 32 else 0.6
    return found if left < share * gaps[places].mean() and left <= limit + _OF_A_CURVE else None


def _processing(tokens: Tokens, chosen: np.ndarray, by_trainer_too: bool) -> Cause:
    draws, size = tokens.sampler[chosen], float(np.abs(tokens.processing[chosen]).mean())
    if by_trainer_too:
        return Cause(
            "truncated otherwise", {"size": size, "own": float((tokens.actual - tokens.trainer["raw"])[chosen].mean())}
        )
    vocabulary = tokens.pairs[tokens.row[chosen][0]].rollout.session.facts["vocabulary"]
    bars_a_few = draws["kept"].min() >= max(vocabulary - 4, 0.85 * vocabulary) and len(np.unique(draws["kept"])) < 3
    if bars_a_few or np.abs(tokens.processing[chosen])[draws["is_bent"]].sum() > size * len(draws) / 2:
        return Cause("penalty", {"size": size})
    counts, times = np.unique(draws["kept"], return_counts=True)
    if counts[0] == counts[times.argmax()] and times.max() > len(draws) / 2:  # ties keep more than k
        return Cause("top-k", {"size": size, "kept": int(counts[0])})
    is_capped = times[-1] > max(len(draws) / 5, 2)  # by a top-k before it
    lost = draws["lost"][draws["kept"] < counts[-1] + (not is_capped)]
    return Cause("top-p", {"size": size, "kept": math.floor((1 - float(lost.max())) * 100 + 1e-3) / 100})
