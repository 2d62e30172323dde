"""What the optimizer receives must be the slope of all ranks' losses, times one factor for all weights."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.audit import ranks
from accuracy_kit.audit.gradients.errors import Errors, difference, size
from accuracy_kit.audit.gradients.passes import Boxes, Received, Sketches
from accuracy_kit.audit.gradients.reference import Reference, Slope
from accuracy_kit.audit.results import Fault, Outcome, judged
from accuracy_kit.audit.tape.entries import Operation, Use
from accuracy_kit.errors import listed
from accuracy_kit.reports.layout import count

_NAME = "gradients across ranks"
_FLOOR = 0.01
"""Gradients may travel in BF16."""


class Share(NamedTuple):
    """One rank's part of one backward pass."""

    reference: Reference
    narrow: Slope
    wide: Slope
    floor: float


class _Told(NamedTuple):
    narrow: list[Sketches]
    wide: list[Sketches]
    delivered: list[Sketches]
    after: list[Boxes]
    received: Boxes
    excused: set[str]
    is_faulty: bool


def outcome(shares: Sequence[Share], received: Received, excused: set[str], known: Collection[Any]) -> Outcome:
    """The `excused` weights have no slope to be held against. A fault that is `known` already would only show again."""
    if ranks.count() == 1:
        return Outcome(_NAME, "inapplicable", "there is one rank")
    shares = [share for share in shares if share.reference.backward.accumulates]
    passes = [share.reference.backward for share in shares]
    sides = [[share.narrow.weights for share in shares], [share.wide.weights for share in shares]]
    own = _Told(
        *sides,
        [dict(item.delivered) for item in passes],
        [item.after for item in passes],
        received.boxes,
        excused,
        bool(known),
    )
    everyone: list[_Told] = ranks.gathered(own)
    if any(told.is_faulty for told in everyone):
        return Outcome(_NAME, "inapplicable", "the gradients are wrong on one rank already")
    # Pipeline stages may each have a factor of their own, so a rank judges the weights that it computes on.
    names = {name for sketches in own.wide for name in sketches} & {
        name for told in everyone for name, _ in told.received
    }
    names -= {name for told in everyone for name in told.excused}
    if not names:
        return Outcome(_NAME, "inapplicable", "the optimizer receives no gradient from a backward pass of the step")
    floor = max(_FLOOR, *(4 * share.floor for share in shares))
    # A script may clear the gradients between two passes, as a GAN's does, or edit them after the last.
    ends = [(None, _whole(told.received for told in everyone))]
    if len({len(told.after) for told in everyone}) == 1:
        ends += [
            (end + 1, _whole((told.after[end] for told in everyone), must_agree=True))
            for end in reversed(range(len(passes)))
        ]
    fits = [
        _Fit(everyone, slice(start, end), real, names, floor)
        for end, real in ends[:2]
        for start in range(end or len(passes))
    ]
    if not fits[0].is_finite:
        return Outcome(_NAME, "unable", "the step's gradients are not finite. Choose another step with --step")
    if len(fits) > 2 and fits[0].errors.wrong:  # several optimizers each take some of the passes
        fits += [
            _Fit(everyone, slice(start, end), real, names & real.keys(), floor)
            for end, real in ends[2:]
            for start in range(end or 0)
        ]
    wrong = names.difference(*(fit.errors.right for fit in fits if fit.factor))
    best = max(fits, key=lambda fit: (bool(fit.factor), len(fit.errors.right)))
    faults = [best.fault(wrong, shares)] if wrong else best.lost_slope(shares)
    return judged(
        _NAME, f"{count(len(names), 'weight')} on {count(len(everyone), 'rank')}", best.errors.sensitivity, faults, []
    )


def _whole(ranks_boxes: Iterable[Boxes], must_agree: bool = False) -> Sketches:
    """Replicas count with their mean. If they differ as the optimizer gets them, the run's own check says so."""
    replicas = defaultdict(list)
    for boxes in ranks_boxes:
        for key, sketch in boxes.items():
            replicas[key].append(sketch)
    odd = {name for (name, _), sketches in replicas.items() if must_agree and np.ptp(sketches, axis=0).any()}
    return _summed({name: np.mean(sketches, 0)} for (name, _), sketches in replicas.items() if name not in odd)


def _summed(parts: Iterable[Sketches]) -> Sketches:
    total: dict[str, Any] = defaultdict(float)
    for part in parts:
        for name, sketch in part.items():
            total[name] += sketch
    return dict(total)


def _ties(everyone: list[_Told], real: Sketches) -> list[list[str]]:
    """Weights of different stages that get the very same gradient are one weight."""
    alike = defaultdict(list)
    for name, sketch in real.items():
        alike[sketch.tobytes()].append(name)
    held = [{name for sketches in told.wide for name in sketches} for told in everyone]
    return [
        names for names in alike.values() if len(names) > 1 and all(len(own.intersection(names)) < 2 for own in held)
    ]


def _factor(real: Sketches, slope: Sketches, names: Iterable[str]) -> float:
    """That of the middle weight, by size, so that neither a few odd ones nor those that are only rounding decide it."""
    usable = sorted(
        (name for name in names if name in real and size(slope.get(name, 0.0))), key=lambda name: -size(slope[name])
    )
    usable = [name for name in usable if size(slope[name]) > 1e-3 * size(slope[usable[0]])]
    factors = sorted(float(real[name] @ slope[name] / (slope[name] @ slope[name])) for name in usable)
    return factors[(len(factors) - 1) // 2] if factors else 0.0


class _Fit:
    def __init__(self, everyone: list[_Told], passes: slice, real: Sketches, names: set[str], floor: float) -> None:
        self._narrow, self._wide, self._delivered = (
            _summed(part for told in everyone for part in told[side][passes])
            for side in range(3)  # type: ignore[index,union-attr,misc]
        )
        for tie in _ties(everyone, real):
            for side in (self._narrow, self._wide):
                side |= dict.fromkeys(tie, sum(side.get(name, 0.0) for name in tie))
        self.is_finite = all(np.isfinite(sketch).all() for sketch in self._narrow.values())
        self._names, self.factor = names, _factor(real, self._wide, names)
        self._real = {name: sketch / (self.factor or 1) for name, sketch in real.items()}
        self.errors = Errors(self._real, self._narrow, self._wide, names, floor)

    def fault(self, wrong: set[str], shares: Sequence[Share]) -> Fault:
        name = max(wrong, key=lambda name: (size(self._wide.get(name, 0.0)), name))
        told = f"over all ranks, the gradient of {name} {difference(self._real.get(name), self._wide.get(name))}"
        told += ", by the measure of the other weights" if self.errors.right else ""
        told += f", and {count(len(wrong) - 1, 'other')} are wrong too" if len(wrong) > 1 else ""
        cause = "The gradients are reduced or scaled unevenly"
        if any(share.reference.has_unseen_exchange for share in shares):
            cause = "The loss passes a collective that has no backward. Use one of torch.distributed.nn"
        elif coupling := sorted({name for share in shares for name in share.reference.coupling}):
            cause = f"Suspect the backward of {listed(coupling)}, and how the gradients are reduced"
        return Fault("gradient-wrong", f"{told}. {cause}", name.rpartition(".")[0] or None)

    def lost_slope(self, shares: Sequence[Share]) -> list[Fault]:
        """If autograd does not see a collective, all gradients may be too small by one factor, which proportion hides."""
        if not any(share.reference.has_unseen_exchange for share in shares) or any(map(_is_multiplied, shares)):
            return []
        kept = _factor(self._delivered, self._wide, self._names)
        is_summed = math.isclose(self.factor, kept, rel_tol=0.05)  # the sum over ranks makes up for it
        if is_summed or math.isclose(kept, 1, rel_tol=0.05):
            return []
        told = f"the gradients are {kept:.3g} times the slope of the loss, since it passes a collective that has no backward"
        return [
            Fault(
                "gradient-wrong",
                f"{told}. Use a collective of torch.distributed.nn, or multiply by the number of ranks",
            )
        ]


def _is_multiplied(share: Share) -> bool:
    """Whether the script multiplies by the number of ranks after the collective, to make up for it."""
    entries = share.reference.entries
    exchange = (
        next(entry for entry in ranks.exchanges_in(entries) if entry.is_unseen)
        if share.reference.has_unseen_exchange
        else None
    )
    for entry in entries[entries.index(exchange) :] if exchange else ():
        if isinstance(entry, Operation) and entry.name in ("mul", "mul_") and entry.uses[0].value.shape.numel() == 1:
            other = entry.arguments[0][1]
            other = other.value.data if isinstance(other, Use) else other
            if (
                other is not None
                and exchange
                and float(other.sum() if hasattr(other, "sum") else other) == exchange.group.size()
            ):
                return True
    return False
