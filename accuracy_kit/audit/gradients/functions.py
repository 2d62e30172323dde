"""Each custom function's backward must be the derivative of its forward, on the inputs that it really had."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from accuracy_kit.audit.gradients import slopes
from accuracy_kit.audit.gradients.calls import Call, Calls, Traits
from accuracy_kit.audit.precision import gap, rounding_of, size_of
from accuracy_kit.audit.results import Fault, Outcome, judged
from accuracy_kit.audit.tape.copies import are_equal, is_readable
from accuracy_kit.audit.tape.entries import FunctionCall
from accuracy_kit.reports.layout import count, share

_BLURRED = 0.5
"""A test that would admit an error of this size has shown nothing."""
_MOST_SURROGATE = 5


class Verdict(NamedTuple):
    word: Literal["plain", "opened", "idle", "right", "deliberate", "wrong", "unable"]
    """A `plain` one only passes values and gradients on. One that is `opened` is left to the test of the whole step."""
    told: str = ""
    sensitivity: float = 0.0
    is_transparent: bool = False


class Functions:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._verdicts: dict[Any, list[Verdict]] = {}

    def opens(self, entry: FunctionCall) -> bool:
        """Whether a replay takes autograd's derivative of its operators. Otherwise it calls the function again."""
        traits, verdicts = self._calls.traits[entry.function], self._verdicts.get(entry.function)
        if traits.is_structural or not entry.uses:
            return True
        if not verdicts:
            return not entry.is_opaque
        return all(verdict.word in ("plain", "opened") or verdict.is_transparent for verdict in verdicts)

    def couples_ranks(self, entry: FunctionCall) -> bool:
        """FSDP's functions communicate too, and leave the gradients that pass through them alone."""
        traits, verdicts = self._calls.traits[entry.function], self._verdicts.get(entry.function, ())
        return traits.communicates and not (verdicts and all(verdict.word == "plain" for verdict in verdicts))

    def quantizes(self, entry: FunctionCall) -> bool:
        traits = self._calls.traits[entry.function]
        return traits.has_steps or any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in traits.dtypes)

    def samples(self, entry: FunctionCall) -> bool:
        return self._calls.traits[entry.function].samples

    def outcome(self) -> Outcome:
        found: dict[tuple[Any, str], tuple[Call, Verdict]] = {}
        for call in self._calls.kept[::-1]:
            if (call.function, "wrong") not in found:
                verdict = _judge(call, self._calls.traits[call.function])
                self._verdicts.setdefault(call.function, []).append(verdict)
                found.setdefault((call.function, verdict.word), (call, verdict))
        self._calls.kept.clear()

        def those(word: str) -> Iterator[tuple[Call, str]]:
            return (
                (call, f"{_named(call)} {verdict.told}") for call, verdict in found.values() if verdict.word == word
            )

        faults = [Fault("gradient-wrong", told, call.site.module) for call, told in those("wrong")]
        notes = [told for word in ("deliberate", "idle") for _, told in those(word)]
        tested = [
            verdict
            for verdicts in self._verdicts.values()
            for verdict in verdicts
            if verdict.word in ("right", "wrong")
        ]
        if not faults and (blurred := next(those("unable"), None)):
            return Outcome("functions", "unable", blurred[1], notes=notes)
        if not tested:
            return Outcome(
                "functions",
                "inapplicable",
                "no custom autograd function has a derivative of its own to test",
                notes=notes,
            )
        kinds = len({function for function, word in found if word in ("right", "wrong")})
        tried = f"{count(len(tested), 'call')} of {count(kinds, 'custom function')}"
        return judged("functions", tried, max(verdict.sensitivity for verdict in tested), faults, notes)


def _named(call: Call) -> str:
    module = f" in {call.site.module}" if call.site.module else ""
    return f"{call.function.__qualname__}{module}{f' ({call.site.line})' if call.site.line else ''}"


def _argument(call: Call, place: int) -> str:
    names = list(inspect.signature(call.function.forward).parameters.values())
    names = names if "setup_context" in vars(call.function) else names[1:]
    is_named = place < len(names) and names[place].kind != inspect.Parameter.VAR_POSITIONAL
    return f"`{names[place].name}`" if is_named and names[place].name != "kwargs" else f"argument {place}"


def _judge(call: Call, traits: Traits) -> Verdict:
    if call.is_identity and (not traits.computes or len(call.needs) == 1):
        if call.passes_gradients_on or not any(map(is_readable, call.upstream)):
            return Verdict("plain")
        if not traits.is_structural:
            return Verdict("deliberate", "passes its input on and sets the gradient itself, which is taken as meant")
    if traits.samples and not traits.is_structural:
        return Verdict("deliberate", "draws samples, so its gradient can only be right on average")
    gradients = [call.gradients[place] if place < len(call.gradients) else None for place in call.needs]
    upstream = [item for item in call.upstream if is_readable(item)]
    if traits.is_structural:
        return Verdict("opened")
    if not any(map(size_of, upstream)) or not all(item.isfinite().all() for item in upstream):
        return Verdict("idle", "was not tested there, since the gradient that reached it is zero or not finite")
    if not slopes.repeats(call, None):
        return Verdict("opened")
    dtypes = [*traits.dtypes, *(item.dtype for item in [*upstream, *call.arguments] if is_readable(item))]
    floor = min(max(2 * rounding_of(dtypes), 1e-4), 0.3)
    try:
        opened = slopes.through_operators(call)
    except (RuntimeError, NotImplementedError) as error:  # an operator in it has no derivative
        if isinstance(error, torch.OutOfMemoryError):
            raise
        opened = None
    verdicts = []
    for index, (place, gradient) in enumerate(zip(call.needs, gradients, strict=True)):
        exact = opened and (opened[0][index], opened[1][index])
        verdict = exact and _against_autograd(call, place, gradient, *exact, floor)
        verdicts.append(verdict or _against_differences(call, index, gradient, traits, floor, opened is None))
    order = ("right", "unable", "deliberate", "wrong")
    worst = max(verdicts, key=lambda verdict: (order.index(verdict.word), verdict.sensitivity))
    return worst._replace(is_transparent=all(verdict.is_transparent for verdict in verdicts))


def _against_autograd(call: Call, place: int, gradient: Any, narrow: Any, exact: Any, floor: float) -> Verdict | None:
    """None leaves the word to the differences, which rely on nothing but the forward."""
    size = size_of(exact)
    limit = 4 * gap(narrow, exact) + floor * size
    if gap(gradient, exact) <= limit:
        return Verdict("right", sensitivity=limit / size if limit < _BLURRED * size else 0.0, is_transparent=True)
    is_passed_on = is_readable(gradient) and any(
        is_readable(item) and are_equal(gradient, item) for item in call.upstream
    )
    if is_passed_on and exact is not None and gap(gradient * (exact != 0), exact) <= limit:
        return _straight_through(call, place)
    return None


def _straight_through(call: Call, place: int) -> Verdict:
    told = f"gives {_argument(call, place)} a gradient where its forward is flat, as a straight-through estimator does"
    return Verdict("deliberate", told)


def _against_differences(
    call: Call, index: int, gradient: Any, traits: Traits, floor: float, is_opaque: bool
) -> Verdict:
    place, is_flat, best = call.needs[index], False, None
    # A kernel may multiply in TF32.
    floor = max(floor, 4e-3 if is_opaque and not call.arguments[place].is_cpu else 1e-3 if is_opaque else 0)
    for wide in slopes.widths_for(call, is_opaque):
        measured = slopes.by_differences(call, place, wide, [gradient])
        if not np.isfinite([measured.slopes, measured.noise]).all():
            continue
        if not measured.slopes.any() and measured.claimed.any():
            is_flat = True
            continue
        error, limit = _compared(measured, floor)
        best = min(best or (np.inf, error, wide), (limit, error, wide), key=lambda trial: trial[0])
        if limit < 2 * floor:
            break
    if best and best[1] <= 1 and best[0] < _BLURRED:
        return Verdict("right", sensitivity=best[0])
    if traits.has_steps and slopes.is_rounded(call, place):
        # A learnt step size has a gradient that is scaled on purpose.
        is_large = is_readable(gradient) and gradient.ndim > 1 and min(gradient.shape[-2:]) > 1
        ratio = slopes.coarse_ratio(call, place, gradient) if is_large else 1.0
        if not 1 / _MOST_SURROGATE < ratio < _MOST_SURROGATE:
            told = f"gives {_argument(call, place)} {ratio:.2g} times its forward's slope, rounding apart"
            return Verdict("wrong", told, _BLURRED)
        return _straight_through(call, place)
    if is_flat:
        return _straight_through(call, place)
    if best is None:
        return Verdict("unable", f"gives no finite results when {_argument(call, place)} is moved a little")
    again, jittered = (slopes.own_gradients(call, is_jittered)[index] for is_jittered in (False, True))
    measured = slopes.by_differences(call, place, best[2], [gradient, again, jittered])
    error, limit = _compared(measured, floor)
    if error <= 1:
        is_rounding = gap(again, jittered) > _BLURRED * size_of(again) / 4  # its gradient is nothing but that
        if limit < _BLURRED or is_rounding:
            return Verdict("right", sensitivity=0.0 if is_rounding else limit)
        return Verdict("unable", f"is too rough in {_argument(call, place)} for its slope to be measured")
    return Verdict("wrong", _mismatch(call, place, measured, floor), limit)


def _compared(measured: slopes.Differences, floor: float, row: int = 0) -> tuple[float, float]:
    """The error as a multiple of its limit, and the better of the limits that hold along the gradient and at random."""
    claimed, errors, limits = measured.claimed, [0.0], []
    jitter = claimed[1] - claimed[2] if len(claimed) > 1 else 0 * claimed[0]
    for part in (slice(0, 1), slice(1, None)):
        if size := max(_typical(measured.slopes[part]), _typical(claimed[row][part])):
            # One difference says little about its noise, so that at random counts for all.
            noise = max(_typical(measured.noise[part]), _typical(measured.noise[1:]) * (part.start or 0.25))
            limit = floor * size + 4 * noise + 4 * _typical(jitter[part])
            errors.append(_typical((measured.slopes - claimed[row])[part]) / limit)
            limits.append(limit / size)
    return float(np.nan_to_num(max(errors), nan=np.inf)) if np.isfinite(claimed[row]).all() else np.inf, min(
        limits, default=0.0
    )


def _typical(numbers: np.ndarray) -> float:
    return float(np.sqrt(np.mean(numbers**2)))


def _mismatch(call: Call, place: int, measured: slopes.Differences, floor: float) -> str:
    true, claimed, name = measured.slopes, measured.claimed[0], _argument(call, place)
    if not claimed.any():
        told = f"gives {name} no gradient, although its result depends on it"
    elif not np.isfinite(claimed).all():
        told = f"gives {name} a gradient that is not finite, where its forward has a slope"
    elif (
        _compared(measured._replace(slopes=true * (factor := claimed @ claimed / (claimed @ true or np.inf))), floor)[0]
        <= 1
    ):
        told = f"gives {name} {factor:.3g} times the slope of its forward"
    else:
        off = _typical((claimed - true)[1:]) / (_typical(true[1:]) or _typical(claimed[1:]))
        told = f"gives {name} a gradient that is about {share(off)} off the slope of its forward"
    if _compared(measured, floor, row=1)[0] <= 1:
        told += ". Called again on copies it is right, so what it keeps for the backward pass was stale or overwritten"
    return told
