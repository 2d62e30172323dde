"""What the optimizer receives must be the slope of all ranks' losses, times one factor for all weights."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.audit.gradients.errors import Errors, and_others, difference, size
from accuracy_kit.audit.gradients.passes import Boxes, Received, Sketches
from accuracy_kit.audit.gradients.reference import Reference, Slope
from accuracy_kit.audit.results import Fault, Outcome, judged
from accuracy_kit.audit.tape import ranks
from accuracy_kit.audit.tape.entries import Exchange, Operation, Use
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


class _Pass(NamedTuple):
    narrow: Sketches
    wide: Sketches
    delivered: Sketches
    after: Boxes


class _Told(NamedTuple):
    """What one rank tells the others."""

    passes: list[_Pass]
    received: Boxes
    excused: set[str]
    is_faulty: bool

    @property
    def held(self) -> set[str]:
        return {name for own in self.passes for name in own.wide}

    def renamed(self, names: Mapping[str, str]) -> "_Told":
        def of(sketches: Sketches) -> Sketches:
            return {names.get(name, name): sketch for name, sketch in sketches.items()}

        def of_boxes(boxes: Boxes) -> Boxes:
            return {(names.get(name, name), offset): sketch for (name, offset), sketch in boxes.items()}

        passes = [_Pass(of(own.narrow), of(own.wide), of(own.delivered), of_boxes(own.after)) for own in self.passes]
        return _Told(passes, of_boxes(self.received), {names.get(name, name) for name in self.excused}, self.is_faulty)


def outcome(shares: Sequence[Share], received: Received, excused: set[str], is_faulty: bool) -> Outcome:
    """The `excused` weights have no slope to be held against. A fault on one rank would only show again."""
    if ranks.count() == 1:
        return Outcome(_NAME, "inapplicable", "there is one rank")
    shares = [share for share in shares if share.reference.backward.accumulates]
    passes = [
        _Pass(narrow.weights, wide.weights, dict(reference.backward.delivered), reference.backward.after)
        for reference, narrow, wide, _ in shares
    ]
    everyone = ranks.gathered(_Told(passes, received.boxes, excused, is_faulty))
    # Ranks that get other gradients under one name hold weights of their own.
    apart, unequal = _apart(told.received for told in everyone), _apart(ranks.gathered(received.initial_weights))
    everyone = [told.renamed({name: f"{name}@rank{rank}" for name in apart}) for rank, told in enumerate(everyone)]
    is_coupled = any(ranks.gathered(any(share.reference.is_coupled for share in shares)))
    if any(told.is_faulty for told in everyone):
        return Outcome(_NAME, "inapplicable", "the gradients are wrong on one rank already")
    if not is_coupled and apart and apart >= {name for name, _ in received.boxes}:
        return Outcome(_NAME, "inapplicable", "the ranks' gradients are not reduced in this step")
    # Pipeline stages may each have a factor of their own, so a rank judges the weights that it computes on.
    final = _whole(told.received for told in everyone)
    names = (everyone[ranks.own()].held & final.keys()).difference(*(told.excused for told in everyone))
    if not names:
        return Outcome(_NAME, "inapplicable", "the optimizer receives no gradient from a backward pass of the step")
    floor = max(_FLOOR, *(4 * share.floor for share in shares))
    fits, wrong = [], set(names)
    for chosen, real in _accounts(everyone, final):
        fits.append(fit := _Fit(everyone, chosen, real, names & real.keys(), floor))
        if not fit.is_finite:
            return Outcome(_NAME, "unable", "the step's gradients are not finite. Choose another step with --step")
        if not (wrong := wrong - fit.errors.right if fit.factor else wrong):
            break
    best = max(fits, key=lambda fit: (bool(fit.factor), len(fit.errors.right)))
    faults = [best.fault(wrong, shares)] if wrong else best.lost_slope(shares)
    tried = f"{count(len(names), 'weight')} on {count(len(everyone), 'rank')}"
    found = judged(_NAME, tried, best.errors.sensitivity, faults, [])
    exchanges = (entry for share in shares for entry in ranks.exchanges_in(share.reference.entries))
    if any(not use.is_cut and len(use.value.shape) > 1 for entry in exchanges for use in entry.uses):
        found.shards = sorted(apart & unequal)
    return found


def _accounts(everyone: list[_Told], final: Sketches) -> Iterator[tuple[slice, Sketches]]:
    """Runs of passes, each with the gradients that may be their sum.

    A script may clear the gradients between two passes, as a GAN's does, or edit them after the last. Whether a pass
    is lost by mistake is for the run's own check to say.
    """
    counts = {len(told.passes) for told in everyone}
    yield from ((slice(start, None), final) for start in range(max(counts)))
    for end in range(max(counts), 0, -1) if len(counts) == 1 else ():
        after = _whole(told.passes[end - 1].after for told in everyone)
        # An edit that multiplies or divides by a count of ranks is a reduction, and must be right.
        usual = _factor(final, after, after)
        after = {name: own for name, own in after.items() if not _is_reduced(final.get(name), usual * own)}
        yield from ((slice(start, end), after) for start in range(end) if after)


def _is_reduced(later: Any, earlier: np.ndarray) -> bool:
    counts = [some for some in range(2, ranks.count() + 1) if ranks.count() % some == 0]
    factors = [*counts, *(1 / some for some in counts)] if later is not None else []
    return any(size(later - factor * earlier) < _FLOOR * size(later) for factor in factors)


def _apart(ranks_boxes: Iterable[Boxes]) -> set[str]:
    ranks_boxes = list(ranks_boxes)
    return {name for boxes in ranks_boxes for name, _ in boxes} - _whole(ranks_boxes).keys()


def _whole(ranks_boxes: Iterable[Boxes]) -> Sketches:
    """Replicas count once, and a weight whose replicas differ is left out."""
    replicas = defaultdict(list)
    for boxes in ranks_boxes:
        for key, sketch in boxes.items():
            replicas[key].append(sketch)
    odd = {
        name for (name, _), sketches in replicas.items() if size(np.ptp(sketches, axis=0)) > 1e-5 * size(sketches[0])
    }
    return _summed({name: sketches[0]} for (name, _), sketches in replicas.items() if name not in odd)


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
    held = [told.held for told in everyone]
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
        chosen = [own for told in everyone for own in told.passes[passes]]
        self._narrow, self._wide = _summed(own.narrow for own in chosen), _summed(own.wide for own in chosen)
        self._delivered = _summed(own.delivered for own in chosen)
        for tie in _ties(everyone, real):
            for side in (self._narrow, self._wide):
                side |= dict.fromkeys(tie, np.sum([side[name] for name in tie if name in side], axis=0))
        self.is_finite = all(np.isfinite(sketch).all() for sketch in self._narrow.values())
        self._names, self.factor = names, _factor(real, self._wide, names)
        self._real = {name: sketch / (self.factor or 1) for name, sketch in real.items()}
        self.errors = Errors(self._real, self._narrow, self._wide, names, floor)

    def fault(self, wrong: set[str], shares: Sequence[Share]) -> Fault:
        name = max(wrong, key=lambda name: (size(self._wide.get(name, 0.0)), name))
        told = f"over all ranks, the gradient of {name} {difference(self._real.get(name), self._wide.get(name))}"
        told += ", by the measure of the other weights" if self.errors.right else ""
        told += and_others(len(wrong) - 1)
        return Fault("gradient-wrong", f"{told}. {_cause(shares)}", name.rpartition(".")[0] or None)

    def lost_slope(self, shares: Sequence[Share]) -> list[Fault]:
        """If a collective's backward leaves out the other ranks, all gradients may be too small by one factor.

        The script makes up for that if it sums the gradients where others average, or multiplies its loss.
        """
        kept = _factor(self._delivered, self._wide, self._names)
        if not kept or math.isclose(kept, 1, rel_tol=0.05) or any(map(_is_multiplied, shares)):
            return []
        is_unseen, reduction = any(share.reference.has_unseen_exchange for share in shares), self.factor / kept
        if math.isclose(reduction * ranks.count(), 1, rel_tol=0.05) or (
            is_unseen and not math.isclose(reduction, 1, rel_tol=0.05)
        ):
            return [
                Fault("gradient-wrong", f"all gradients are {kept:.3g} times the slope of the loss. {_cause(shares)}")
            ]
        return []


def _cause(shares: Sequence[Share]) -> str:
    if any(share.reference.has_unseen_exchange for share in shares):
        return "The loss passes a collective that has no backward. Use one of torch.distributed.nn"
    if coupling := sorted({name for share in shares for name in share.reference.coupling}):
        return f"Suspect the backward of {listed(coupling)}, and how the gradients are reduced"
    return "The gradients are reduced or scaled unevenly"


def _is_multiplied(share: Share) -> bool:
    """Whether a number, such as the loss, is multiplied by the count of ranks after a collective."""
    ranks_so_far = 0
    for entry in share.reference.entries:
        if isinstance(entry, Exchange):
            ranks_so_far = entry.group.size()
        elif isinstance(entry, Operation) and entry.name in ("mul", "mul_"):
            factors = [item.value.data if isinstance(item, Use) else item for item in entry.arguments[0]]
            is_number = ranks_so_far > 1 and all(use.value.shape.numel() == 1 for use in entry.uses)
            if is_number and any(factor is not None and float(factor) == ranks_so_far for factor in factors):
                return True
    return False
