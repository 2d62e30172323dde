"""Does every labelled token weigh the same in its step, whichever micro-batch and rank it falls into?

Each term of the loss is held only against the same term of the other micro-batches. Unequal weights are a fault where
the division of the batch explains them: its parts have one total weight, and unequal numbers of tokens.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.checks.deliveries.sums import by_rank, misfit_of_the_sum
from accuracy_kit.records.steps import Merged, Step

_LEAST_RATIO = 1.05
_LARGEST_MEAN = 25.0
"""A mean cross-entropy stays below this, which is twice that of a blind guess among 250,000 classes."""
_APART = "a token of {heavy} weighs {ratio:.3g} times as much as one of {light} in the loss of step {step}"
_MEANS = _APART + ", since they have {few:,} and {many:,} labelled tokens and each takes its own mean"


class _Call(NamedTuple):
    """One term of one micro-batch's loss."""

    rank: int
    batch: int
    tokens: int
    positions: int
    weight: float
    """The greatest among its tokens."""
    least: float
    is_even: bool
    tolerance: float
    is_by_sequence: bool
    value: float | None
    """What a fused function returned, where `weight` is that of the whole call."""


_PARTS: list[tuple[Callable[[_Call], Hashable], str]] = [
    (attrgetter("rank"), "rank {0.rank}"),
    (attrgetter("batch"), "micro-batch {0.batch}"),
    (attrgetter("rank", "batch"), "micro-batch {0.batch} on rank {0.rank}"),
]


class TokenWeights(Check):
    codes = ("token-weights-differ",)
    watcher = f"{__name__}.watcher:Weights"
    sentences = {
        "means": _MEANS + ". Sum the tokens' losses, and divide by their count in the whole step, over all ranks",
        "changed later": _MEANS + ". That is right if the script makes up for it as it adds up the gradients",
        "by batch": _APART + ". That is right where samples or tasks have weights of their own",
        "by token": "the tokens of one micro-batch have unequal weights in the loss of step {step}. That is right for "
        "class weights, advantages, preferences or a mean for each sequence",
    }

    def __init__(self) -> None:
        self._seen: dict[Hashable, dict[str, Finding]] = defaultdict(dict)
        """By term, the first of each sign."""
        self._tokens = 0
        self.has_advantages = False
        """Whether a term raises some tokens' probabilities and lowers others'."""

    def add(self, step: Step) -> None:
        for (term, *_), calls in _calls_in(step).items():
            self.has_advantages |= min(call.least for call in calls) < 0 < max(call.weight for call in calls)
            calls = _per_token(calls)
            self._tokens += sum(call.tokens for call in calls)
            if finding := _judged(calls, step):
                self._seen[term].setdefault(finding.sign, finding)

    def account(self) -> dict[str, Any]:
        if not self._tokens:
            return {"tried": None, "unjudged": ["no loss was seen that has a term for each label"]}
        return {"tried": f"{self._tokens:,} labels", "sensitivity": round(_LEAST_RATIO - 1, 2), "unjudged": []}

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        """A term that has weights of its own in any step can look like a mean of means in another by chance."""
        unweighted = (seen for seen in self._seen.values() if seen.keys().isdisjoint(("by token", "by batch")))
        faults = [seen["means"] for seen in unweighted if "means" in seen]
        # A log-sum-exp with unequal weights is seldom a token's loss. It may be a z-loss.
        notes = [
            finding
            for term, seen in self._seen.items()
            for finding in seen.values()
            if not finding.code and "LogsumexpBackward0" not in str(term)
        ]
        yield from sorted(faults or notes, key=attrgetter("step"))[:1]


def _calls_in(step: Step) -> dict[tuple[Hashable, ...], list[_Call]]:
    """By term and update, and by rank where each trains a model of its own."""
    calls: dict[tuple[Hashable, ...], list[_Call]] = defaultdict(list)
    updates = Counter[int]()
    windows = list(step.on("token weights"))
    alone = {rank for rank, own in by_rank(step).items() if own.is_alone} if windows else set()
    for rank, window in windows:
        updates[rank] += 1
        for batch, (site, terms) in enumerate(window, 1):
            for order, term in enumerate(terms):
                key = (site, order, term["kind"], term["classes"]), updates[rank], rank if rank in alone else None
                if call := _call_of(term, rank, batch):
                    calls[key].append(call)
    return calls


def _call_of(term: Mapping[str, Any], rank: int, batch: int) -> _Call | None:
    tokens, least, most = map(float, Step.floats(term["values"]))
    if not tokens or not math.isfinite(least + most) or not (least or most):
        return None
    tolerance = min(max(2 * term["rounding"], 1e-4), 0.02)
    is_even = math.isclose(least, most, rel_tol=tolerance)
    value = Step.floats(term["loss"]).item() / most if "loss" in term else None
    return _Call(
        rank, batch, int(tokens), term["positions"], most, least, is_even, tolerance, term["is_by_sequence"], value
    )


def _per_token(calls: list[_Call]) -> list[_Call]:
    """A fused function does not say whether it returns a sum or a mean, so only what proves a mean counts.

    That is a value of a mean's size which does not grow with the tokens, and a weight that no count of them is in.
    """
    values = [call.value for call in calls if call.value is not None]
    if not values:
        return calls
    growth = _spread([call.tokens for call in calls])
    is_flat = min(values) > 0 and max(values) < _LARGEST_MEAN and _spread(values) < math.sqrt(growth)
    batches = Counter(call.rank for call in calls)
    is_plain = all(_is_a_scale(call.weight) or _is_a_scale(call.weight * batches[call.rank]) for call in calls)
    is_a_share_of_a_mean = all(call.weight * call.tokens > 1 for call in calls)
    if is_flat and is_plain and is_a_share_of_a_mean:
        return [call._replace(weight=call.weight / call.tokens) for call in calls]
    return []


def _is_a_scale(number: float) -> bool:
    """1, or another power of two as a loss scale is."""
    return number > 0.99 and abs(math.remainder(math.log2(number), 1)) < 0.01


def _spread(numbers: Sequence[float]) -> float:
    return max(map(abs, numbers)) / min(map(abs, numbers))


def _judged(calls: list[_Call], step: Step) -> Finding | None:
    if not all(call.is_even for call in calls) or len({call.weight > 0 for call in calls}) > 1:
        return Finding(None, step.number, "by token")
    if not calls or _spread([call.weight for call in calls]) < _LEAST_RATIO:
        return None
    ranks = defaultdict(list)
    for call in calls:
        ranks[call.rank].append(call)
    # Ranks may have unequal numbers of micro-batches, so that only each rank's own have one total.
    found = next(filter(None, map(_mean_of_means, [calls, *ranks.values()])), None)
    if not found or any(call.is_by_sequence for call in calls):
        facts = _facts_of([[call] for call in calls], _PARTS[2 if len(ranks) > 1 else 1][1])
        return Finding(None, step.number, "by batch", **facts)
    misfit = misfit_of_the_sum(step)
    if misfit is not None and misfit > min(max((found["ratio"] - 1) / 10, 0.015), 0.05):
        return Finding(None, step.number, "changed later", **found)
    return Finding("token-weights-differ", step.number, "means", **found)


def _mean_of_means(calls: list[_Call]) -> dict[str, Any] | None:
    """The facts, if the calls fall into parts that each have one weight for their tokens, and all the same total."""
    if _spread([call.weight for call in calls]) < _LEAST_RATIO:
        return None
    bound = 1 + max(call.tolerance for call in calls)
    for part_of, name in _PARTS:
        parts = defaultdict(list)
        for call in calls:
            parts[part_of(call)].append(call)
        if any(_spread([call.weight for call in part]) > bound for part in parts.values()):
            continue
        for count in (attrgetter("tokens"), attrgetter("positions")):  # a mean may count the padding too
            if _spread([sum(call.weight * count(call) for call in part) for part in parts.values()]) <= bound:
                return _facts_of(list(parts.values()), name)
    return None


def _facts_of(parts: list[list[_Call]], name: str) -> dict[str, Any]:
    heavy, light = (pick(parts, key=lambda part: abs(part[0].weight)) for pick in (max, min))
    return {
        "heavy": name.format(heavy[0]),
        "light": name.format(light[0]),
        "ratio": round(heavy[0].weight / light[0].weight, 3),
        "few": sum(call.tokens for call in heavy),
        "many": sum(call.tokens for call in light),
    }
