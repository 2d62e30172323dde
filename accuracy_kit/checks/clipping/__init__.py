"""Did clipping and unscaling reach the gradients that the optimizer received, and with the right factors?"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from accuracy_kit.checks.base import Check, Finding, is_round, some
from accuracy_kit.checks.norms import NORM_TOLERANCE, norms_of
from accuracy_kit.compare.pairing import equal_digests, partners
from accuracy_kit.records.schema import Record
from accuracy_kit.records.steps import Step

_FACTOR_TOLERANCE = 0.02
_OFF, _WRONG, _SCALED = "clipping-off", "clipping-wrong", "clipped-before-unscaling"
_TWO_SCALES = "DeepSpeed multiplied step {step}'s losses by {applied:g}, but divided their gradients by {removed:g}. "


class Clipping(Check):
    codes = (_OFF, _WRONG, _SCALED, "loss-scale-wrong")
    watcher = f"{__name__}.watcher:ClipCalls"
    sentences = {
        "unscaled": "the gradient norm at step {step} is {norm:.6g}, above clip_grad = {threshold:g}, but the "
        "optimizer received the gradients unscaled",
        "some unscaled": "the gradients were to be scaled by {factor:.6g} at step {step}, and the optimizer received "
        "that of {weights:some} unscaled",
        "no gradient": "clipping was given no gradient at step {step}, as when it gets a used-up generator of "
        "parameters, or runs before the backward pass",
        "too early": "a backward pass came after the last clipping of step {step}, so the optimizer received "
        "gradients that were never clipped. Clip between the last backward pass and the update",
        "no norm": "gradient_clipping is {threshold:g}, but DeepSpeed took no norm of the gradients at step {step}",
        "none under ZeRO": "the script called torch's clipping at step {step}, which finds no gradient under ZeRO and "
        "does nothing. Only gradient_clipping in DeepSpeed's settings clips",
        "own under ZeRO": "the script called torch's clipping at step {step}. Under ZeRO that sees only this rank's "
        "own gradients, and the `grad` rows are taken after it. Set gradient_clipping in DeepSpeed's settings instead",
        "while scaled": "the gradients of step {step} were clipped to {threshold:g} while they carried the loss scale "
        "{scale:g}, so the threshold in effect is {in_effect:.3g}. Call scaler.unscale_(optimizer) before clipping",
        "divided later": "the gradients of step {step} were clipped to {threshold:.4g} and only then divided by "
        "{scale}, as by a loss scale, so the threshold in effect is {in_effect:.3g}. Unscale before clipping",
        _WRONG: "clipping to {threshold:.4g} takes the factor {factor:.6g} at step {step}, but the optimizer received "
        "the gradients times {share:.6g}",
        "loss-scale-wrong": _TWO_SCALES + "This release does not apply its loss scale in this set-up. Use a ZeRO stage "
        "above 0, or BF16",
        "note": _TWO_SCALES + "It raises its loss scale before it unscales, so this happens in every step that "
        "raises the scale",
    }

    _has_clipped_beside_zero = False

    def add(self, step: Step) -> Iterator[Finding]:
        for _, seen in step.on("clipping beside ZeRO"):
            if not self._has_clipped_beside_zero:
                self._has_clipped_beside_zero = True
                code = None if seen["has_gradients"] or seen["is_covered"] else _OFF
                yield Finding(code, step.number, "own under ZeRO" if seen["has_gradients"] else "none under ZeRO")
        for _, seen in step.on("clipping"):
            yield Finding(_SCALED if seen["sign"] == "while scaled" else _OFF, step.number, **seen)
        for _, scales in step.on("loss scale"):
            yield Finding(None if scales["applied"] == scales["due"] else "loss-scale-wrong", step.number, **scales)

    def read(self, window: Record) -> list[Finding]:
        return [*_unscaled(window), *_wrong_factor(window)]


def _unscaled(record: Record) -> Iterator[Finding]:
    threshold = record.metadata.clip_grad
    if not threshold:
        return
    before, after = (
        record.of_kind(kind, columns=("step", "name", "rank", "digest")) for kind in ("grad", "clipped_grad")
    )
    partner = partners(after, before, ("step", "name", "rank"))
    steps = after["step"].to_numpy()
    untouched = set(np.unique(steps)) - set(np.unique(steps[~equal_digests(after, before, partner)]))
    untouched -= set(record.skipped_steps.to_pylist())
    for row in record.of_kind("grad_norm").to_pylist():
        # Within 1% of the threshold, scaling may round back to the same BF16 gradients.
        if row["step"] in untouched and 1.01 * threshold < row["value"] < math.inf:
            yield Finding(_OFF, row["step"], "unscaled", norm=row["value"], threshold=threshold)
            return


def _wrong_factor(record: Record) -> Iterator[Finding]:
    """In the steps that were clipped by one norm, the gradients must be scaled by its factor."""
    norms, factors = (_single_values(record, kind) for kind in ("grad_norm", "clip_coef"))
    skipped = set(record.skipped_steps.to_pylist())
    factors = {step: factor for step, factor in factors.items() if 0 < factor < 0.95 and step not in skipped}
    if not factors:
        return
    columns = ("step", "name", "rank", "norm", "non_finite")
    before, after = (record.of_kind(kind, columns=columns) for kind in ("grad", "clipped_grad"))
    partner = partners(after, before, ("step", "name", "rank"))
    after = after.filter(partner >= 0)
    steps, old, new = after["step"].to_numpy(), norms_of(before)[partner[partner >= 0]], norms_of(after)
    is_of_all = "grad_norm" in record.metadata.capabilities.get("norms_of_all", ())
    for step in sorted(factors.keys() & norms.keys()):
        span = slice(*np.searchsorted(steps, [step, step + 1]))
        # Small tensors may underflow as they are scaled, and a script may drop a gradient on purpose.
        judged = np.flatnonzero((old[span] > 1e-3 * norms[step]) & (new[span] > 0)) + span.start
        shares = new[judged] / old[judged]
        if np.allclose(shares, factors[step], rtol=_FACTOR_TOLERANCE, atol=0):
            continue
        counts_all = is_of_all or math.isclose(np.linalg.norm(old[span]), norms[step], rel_tol=NORM_TOLERANCE)
        is_left = np.isclose(shares, 1, rtol=1e-6)
        if counts_all and np.linalg.norm(old[judged][is_left]) > 0.1 * norms[step] * (not is_of_all):
            names = list(dict.fromkeys(after["name"].take(judged[is_left]).to_pylist()))
            yield Finding(_OFF, step, "some unscaled", factor=factors[step], weights=some(names))
            return
        if is_of_all and np.allclose(shares, shares[0], rtol=_FACTOR_TOLERANCE, atol=0):
            yield from _scaled_again(step, norms[step], factors[step], float(np.median(shares)))
            return


def _scaled_again(step: int, norm: float, factor: float, share: float) -> Iterator[Finding]:
    threshold, rest = norm * factor, share / factor
    if is_round(threshold * rest, 1) and not is_round(threshold, 1):
        return  # the threshold was multiplied to make up for it
    if rest < 1 / 100 and math.isclose(math.log2(rest), round(math.log2(rest)), abs_tol=0.01):
        scale = 2 ** -round(math.log2(rest))
        yield Finding(_SCALED, step, "divided later", threshold=threshold, scale=scale, in_effect=threshold * rest)
    else:
        yield Finding(_WRONG, step, threshold=threshold, factor=factor, share=share)


def _single_values(record: Record, kind: str) -> dict[int, float]:
    """Of the steps in which all rows of the kind agree."""
    values = defaultdict(set)
    for row in record.of_kind(kind, columns=("step", "value")).to_pylist():
        values[row["step"]].add(row["value"])
    return {step: value for step, (value, *others) in values.items() if not others and value is not None}
