"""Where the logits themselves differ by more than rounding, find the input that the differing tokens have in common."""

import numpy as np

from accuracy_kit.rollouts.pairing import Pair, common_length
from accuracy_kit.rollouts.spans import Cause
from accuracy_kit.rollouts.tokens import Tokens

_IN_A_ROW, _SELDOM, _IN_A_TOKEN = 4, 8, 40
"""Multiples of the limit for the mean, which rounding stays below in any row, in nearly all tokens, and in each."""


class Gaps:
    def __init__(self, tokens: Tokens, gaps: np.ndarray, limit: float, has_experts: bool) -> None:
        """`gaps` are NaN where they cannot be judged."""
        self._tokens, self._sizes, self._limit, self._has_experts = tokens, np.abs(gaps), limit, has_experts
        self.is_judged = ~np.isnan(gaps)
        ours, theirs = tokens.trainer["route"], tokens.sampler["route"]
        is_alike = [pair.rollout.session.facts.get("choices") == pair.sequence.scores.choices for pair in tokens.pairs]
        self._has_route = self.is_judged & np.isfinite(ours + theirs) & tokens.by_row(is_alike)
        self.is_rerouted = self._has_route & (ours != theirs)

    def mean(self, chosen: np.ndarray | bool = True) -> float:
        sizes = self._sizes[self.is_judged & chosen]
        return float(sizes.mean()) if len(sizes) else 0.0

    def are_beyond(self, chosen: np.ndarray | bool = True) -> bool:
        """Rounding can tip a router, and then moves a few tokens far."""
        chosen = self.is_judged & chosen
        if not chosen.any():
            return False
        sizes, rows = self._sizes[chosen], self._tokens.row[chosen]
        if self._has_experts:
            return bool(np.quantile(sizes, 0.7) > self._limit * (1 + 4 / len(sizes) ** 0.5))
        counts = np.bincount(rows)
        by_row = np.bincount(rows, sizes) > self._limit * (_IN_A_ROW * counts + _IN_A_TOKEN)
        has_outliers = (sizes > _SELDOM * self._limit).sum() > 2 + len(sizes) / 1000
        return bool(sizes.sum() > self._limit * (len(sizes) + _IN_A_ROW) or by_row.any() or has_outliers)

    def _stand_out(self, group: np.ndarray) -> bool:
        """The other rows show what rounding really does here, which is a finer measure than its limit."""
        counts = [len(np.unique(self._tokens.row[self.is_judged & side])) for side in (group, ~group)]
        is_enough = min(counts) > 1 and min((self.is_judged & side).sum() for side in (group, ~group)) >= 24
        is_far = self.mean(group) > max(self._limit / 2, 5 * self.mean(~group))
        return bool(is_enough and is_far and not self._has_experts)

    def are_confined_to(self, rows: list[bool], needs_others: bool) -> bool:
        group = self._tokens.by_row(rows)
        if not (self.is_judged & ~group).any():
            return not needs_others and self.are_beyond(group)
        is_apart = self.are_beyond(group) and self.mean(~group) < self.mean(group) / 3
        return (is_apart or self._stand_out(group)) and not self.are_beyond(~group)

    def of_inputs(self, needs_others: bool) -> Cause | None:
        """With `needs_others`, only a cause that some rows lack, which then agree."""
        pairs = self._tokens.pairs
        for describe in (_context, _positions, _padding):
            causes = [describe(pair) for pair in pairs]
            if self.are_confined_to(list(map(bool, causes)), needs_others or describe is _padding):
                worst = np.bincount(self._tokens.row, np.nan_to_num(self._sizes), len(pairs))
                cause = causes[max((row for row, own in enumerate(causes) if own), key=worst.__getitem__)]
                assert cause
                return Cause(cause.sign, cause.facts | {"rows": sum(map(bool, causes)), "all": len(pairs)})
        return None

    def of_routing(self, spacing: float) -> Cause | None:
        """More tokens are sent elsewhere than rounding can tip, and they carry the gap."""
        choices = max(pair.sequence.scores.choices for pair in self._tokens.pairs)
        share, alike = self.is_rerouted.sum() / max(self._has_route.sum(), 1), self._has_route & ~self.is_rerouted
        is_many = self.is_rerouted.sum() > 3 and share > 0.03 + 32 * choices * spacing
        if is_many and self.mean(self.is_rerouted) > max(self._limit, 2 * self.mean(alike)):
            return Cause("routing", {"share": float(share)})
        return None


def _context(pair: Pair) -> Cause | None:
    theirs, ours, session = pair.rollout.prompt, pair.sequence.tokens[: pair.start], pair.rollout.session
    if not len(theirs) or session.facts.get("lacks_context") or np.array_equal(ours, theirs):
        return None
    shared = common_length(ours[::-1], theirs[::-1])
    if shared < min(len(ours), len(theirs)):
        return Cause("prompt", {"sampled": int(theirs[-shared - 1]), "trained": int(ours[-shared - 1])})
    side, longer = ("sampler", theirs) if len(theirs) > len(ours) else ("trainer", ours)
    extra = longer[: len(longer) - shared]
    if len(np.unique(extra)) > 1:
        return Cause("longer prompt", {"side": side, "tokens": len(extra)})
    if session.is_handed and side == "sampler":  # prompts may be handed in with their padding
        return None
    return Cause("padded prompt", {"side": side, "tokens": len(extra), "token": int(extra[0])})


def _positions(pair: Pair) -> Cause | None:
    """A model that is given none counts its columns."""
    told, theirs = pair.sequence.scores.text.positions, pair.rollout.draws["position"][: pair.length]
    if not pair.length or (told is None and np.isnan(theirs).all()):
        return None
    ours = pair.columns if told is None else told[pair.sequence.row, pair.columns]
    counted = np.arange(pair.length) + pair.start - 1 + pair.rollout.pads
    theirs = np.where(np.isnan(theirs), counted, theirs)
    if (ours == theirs).all():
        return None
    place = int((ours != theirs).argmax())
    return Cause("positions", {"sampler": int(theirs[place]), "trainer": int(ours[place])})


def _padding(pair: Pair) -> Cause | None:
    handed_padding = pair.rollout.session.is_handed and len(pair.rollout.prompt) > pair.start
    return Cause("left padding", {}) if pair.rollout.pads or pair.sequence.columns[0] or handed_padding else None
