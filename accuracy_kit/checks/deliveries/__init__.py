"""Did the optimizer receive all that autograd delivered?

The ranks sample the same elements of each gradient that autograd delivers to a weight, and of the one that the
optimizer receives. A least-squares fit then gives each delivery's share in it. Averaging, unscaling and clipping change
all shares alike. A gradient that does not fit, as after added noise or a projection, proves nothing and is passed over.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.checks.base import SAMPLES, Check, Finding, some
from accuracy_kit.records.steps import Merged, Step

# Gradients may pass through BF16 on their way, whatever their dtype.
_ROUNDING = 2.0**-8
_WORST_FIT = 0.03
_LEAST_SAMPLES = 4
_UNEVEN = (
    "the backward passes of step {step} count with the shares {shares:shares} in the gradient that the optimizer got "
    "for {weights:some}"
)

_Key = tuple[str, int | None]
"""A weight's name, and the rank if each has its own."""
_Slot = tuple[int, int]
"""Which of the backward passes that reached a weight, and which delivery within it. Later ones are summed."""
_Pass = tuple[int, int]
"""A rank, and its count of backward passes."""
_EARLIER: _Slot = (-1, 0)
"""It stands for what the optimizer received in the step before."""


@dataclass
class _Samples:
    delivered: dict[_Slot, np.ndarray] = field(default_factory=lambda: defaultdict(lambda: np.zeros(SAMPLES)))
    passes: dict[int, set[_Pass]] = field(default_factory=lambda: defaultdict(set))
    received: np.ndarray = field(default_factory=lambda: np.full(SAMPLES, np.nan))


class _Share(NamedTuple):
    """Relative to the largest."""

    size: float
    doubt: float

    def is_clearly(self, size: float) -> bool:
        return abs(self.size - size) + self.doubt < 0.1 * (size or 1)

    def is_clearly_not(self, size: float) -> bool:
        return abs(self.size - size) > 0.2 + self.doubt


_Shares = dict[_Key, dict[_Slot, _Share]]


class Deliveries(Check):
    codes = ("gradient-lost", "gradient-not-cleared")
    watcher = f"{__name__}.watcher:Gradients"
    sentences = {
        "within a pass": "the optimizer got less than autograd delivered: in one backward pass of step {step}, "
        "{weights:some} was given several gradients, and they count with the shares {shares:shares}",
        "by the framework": "the optimizer got less than autograd delivered: " + _UNEVEN,
        "whole pass": "a whole backward pass was lost, as when zero_grad is called between micro-batches: " + _UNEVEN,
        "uneven": _UNEVEN,
        "uncleared": "the gradient of {weights:some} at step {step} is that of step {before} plus what autograd "
        "delivered: it was not set to zero between them",
    }

    def __init__(self) -> None:
        self._earlier: dict[_Key, np.ndarray] = {}
        self._seen: dict[str, list[Finding]] = defaultdict(list)

    def add(self, step: Step) -> None:
        samples, earlier = _gathered(step), self._earlier
        self._earlier = {key: own.received for key, own in samples.items()}
        shares = {key: found for key, own in samples.items() if (found := _shares(own, earlier.get(key)))}
        judged = {"within": _within_a_pass(shares, step), "uncleared": _uncleared(shares, step)}
        for topic, finding in (judged | {"between": _between_passes(shares, samples, step)}).items():
            if finding:
                self._seen[topic].append(finding)

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        """A script may discard a pass once, as a warm-up, so what it could have done on purpose must come again."""
        for topic, seen in self._seen.items():
            faults = [finding for finding in seen if finding.code]
            if faults and (topic == "within" or len(faults) > 1):
                yield faults[0]
            elif len(seen) > 1:
                yield Finding(None, seen[0].step, seen[0].sign, **seen[0].facts)


def _gathered(step: Step) -> dict[_Key, _Samples]:
    """Deliveries add up over the ranks. Of what was received, each holds a replica or a shard."""
    samples: dict[_Key, _Samples] = defaultdict(_Samples)
    for rank, entry in step.on("deliveries"):
        values, start = step.floats(entry["values"]), 0
        for name, is_own, places, delivery in entry["parts"]:
            own, part = samples[name, rank if is_own else None], values[start : start + len(places)]
            start += len(places)
            if delivery is None:
                own.received[places] = part
            else:
                order, use, number = delivery
                with np.errstate(invalid="ignore"):
                    own.delivered[order, use][places] += part
                own.passes[order].add((rank, number))
    return samples


@np.errstate(all="ignore")
def _shares(samples: _Samples, earlier: np.ndarray | None) -> dict[_Slot, _Share]:
    """The shares that the samples settle."""
    columns = dict(samples.delivered)
    if earlier is not None and columns and np.isfinite(earlier[np.isfinite(samples.received)]).all():
        columns[_EARLIER] = earlier
    if len(columns) < 2:
        return {}
    table = np.column_stack([*columns.values(), samples.received])
    table = table[np.isfinite(table).all(axis=1) & table.any(axis=1)]
    if len(table) < len(columns) + _LEAST_SAMPLES or not table[:, -1].any():
        return {}
    counts = np.count_nonzero(table[:, :-1], axis=0)
    slots = [slot for slot, count in zip(columns, counts, strict=True) if count]
    table, counts = table[:, np.append(counts > 0, True)], counts[counts > 0]
    # Rounding is relative, so large and small elements are to count alike.
    sizes = abs(table).max(axis=0)
    table = table / sizes
    table /= abs(table).max(axis=1, keepdims=True)
    given, received = table[:, :-1], table[:, -1]
    if not slots or np.linalg.matrix_rank(given) < len(slots):
        return {}
    inverse = np.linalg.pinv(given)
    fitted = inverse @ received
    misfit = np.linalg.norm(given @ fitted - received)
    if misfit > _WORST_FIT * np.linalg.norm(received):
        return {}
    noise = max(misfit / np.sqrt(len(table) - len(slots)), _ROUNDING * np.sqrt(np.mean(received**2)))
    shares, doubts = fitted / sizes[:-1], 6 * noise * np.linalg.norm(inverse, axis=1) / sizes[:-1]
    usable = [at for at, slot in enumerate(slots) if counts[at] >= _LEAST_SAMPLES]
    sure = [at for at in usable if slots[at] != _EARLIER and shares[at] > 10 * doubts[at]]
    if not sure:
        return {}
    top = max(sure, key=lambda at: shares[at])
    relative, doubts = shares / shares[top], doubts / shares[top]
    return {slots[at]: _Share(relative[at], doubts[at] + abs(relative[at]) * doubts[top]) for at in usable}


def _within_a_pass(shares: _Shares, step: Step) -> Finding | None:
    """No script decides between the deliveries of one backward pass."""
    uneven: dict[str, list[_Share]] = {}
    for (name, _), found in shares.items():
        for order in {order for order, _ in found}:
            uses = [share for slot, share in sorted(found.items()) if slot[0] == order]
            best = max(uses)
            if best.is_clearly_not(0) and any(use.is_clearly_not(best.size) for use in uses if best.doubt < 0.1):
                uneven.setdefault(name, uses)
    return Finding("gradient-lost", step.number, "within a pass", **_facts_of(uneven)) if uneven else None


def _between_passes(shares: _Shares, samples: dict[_Key, _Samples], step: Step) -> Finding | None:
    uneven: dict[str, list[_Share]] = {}
    dropped, kept = set[_Pass](), set[_Pass]()
    for key, found in shares.items():
        orders = sorted({order for order, _ in found if order >= 0})
        firsts = [max(share for slot, share in found.items() if slot[0] == order) for order in orders]
        if any(share.is_clearly_not(1) for share in firsts):
            uneven.setdefault(key[0], firsts)
        for order, share in zip(orders, firsts, strict=True):
            dropped |= samples[key].passes[order] if share.is_clearly(0) else set()
            kept |= samples[key].passes[order] if share.is_clearly_not(0) else set()
    if not uneven:
        return None
    facts, entries = _facts_of(uneven), [entry for _, entry in step.on("deliveries")]
    if all(entry["is_framework"] for entry in entries):
        return Finding("gradient-lost", step.number, "by the framework", **facts)
    if (dropped - kept) & _explained_in_full(samples, step) and all(map(_has_no_other_use, entries)):
        return Finding("gradient-lost", step.number, "whole pass", **facts)
    return Finding(None, step.number, "uneven", **facts) if dropped != kept and not dropped else None


def _explained_in_full(samples: dict[_Key, _Samples], step: Step) -> set[_Pass]:
    """The passes that reached only weights which were judged, and so served no other model, as in a GAN."""
    reached = {(rank, number): count for rank, entry in step.on("deliveries") for number, count in entry["reached"]}
    rivalled = (own for own in samples.values() if len(own.passes) > 1)
    counts = Counter(number for own in rivalled for passes in own.passes.values() for number in passes)
    return {number for number, count in counts.items() if count >= reached.get(number, 0)}


def _has_no_other_use(entry: dict) -> bool:
    """A discarded pass may have moved the weights, as in SAM, or the input, as in adversarial training."""
    return not entry["has_input_gradient"] and all(first == last for first, last in entry["weights"])


def _uncleared(shares: _Shares, step: Step) -> Finding | None:
    """Against deliveries that are averaged over the ranks, the old gradient counts once for each rank."""
    earlier = {name: found[_EARLIER] for (name, _), found in shares.items() if _EARLIER in found}
    names = [name for name, share in earlier.items() if share.is_clearly(1) or share.is_clearly(len(step.lines))]
    if not names:
        return None
    return Finding("gradient-not-cleared", step.number, "uncleared", weights=some(names), before=step.number - 1)


def _facts_of(uneven: dict[str, list[_Share]]) -> dict[str, Any]:
    shares = next(iter(uneven.values()))
    return {"weights": some(list(uneven)), "shares": [round(share.size, 2) + 0 for share in shares]}
