"""Why an update misses its formula. A cause is named only if it gives back every sample."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from accuracy_kit.checks.updates.formulas import Rule, due_by, fits, misses
from accuracy_kit.checks.updates.samples import Samples

CAUSES = {
    "unexplained": "",
    "held twice": "The optimizer holds it more than once",
    "strided": "It is not contiguous, and the result is not written back to it",
    "tail": "The end of the tensor is left as it was",
    "untouched": "It is left as it was",
    "moment unwritten": "The moment is used, but not written back",
    "count": "The bias is corrected as for another step than the {count:g} that is due",
    "count stands": "The step count does not advance",
    "uncorrected": "The moments' bias is not corrected",
    "half corrected": "The bias of only one moment is corrected",
    "swapped betas": "The betas are swapped",
    "eps": "Epsilon is added under the root",
    "other rate": "The learning rate is {used:g}, where its group has {asked:g}",
    "other decay": "The weight decay is {used:g}, where its group has {asked:g}",
    "coupled": "The weight decay is added to the gradient, as in Adam",
    "decoupled": "The weight decay is taken off the weight, as in AdamW",
    "decay twice": "The weight decay is applied twice",
    "decay unscaled": "The weight decay is not multiplied by the learning rate",
    "ascent": "The update has the opposite sign",
    "setting ignored": "The setting {setting} has no effect",
}
_NO_DESIGNS = ("held twice", "strided", "tail", "moment unwritten", "count", "count stands", "swapped betas")
_MOST_COUNTS = 64


class Cause(NamedTuple):
    sign: str
    facts: dict[str, Any]

    @property
    def kind(self) -> Literal["slip", "arguable", "unknown"]:
        """No algorithm makes a slip on purpose. What is arguable, some do, and then have a setting for it."""
        if self.sign == "unexplained":
            return "unknown"
        return "slip" if self.sign in (*_NO_DESIGNS, "decay twice") else "arguable"


def cause_of(samples: Samples, rules: Sequence[Rule], is_wrong: np.ndarray, earlier_rates: Sequence[float]) -> Cause:
    if (samples.copies[is_wrong] > 1).all():
        return Cause("held twice", {})
    if sign := _left_out(samples, rules, is_wrong):
        return Cause(sign, {})
    found = list(_formulas_followed(samples, rules, earlier_rates))
    # Half precision is too coarse to tell between several.
    if not found or (samples.unit > 2.0**-24 and len({cause.sign for cause in found}) > 1):
        return Cause("unexplained", {})
    return found[0]


def _left_out(samples: Samples, rules: Sequence[Rule], is_wrong: np.ndarray) -> str | None:
    """If all that is wrong is that some values stayed as they were."""
    stayed = {role: (after == samples.before[role])[is_wrong] for role, after in samples.after.items()}
    is_idle = np.all(list(stayed.values()), axis=0)
    if not samples.is_contiguous[is_wrong].any() and any(own.all() for own in stayed.values()):
        return "strided"
    for rule in rules:
        missed = {
            role: own[is_wrong] for role, own in misses(due_by(rule, samples), samples).items() if own[is_wrong].any()
        }
        if not missed or any((own & ~stayed[role]).any() for role, own in missed.items()):
            continue
        from_first_miss = np.logical_or.accumulate(np.any(list(missed.values()), axis=0), axis=1)
        if not is_idle.all() and is_idle[from_first_miss].all():
            return "tail" if not is_idle[is_idle.any(1) & from_first_miss.any(1)].all() else None
        if all(stayed[role].all() for role in missed):
            return "untouched" if "weight" in missed else "moment unwritten"
    return None


def _formulas_followed(samples: Samples, rules: Sequence[Rule], earlier_rates: Sequence[float]) -> Iterator[Cause]:
    """Each tensor may follow another variant of a mistake, as when the count advances with each of them."""
    followed: dict[str, np.ndarray] = {}
    for rule in rules:
        for cause, mistaken in _mistakes(samples, rule, earlier_rates):
            key = repr(cause)
            if key not in followed or not followed[key].all():
                followed[key] = fits(mistaken, samples) | followed.get(key, False)
                if followed[key].all():
                    yield cause
    for setting in ("maximize", "nesterov", "dampening"):
        if value := samples.settings.get(setting):
            samples.settings[setting] = 0.0
            is_ignored = any(fits(rule, samples).all() for rule in rules)
            samples.settings[setting] = value
            if is_ignored:
                yield Cause("setting ignored", {"setting": setting})


def _mistakes(samples: Samples, rule: Rule, earlier_rates: Sequence[float]) -> Iterator[tuple[Cause, Rule]]:
    def mistake(sign: str, facts: dict[str, Any] | None = None, **changes: Any) -> tuple[Cause, Rule]:
        return Cause(sign, facts or {}), replace(rule, **changes)

    if samples.formula != "sgd":
        yield mistake("uncorrected", corrects=(False, False))
        yield from (mistake("half corrected", corrects=(one, not one)) for one in (True, False))
        yield mistake("swapped betas", betas=rule.betas[::-1])
        yield from (mistake("eps", eps_place=place) for place in ("under the root", "under the raw root"))
        count, stands = np.asarray(rule.count), all((old == new).all() for old, new in samples.counters)
        others = [np.maximum(count - 1, 1), count + 1, np.ones(1), *(new for _, new in samples.counters)]
        for old, new in samples.counters:
            others += [old + more for more in range(1, min(int((new - old).max()), _MOST_COUNTS))]
        for other in others:
            is_stuck = stands and (other < count).all()
            yield mistake("count stands" if is_stuck else "count", {"count": float(count.max())}, count=other)
    rates = [*earlier_rates, *samples.elsewhere["lr"], samples.settings.get("initial_lr", rule.lr)]
    for rate in (rate for rate in dict.fromkeys(rates) if rate != rule.lr and rate):
        yield mistake("other rate", {"used": rate, "asked": rule.lr}, lr=rate)
    for decay in (decay for decay in dict.fromkeys([0.0, *samples.elsewhere["decay"]]) if decay != rule.decay):
        ways = dict.fromkeys([rule.way, "early" if samples.claim != "torch" else rule.way])
        yield from (mistake("other decay", {"used": decay, "asked": rule.decay}, decay=decay, way=way) for way in ways)
    if rule.decay:
        yield mistake("decoupled", way="early") if rule.way == "coupled" else mistake("coupled", way="coupled")
        yield from (mistake("decay twice", way=way) for way in ("twice", "both"))
        yield mistake("decay unscaled", way="unscaled")
    yield mistake("ascent", lr=-rule.lr, decay=rule.decay if rule.way == "coupled" else -rule.decay)
