"""Each update against its optimizer's formula in FP64, and updates that half precision rounds away."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from accuracy_kit.checks.base import Check, Finding, some
from accuracy_kit.checks.updates.causes import CAUSES, Cause, cause_of
from accuracy_kit.checks.updates.formulas import Due, Rule, due_by, fits, misses, rules_for
from accuracy_kit.checks.updates.lost import Losses
from accuracy_kit.checks.updates.samples import STATE, TOPIC, UNJUDGED, Samples
from accuracy_kit.errors import listed
from accuracy_kit.records.steps import Merged, Step

_FORMULAS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
_MISSED = (
    "in step {step}, {optimizer} does not update {weights:some} as {formula} does: an element of {what} changes by "
    "{found:.4g}, where {due:.4g} is due"
)
_LOST = (
    "{weights:some} is in {dtype}, which rounds its updates away: they would count from a learning rate of about "
    "{needed_lr:.2g}, and it reaches {lr:.2g}. "
)
_REASONS = {
    "other": "{} is none of SGD, Adam and AdamW",
    "settings": "{} does not have the settings of SGD, Adam or AdamW",
    "arguments": "the step of {} takes arguments of unknown meaning",
    "tensors": "{} has weights or gradients that are sparse, quantized, shared, unnamed or not yet reduced",
    "state": "{} keeps moments quantized, or outside its state",
    "count": "{} keeps its step count out of sight",
    "departs": "{} departs from the formula, and may be another algorithm",
}
_NO_UPDATE = "no optimizer was seen to apply a gradient outside a CUDA graph"


class Updates(Check):
    codes = ("update-wrong", "updates-lost")
    watcher = f"{__name__}.watcher:Steps"
    sentences = {
        **{sign: f"{_MISSED}. {cause}".removesuffix(". ") for sign, cause in CAUSES.items()},
        **{
            f"perhaps {sign}": ". ".join(filter(None, [_MISSED, cause, "That is right if it is meant as a variant"]))
            for sign, cause in CAUSES.items()
        },
        "lost": _LOST + "Keep it in FP32, or use main weights, stochastic rounding or compensation",
        "maybe lost": _LOST + "That is right if {optimizer} rounds stochastically, or makes up for it later",
        "count restarts": "{weights:some} has moments in step {step}, but a step count of 0, so their bias is "
        "corrected once more. A resume may have lost the count",
        "state dropped": "the optimizer's state for {weights:some} is gone again in step {step}, as in the step "
        "before. That is right if it is reset on purpose",
    }

    def __init__(self) -> None:
        self._losses = Losses()
        self._ages: dict[tuple[int, str, str], tuple[int, float]] = {}
        """By rank, optimizer and weight: a step, and how many updates the moments have had with it."""
        self._rates = defaultdict[str, dict[float, None]](dict)
        self._drops: dict[tuple[int, str, str], int] = {}
        self._wrong: Finding | None = None
        self._notes: dict[str, Finding] = {}
        self._unjudged: dict[tuple[str, str], None] = {}
        self._sight = defaultdict[str, dict[str, float]](dict)
        """By optimizer and weight, the smallest relative error that would have shown."""
        self._steps: dict[int, None] = {}

    @np.errstate(all="ignore")
    def add(self, step: Step) -> None:
        self._unjudged |= {(optimizer, reason): None for _, (optimizer, reason) in step.on(UNJUDGED)}
        for rank, entry in step.on(TOPIC):
            samples = Samples(entry)
            if samples.is_skipped:
                continue
            has_state = samples.is_readable and ~np.isnan([*samples.after.values()]).all(2).any(0)
            if not np.all(has_state) and np.isfinite(samples.gradient).all():
                self._unjudged[samples.optimizer, "state" if samples.claim != "unnamed" else "other"] = None
            if samples.is_readable:
                self._judge(step.number, samples, self._ages_of(step.number, rank, samples))

    def _ages_of(self, step: int, rank: int, samples: Samples) -> np.ndarray:
        """A column of the updates that each tensor's moments have had with this one, or NaN if some went unseen."""
        if not samples.moments:
            return np.ones((len(samples.names), 1))
        keys = [(rank, samples.optimizer, name) for name in samples.names]
        is_blank = (samples.before[samples.moments[-1]] == 0).all(axis=1)
        ages = []
        are_new = samples.is_new & samples.is_finite.any(1)
        for key, is_new, starts in zip(keys, are_new, is_blank & (step == 1), strict=True):
            last, age = self._ages.get(key, (-1, np.nan))
            ages.append(1.0 if is_new or starts else age + 1 if last == step - 1 else np.nan)
            if is_new and last == step - 1:
                if self._drops.get(key) == last:
                    self._notes.setdefault("dropped", Finding(None, step, "state dropped", weights=(key[2], 1)))
                self._drops[key] = step
            self._ages[key] = step, ages[-1]
        old, new = (counts[:, 0] for counts in samples.counters[0])
        if samples.formula != "sgd" and (restarts := ~is_blank & (old == 0) & (new == 1)).any():
            names = some(_chosen(samples, restarts))
            self._notes.setdefault("restart", Finding(None, step, "count restarts", weights=names))
        return np.array(ages)[:, None]

    def _judge(self, step: int, samples: Samples, ages: np.ndarray) -> None:
        rules, followed = list(rules_for(samples, _counts(step, samples, ages))), []
        is_right = np.zeros(len(samples.names), bool)
        for rule in rules:
            followed.append(fits(rule, samples))
            if (is_right := is_right | followed[-1]).all():
                break
        best = rules[int(np.argmax(np.sum(followed, axis=1)))]
        due = due_by(best, samples)
        is_counted = samples.formula == "sgd" or any((old != new).any() for old, new in samples.counters)
        if not is_right.all() and not is_counted and np.isnan(ages[~is_right]).any() and samples.claim != "torch":
            self._unjudged[samples.optimizer, "count"] = None
            return
        # The search for a cause takes time, so it is made once for each optimizer.
        if not is_right.all() and not self._wrong and (samples.optimizer, "departs") not in self._unjudged:
            self._report(step, samples, rules, ~is_right)
        self._losses.add(step, samples, due["weight"].value, is_right)
        self._note_sight(step, samples, due["weight"])
        for name in samples.names:
            self._rates[name][samples.settings["lr"]] = None

    def _report(self, step: int, samples: Samples, rules: list[Rule], is_wrong: np.ndarray) -> None:
        names = _chosen(samples, is_wrong)
        cause = cause_of(samples, rules, is_wrong, list(self._rates[names[0]]))
        facts = {"optimizer": samples.optimizer, "formula": _FORMULAS[samples.formula], "weights": some(names)}
        facts |= cause.facts | _example(samples, rules, int(np.argmax(is_wrong)))
        if _is_fault(samples, cause):
            self._wrong = Finding("update-wrong", step, cause.sign, **facts)
            return
        self._unjudged[samples.optimizer, "departs"] = None
        if samples.claim != "unnamed" or cause.kind == "slip":
            self._notes.setdefault(samples.optimizer, Finding(None, step, f"perhaps {cause.sign}", **facts))

    def _note_sight(self, step: int, samples: Samples, due: Due) -> None:
        errors = np.where(samples.is_finite, due.tolerance / abs(due.value - samples.before["weight"]), np.inf)
        sight = self._sight[samples.optimizer]
        for name, error in zip(samples.names, np.fmin.reduce(errors, axis=1).tolist(), strict=True):
            if np.isfinite(error):
                sight[name], self._steps[step] = min(error, sight.get(name, error)), None

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        yield from filter(None, [self._wrong, *self._notes.values()])
        with np.errstate(all="ignore"):
            lost = list(self._losses.findings())
        yield from (finding for finding in lost if (finding.facts["optimizer"], "departs") not in self._unjudged)

    def account(self) -> dict[str, Any]:
        """`below_rounding` counts the weights whose updates are too small to show, so that only moments were judged."""
        judged = {name: own for name, own in self._sight.items() if own and (name, "departs") not in self._unjudged}
        errors = {name: error for own in judged.values() for name, error in own.items()}
        reasons = [_REASONS[reason].format(optimizer) for optimizer, reason in self._unjudged]
        visible = [error for error in errors.values() if error < 1]
        return {
            "tried": f"{len(errors):,} weights of {listed(list(judged))}" if errors else None,
            "optimizers": list(judged),
            "weights": len(errors),
            "steps": list(self._steps) if errors else [],
            "sensitivity": float(f"{max(visible):.2g}") if visible else None,
            "below_rounding": len(errors) - len(visible),
            "unjudged": reasons or [_NO_UPDATE] * (not errors),
        }


def _counts(step: int, samples: Samples, ages: np.ndarray) -> list[np.ndarray]:
    """The steps that the bias may rightly be corrected for, with the likeliest first."""
    if samples.claim == "torch" or samples.formula == "sgd":
        return [samples.counters[0][0] + 1]
    known = np.where(np.isnan(ages), step, ages)
    counts = [np.where(new == old + 1, new, known) for old, new in samples.counters]
    # A counter may also start at 1, and advance after it is used.
    counts += [np.where(np.isnan(ages) & (new == old + 1) & (old > 0), old, known) for old, new in samples.counters]
    return list({count.tobytes(): count for count in [*counts, known, np.full_like(known, step)]}.values())


def _is_fault(samples: Samples, cause: Cause) -> bool:
    """The less that an optimizer claims to be the formula, the more it takes to call a departure wrong."""
    if samples.claim in ("torch", "unnamed"):
        return samples.claim == "torch"
    if cause.kind == "slip":
        return True
    return not samples.foreign and (samples.claim == "plain" or cause.kind == "arguable")


def _example(samples: Samples, rules: list[Rule], row: int) -> dict[str, Any]:
    """The clearest miss under the nearest rule, in a moment if there is one, since the weight follows from those."""
    dues = [due_by(rule, samples) for rule in rules]
    due = min(dues, key=lambda own: sum(missed[row].any() for missed in misses(own, samples).values()))
    role = next((role for role, missed in misses(due, samples).items() if missed[row].any()), "weight")
    old, new, (value, tolerance) = samples.before[role][row], samples.after[role][row], (own[row] for own in due[role])
    place = np.argmax(np.nan_to_num(abs(new - value) / tolerance) * samples.is_finite[row])
    what = "the weight" if role == "weight" else f"its {samples.keys[role].removeprefix(STATE)}"
    return {"what": what, "found": new[place] - old[place], "due": np.nan_to_num(value[place] - old[place])}


def _chosen(samples: Samples, mask: np.ndarray) -> list[str]:
    return [samples.names[row] for row in np.flatnonzero(mask)]
