"""SGD, Adam and AdamW in FP64, with a bound on what rounding in the tensors' own dtypes can add to each element."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from accuracy_kit.checks.updates.samples import Samples

Decay = Literal["coupled", "early", "late", "twice", "both", "unscaled"]
"""Added to the gradient; taken off the weight before or after its update; or in one of three wrong ways."""

_OF_SCALARS = 2.0**-22
"""Kernels take the betas in FP32, which leaves this absolute error in their distance from 1."""


@dataclass(frozen=True)
class Rule:
    lr: float
    decay: float
    way: Decay
    count: np.ndarray | float = 1.0
    betas: tuple[float, float] = (0.0, 0.0)
    corrects: tuple[bool, bool] = (True, True)
    eps_place: Literal["after correction", "before correction", "under the root", "under the raw root"] = (
        "after correction"
    )
    storage: Literal["plain", "corrected", "times rate", "times minus rate", "dampened", "averaged"] = "plain"
    """How the moments are kept: Adam's perhaps with their bias removed, and SGD's as a step or as an average."""


class Due(NamedTuple):
    value: np.ndarray
    tolerance: np.ndarray


def rules_for(samples: Samples, counts: Sequence[np.ndarray]) -> Iterator[Rule]:
    """The forms that count as right, with torch's first. Other implementations may follow other conventions."""
    settings, is_sgd = samples.settings, samples.formula == "sgd"
    is_decoupled = settings.get("is_decoupled", samples.formula == "adamw")
    corrects = bool(settings.get("corrects", True))
    betas = (settings.get("beta1", 0.0), settings.get("beta2", 0.0))
    way: Decay = "early" if is_decoupled else "coupled"
    first = Rule(settings["lr"], settings.get("decay", 0.0), way, counts[0], betas, (corrects, corrects))
    if samples.claim == "torch":
        yield first
        return
    ways: list[Decay] = [way, "late"] if is_decoupled else [way]
    if not is_decoupled and ("is_decoupled" not in settings or samples.formula == "adamw"):
        ways += ["early", "late"]
    forms: list[Rule] = [first]
    if is_sgd and samples.moments:
        kept = ("times rate", "times minus rate", "dampened", "averaged")
        forms += [replace(first, storage=storage) for storage in kept]  # type: ignore[arg-type]
    elif not is_sgd:
        forms += [replace(first, eps_place="before correction"), replace(first, storage="corrected")]
    rates = dict.fromkeys([first.lr, samples.later_lr])  # it may follow a schedule within its step
    for lr, count, form, way in itertools.product(rates, counts, forms, ways if first.decay else ways[:1]):
        yield replace(form, lr=lr, count=count, way=way)


def due_by(rule: Rule, samples: Samples) -> dict[str, Due]:
    """By role."""
    weight = samples.before["weight"]
    penalty = rule.decay * weight if rule.way in ("coupled", "both") else 0.0
    gradient = samples.gradient * (-1 if samples.settings.get("maximize") else 1) + penalty
    size = abs(samples.gradient) + abs(penalty)
    error = max(8 * samples.unit, 2.0**-19)
    due, (move, slack) = (_sgd if samples.formula == "sgd" else _adam)(rule, samples, gradient, size, error)
    kept = 1 - rule.decay * (1.0 if rule.way == "unscaled" else rule.lr)
    value = weight * kept ** {"coupled": 0, "late": 0, "twice": 2}.get(rule.way, 1) - move
    value = value * kept if rule.way == "late" else value
    slack = slack + error * abs(value - weight) + samples.carried + samples.tiny * (1 + abs(move) / (rule.lr or 1))
    # The decay's factor, its product and the sum are each rounded, perhaps stochastically.
    return due | {"weight": Due(value, slack + 4 * samples.weight_unit * np.maximum(abs(weight), abs(value)))}


def _adam(
    rule: Rule, samples: Samples, gradient: np.ndarray, size: np.ndarray, error: float
) -> tuple[dict[str, Due], Due]:
    due, tiny = {}, samples.tiny
    biases = [1 - np.power(beta, rule.count) for beta in rule.betas]
    inputs = (("first", gradient, size), ("second", gradient**2, size**2))
    for (role, new, bound), beta, bias in zip(inputs, rule.betas, biases, strict=True):
        share = (1 - beta) / bias if rule.storage == "corrected" else 1 - beta
        old, vague = samples.before[role], _OF_SCALARS / (1 - beta)
        slack = (error + _OF_SCALARS) * abs(old) + (error + vague) * share * bound + tiny * (1 + bound)
        due[role] = Due(old + share * (new - old), slack)
    mean, square = due["first"], due["second"]
    if "peak" in samples.moments:
        due["peak"] = square = Due(np.maximum(samples.before["peak"], square.value), square.tolerance)
    first, second = (
        bias if corrects and rule.storage == "plain" else 1.0
        for bias, corrects in zip(biases, rule.corrects, strict=True)
    )

    def divisor(moment: np.ndarray, eps: float) -> np.ndarray:
        if rule.eps_place.startswith("under"):
            return np.sqrt((moment + eps) / second if "raw" in rule.eps_place else moment / second + eps)
        return np.sqrt(moment / second) + (eps / np.sqrt(second) if rule.eps_place == "before correction" else eps)

    eps, rate = samples.settings["eps"], rule.lr / first
    move = rate * mean.value / divisor(square.value, eps)
    least = divisor((square.value - square.tolerance).clip(min=0), max(eps - tiny, 0.0))
    most = abs(rate) * (abs(mean.value) + mean.tolerance) / least
    return due, Due(move, most * (1 + error + _OF_SCALARS / first + _OF_SCALARS / second) - abs(move))


def _sgd(
    rule: Rule, samples: Samples, gradient: np.ndarray, size: np.ndarray, error: float
) -> tuple[dict[str, Due], Due]:
    slack = error * size + samples.tiny * (1 + abs(samples.before["weight"]))
    if not samples.moments:
        return {}, Due(rule.lr * gradient, abs(rule.lr) * slack)
    momentum, old = samples.settings["momentum"], samples.before["first"]
    share = 1 - (momentum if rule.storage == "averaged" else samples.settings.get("dampening", 0.0))
    # torch starts from the first gradient as it is.
    shares = np.where(samples.is_new[:, None], 1.0, share) if rule.storage == "plain" else share
    scale, rate = {"times rate": (rule.lr, 1.0), "times minus rate": (-rule.lr, -1.0)}.get(rule.storage, (1.0, rule.lr))
    velocity = Due(momentum * old + shares * scale * gradient, error * abs(old) + abs(scale) * slack + samples.tiny)
    direction = scale * gradient + momentum * velocity.value if samples.settings.get("nesterov") else velocity.value
    return {"first": velocity}, Due(rate * direction, 3 * abs(rate) * velocity.tolerance)


def misses(due: dict[str, Due], samples: Samples) -> dict[str, np.ndarray]:
    """By role, the elements that rounding does not explain."""
    return {
        role: samples.is_finite & (abs(samples.after[role] - own.value) > own.tolerance) for role, own in due.items()
    }


def fits(rule: Rule, samples: Samples) -> np.ndarray:
    """Which tensors follow the rule. One that gives no number, as with a count of 0, is followed by none."""
    due = due_by(rule, samples)
    is_defined = np.isfinite(due["weight"].value).any(1) | ~samples.is_finite.any(1)
    return is_defined & ~np.any(list(misses(due, samples).values()), axis=(0, 2))
