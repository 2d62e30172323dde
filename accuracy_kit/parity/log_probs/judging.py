"""Compare the log-probabilities that two programs gave the same tokens."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.ma import MaskedArray

from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.log_probs import EXCLUDED, Cause, causes_of, shift_of
from accuracy_kit.compare.result import Finding
from accuracy_kit.errors import IncomparableError
from accuracy_kit.parity.log_probs import distributions
from accuracy_kit.parity.log_probs.reading import LogProbs
from accuracy_kit.parity.log_probs.tokens import at_the_end, other_tokens
from accuracy_kit.parity.taps import PRECISIONS, Precision, coarsest


class Limit(NamedTuple):
    mean: float
    largest: float


LIMITS: dict[Precision, Limit] = {
    "float64": Limit(1e-10, 1e-9),
    "float32": Limit(2e-4, 2e-3),
    "tf32": Limit(0.01, 0.2),
    "float16": Limit(0.01, 0.2),
    "bfloat16": Limit(0.06, 1.0),
}
_WORST, _NAMES = 5, ("the run", "the reference")


class Token(NamedTuple):
    place: list[int]
    token: int | None
    run: float
    reference: float


@dataclass(frozen=True)
class Agreement:
    run: LogProbs
    reference: LogProbs
    matched: int
    unmatched: int
    """Places for which only one side has a value."""
    largest: float
    mean: float
    kl: float
    """Of the run from the reference. It is an estimate, which assumes that the reference sampled the tokens."""
    worst: list[Token]
    findings: list[Finding]
    precision: Precision
    coverage: Coverage

    def is_within(self, precision: Precision) -> bool:
        return not self.findings and self.mean <= LIMITS[precision].mean and self.largest <= LIMITS[precision].largest

    @property
    def verdict(self) -> str:
        if not self.is_within(self.precision):
            return "diverged"
        return "within_noise" if self.largest else "identical"

    @property
    def explained_by(self) -> Precision | None:
        return next(filter(self.is_within, [name for name in PRECISIONS if name != "tf32"]), None)


@np.errstate(all="ignore")
def agreement(run: LogProbs, reference: LogProbs, precision: Precision) -> Agreement:
    """Raises IncomparableError when there can be no verdict."""
    precision = coarsest(precision, run.precision, reference.precision)
    if differing := other_tokens(run, reference, _NAMES):
        reference = differing.reference
    ours, theirs = _of_one_shape(run, reference)
    is_whole = run.is_distribution and reference.is_distribution
    # `gather` leaves a last axis of one element.
    axis = -2 if is_whole else max((at for at, size in enumerate(ours.shape) if size > 1), default=-1)
    coverage = Coverage()
    if not is_whole:
        ours, theirs = _without_padding(ours, theirs, axis, coverage)
    in_run, in_reference = ~np.ma.getmaskarray(ours), ~np.ma.getmaskarray(theirs)
    has_both = in_run & in_reference
    matched, unmatched = int(has_both.sum()), int((in_run != in_reference).sum())
    if not matched:
        raise IncomparableError(
            f"too few pairs: {run.path} and {reference.path} both have a value for {matched:,} tokens, and only one "
            f"has for {unmatched:,}. Save the same tokens on both sides, or give both a mask."
        )
    one, other = ours.data[has_both], theirs.data[has_both]
    gaps = np.where(one == other, 0, one - other)
    sizes = np.where(np.isnan(gaps), np.inf, np.abs(gaps))
    by_position = [np.ma.masked_less(side.swapaxes(axis, -1), EXCLUDED) for side in (ours, theirs)]
    if shift := shift_of(by_position[0], by_position[1], _NAMES):
        causes = [shift]
    else:
        if run.values.size != reference.values.size:
            raise _other_shapes(run, reference)
        _require_same_tokens(run, reference)
        causes = _causes(ours, theirs, axis, (run, reference), LIMITS[precision]) if sizes.any() else []
    if differing:
        causes, unmatched = [differing.cause, *causes], differing.unmatched
    findings = [Finding(cause.code, cause.message, 0) for cause in causes]
    weights = np.exp(other) if is_whole else np.ones_like(other)
    kl = np.nansum(np.where(weights > 0, weights * (np.expm1(gaps) - gaps), 0)) / weights.sum()
    known = (side.tokens for side in (run, reference) if side.tokens is not None and side.tokens.size == ours.size)
    places, tokens = np.argwhere(has_both), next((ids.reshape(ours.shape) for ids in known), None)
    worst = [
        Token(places[at].tolist(), None if tokens is None else int(tokens[tuple(places[at])]), one[at], other[at])
        for at in np.argsort(-sizes, kind="stable")[:_WORST]
        if sizes[at]
    ]
    facts = float(sizes.max()), float(sizes.mean()), float(kl) if np.isfinite(sizes).all() else math.inf
    for side, in_other in () if differing else ((run, in_reference), (reference, in_run)):
        if len(lacking := np.argwhere(in_other & ~has_both)):
            coverage.doubt(
                f"{side.path} lacks {len(lacking):,} values that the other has, the first at {lacking[0].tolist()}",
                "Save the same tokens on both sides, or give both a `mask` that hides these",
            )
    result = Agreement(run, reference, matched, unmatched, *facts, worst, findings, precision, coverage)
    if result.verdict != "diverged":
        coverage.require_proof(matched=matched, unmatched=unmatched)
    return result


def _of_one_shape(run: LogProbs, reference: LogProbs) -> tuple[MaskedArray, MaskedArray]:
    """A side that has one more token in each row may have kept the first one's place, which is a shift."""
    ours, theirs = run.values, reference.values
    if ours.squeeze().shape == theirs.squeeze().shape:
        return ours, theirs.reshape(ours.shape)
    if ours.shape[:-1] != theirs.shape[:-1] or abs(ours.shape[-1] - theirs.shape[-1]) != 1:
        raise _other_shapes(run, reference)
    length = min(ours.shape[-1], theirs.shape[-1])
    return ours[..., :length], theirs[..., :length]


def _without_padding(
    ours: MaskedArray, theirs: MaskedArray, axis: int, coverage: Coverage
) -> tuple[MaskedArray, MaskedArray]:
    """Zeros at the ends of a row, where the other side has none or zeros too, would dilute the mean."""
    is_empty = (ours.filled(0) == 0) & (theirs.filled(0) == 0)
    leading, trailing = (np.logical_and.accumulate(side, axis) for side in (is_empty, np.flip(is_empty, axis)))
    is_padding = leading | np.flip(trailing, axis)
    counts = (int((is_padding & ~np.ma.getmaskarray(side)).sum()) for side in (ours, theirs))
    coverage.omit(Ground.incidental, "zeros that pad a row", *counts)
    return np.ma.masked_where(is_padding, ours), np.ma.masked_where(is_padding, theirs)


def _other_shapes(run: LogProbs, reference: LogProbs) -> IncomparableError:
    return IncomparableError(
        f"{run.path} has the shape {list(run.values.shape)}, and {reference.path} has {list(reference.values.shape)}. "
        "Save the same tokens on both sides, in the same arrangement."
    )


def _require_same_tokens(run: LogProbs, reference: LogProbs) -> None:
    if run.tokens is None or reference.tokens is None or run.tokens.size != reference.tokens.size:
        return
    counted = ~(np.ma.getmaskarray(run.values).ravel() | np.ma.getmaskarray(reference.values).ravel())
    counted &= (run.tokens.ravel() >= 0) & (reference.tokens.ravel() >= 0)  # labels hide a token as -100
    if other := int(((run.tokens.ravel() != reference.tokens.ravel()) & counted).sum()):
        raise IncomparableError(
            f"{run.path} and {reference.path} differ in {other:,} of their tokens. Score the same tokens on both sides."
        )


def _by_row(values: Any, axis: int) -> Any:
    return values.swapaxes(axis, -1).reshape(-1, values.shape[axis])


def _causes(
    ours: MaskedArray, theirs: MaskedArray, axis: int, sides: tuple[LogProbs, LogProbs], limit: Limit
) -> list[Cause]:
    padding = next((it.padding for it in sides if it.padding is not None), None)
    # A side that was cut and not renormalised is no distribution, but the other is.
    is_whole = any(it.is_distribution for it in sides) and ours.ndim > 1
    if is_whole:
        one, other = (side.reshape(-1, *side.shape[-2:]) for side in (ours, theirs))
    else:
        one, other = _by_row(ours, axis), _by_row(theirs, axis)
    padding = padding if padding is not None and len(padding) == len(one) else None
    if is_whole:
        return distributions.causes_in(one, other, _NAMES, limit.mean, padding)
    ids = next((it.tokens for it in sides if it.tokens is not None and it.tokens.size == ours.size), None)
    if ids is not None and (cause := at_the_end(one, other, _by_row(ids.reshape(ours.shape), axis), limit.largest)):
        return [cause]
    return causes_of(one, other, _NAMES, limit.mean, padding=padding)
