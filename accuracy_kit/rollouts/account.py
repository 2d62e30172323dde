"""Split one update's gap between sampler and trainer into its causes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accuracy_kit.rollouts import engines, sampling, spans
from accuracy_kit.rollouts.contexts import Gaps
from accuracy_kit.rollouts.engines import Standing
from accuracy_kit.rollouts.pairing import Pair
from accuracy_kit.rollouts.pool import Session
from accuracy_kit.rollouts.spans import Cause
from accuracy_kit.rollouts.tokens import Tokens

_FINEST = 2.0**-15
"""FP32 counts as this coarse, since long sums and the angles of far positions lose more than one rounding."""
_OF_BF16 = 2.0**-7
_USUAL_LOGIT, _UNMEASURED = 20.0, 30.0
_AS_IT_AGES = 3
_WORST = 5


@dataclass
class Rounding:
    """What is known of the model's response to rounding."""

    sensitivity: float | None = None
    is_current: bool = False
    is_doubted: bool = False
    """Whether it should be measured again."""
    spacing: float = 0.0
    """Of the trainer's narrowest format."""
    engine_is_as_fine: bool = False
    """An engine of an unknown format is taken for BF16, until it has agreed as closely as one of the trainer's."""
    agreed_at: int | None = None
    """The last step at which the gap was rounding."""


class Account:
    def __init__(
        self, pairs: Sequence[Pair], standings: Mapping[Session, Standing], rounding: Rounding, step: int
    ) -> None:
        self._standings, self._rounding, self._step = standings, rounding, step
        self.shift = spans.shift_in(pairs)
        self._pairs = pairs
        self._tokens = Tokens(pairs, {session: own.is_fresh for session, own in standings.items()}, self.shift or 0)
        self.causes = [standing.stale for standing in standings.values() if standing.stale][:1]
        self._parts = np.full(len(self._tokens.row), "unexplained")
        self._is_guessed = any(not session.facts["spacing"] for session in standings) and not rounding.engine_is_as_fine
        found = (standing.found.spacing for standing in standings.values() if standing.found)
        self._own_spacing = max(rounding.spacing, _FINEST, *found, *(session.facts["spacing"] for session in standings))
        self._spacing = max(self._own_spacing, _OF_BF16 * self._is_guessed)
        self.limit = self._limit()

    def _limit(self) -> float:
        tokens, measured = self._tokens, self._rounding.sensitivity
        sizes = np.fmax(tokens.sampler["size"], tokens.trainer["size"])
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        # The measurement lacks the rounding of the logits themselves.
        of_logits = math.sqrt(np.mean(sizes**2)) if len(sizes) else _USUAL_LOGIT
        # One rounding moves a value by a fifth of its format's spacing on average, so this is five times the usual.
        return self._spacing * math.hypot(_UNMEASURED if measured is None else measured, of_logits * 0.7)

    def evidence(self, has_experts: bool) -> dict[str, Any]:
        tokens = self._tokens
        if self.shift:
            self.causes.append(Cause("own token" if self.shift < 0 else "token after next", {}))
        elif self.shift == 0:
            fresh = [pair for pair in self._pairs if self._standings[pair.rollout.session].is_fresh]
            self.causes += spans.faults_in(self._pairs, fresh)
        cause, rest = sampling.split(tokens, self.limit) if not self.shift else (None, tokens.between_raws)
        if cause:
            self.causes.append(cause)
        dropping = [
            pair.sequence.scores.has_dropout or pair.rollout.session.facts.get("has_dropout") for pair in self._pairs
        ]
        has_dropout = tokens.by_row(list(map(bool, dropping)))
        gaps = Gaps(tokens, np.where(tokens.is_fresh, rest, np.nan), self._aged_limit(), has_experts)
        verdict = self._judge(gaps, bool(has_dropout.any()))
        found = (standing.found for standing in self._standings.values() if standing.found)
        if verdict in ("dropout", "not judged") and (names := next((own.contradicted for own in found), None)):
            self.causes.append(Cause("contradicted", {"names": names}))
        self._parts[~tokens.is_fresh] = "weights"
        other = "tokens" if self.shift or (cause and cause.sign == "shifted") else "sampling" if cause else None
        return {"gap": verdict, "rounding": self.limit, "is_guessed": self._is_guessed, **self._figures(rest, other)}

    def _aged_limit(self) -> float:
        rounding = self._rounding
        return self.limit * (1 if rounding.is_current or rounding.sensitivity is None else _AS_IT_AGES)

    def _judge(self, gaps: Gaps, has_dropout: bool) -> str:
        rounding, parts = self._rounding, self._parts
        if not gaps.is_judged.any():
            return "not judged"
        rounding.is_doubted = gaps.mean() > self.limit and not has_dropout
        routing = None if has_dropout else gaps.of_routing(self._spacing)
        confined = None if has_dropout else gaps.of_inputs(needs_others=True)
        if not (gaps.are_beyond() or routing or confined):
            parts[:], parts[gaps.is_rerouted] = "rounding", "routing"
            is_telling = gaps.is_judged.sum() >= 16 and rounding.agreed_at is None
            rounding.engine_is_as_fine |= bool(
                is_telling and gaps.mean() < self.limit * self._own_spacing / self._spacing
            )
            rounding.agreed_at = self._step
            return "rounding" if gaps.mean() else "identical"
        if has_dropout:
            parts[:] = "dropout"
            return "dropout"
        standings = list(self._standings.values())
        is_unknown = any(own.step is None and own.is_fresh for own in standings)
        drift = Cause("drift", {"since": rounding.agreed_at}) if is_unknown and rounding.agreed_at is not None else None
        for part, cause in (
            ("tokens", confined),
            ("weights", engines.suspects(standings)),
            ("weights", drift),
            ("tokens", gaps.of_inputs(needs_others=False)),
            ("routing", routing),
            ("unexplained", Cause("unexplained", {})),
        ):
            if cause:
                parts[:] = part
                self.causes.append(Cause(cause.sign, cause.facts | {"gap": gaps.mean(), "rounding": self.limit}))
                break
        return "beyond rounding"

    def _figures(self, rest: np.ndarray, other: str | None) -> dict[str, Any]:
        """Each token's gap is divided between what remains at equal sampling, and the `other` cause."""
        tokens = self._tokens
        gaps = tokens.actual - tokens.drawn
        sizes = np.abs(np.where(np.isfinite(gaps), gaps, np.nan if other else rest))
        known = np.flatnonzero(np.isfinite(sizes))
        own = np.minimum(np.abs(np.nan_to_num(rest)), sizes) if other else sizes
        parts = np.where(np.isnan(rest) & tokens.is_fresh & (not other), "unexplained", self._parts)
        shares = {str(part): float(own[known][parts[known] == part].sum()) for part in np.unique(parts[known])}
        if other:
            shares[other] = shares.get(other, 0.0) + float((sizes - own)[known].sum())
        buckets = _bucket_of(tokens.position[known])
        worst = [
            at for at in known[np.argsort(-sizes[known], kind="stable")[:_WORST]] if sizes[at] and np.isfinite(gaps[at])
        ]
        return {
            "tokens": len(known),
            "largest": float(sizes[known].max(initial=0)),
            "shares": shares,
            "positions": [
                [int(start), len(found := sizes[known][buckets == start]), float(found.sum()), float(found.max())]
                for start in np.unique(buckets)
            ],
            "worst": [
                {
                    "sample": tokens.pairs[tokens.row[at]].sequence.sample,
                    "position": int(tokens.position[at]),
                    "token": int(tokens.sampler["token"][at]),
                    "sampler": float(tokens.drawn[at]),
                    "trainer": float(tokens.actual[at]),
                }
                for at in worst
            ],
        }


def _bucket_of(positions: np.ndarray) -> np.ndarray:
    """The first position of each one's bucket. There are eight to each doubling."""
    widths = 2 ** np.maximum(np.log2(np.maximum(positions, 1)).astype(int) - 3, 0)
    return positions // widths * widths
