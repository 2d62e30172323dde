"""What each rank knows of a step, and the incident that their accounts add up to. They travel as JSON."""

import math
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from accuracy_kit.checks import LOSS, Rise
from accuracy_kit.watch.incidents import Incident
from accuracy_kit.watch.plan import NON_FINITE, SPIKE, UNREPEATABLE

_STANDS_OUT = {"pulls": 3.0, "sample_losses": 1.5}
_SHARE_OF_THE_WORST, _DEVIATIONS = 0.3, 10
_WITHOUT_SAMPLES = 1.5
"""How far beyond its limit a spike must be that no sample accounts for."""
_CAUSES = {
    "computed": "it repeats, so it is the data's or the model's. This operator first makes it",
    "given": "this operator was given it, by the data or by code that no gradient passes through",
    "weight": "the weights were not finite already, so the last update or a load spoiled them",
    "received": "it repeats, and comes from another rank",
    "path": "it is the model's own. These operators ran only in the real step",
    "mask": "it repeats. A mask's infinities, which this operator sets, reach the result",
}


class Origin(TypedDict):
    how: str
    micro_batch: int
    time: int
    module: str | None
    operator: str | None
    line: str | None
    forward_line: str | None
    in_backward: bool | None
    samples: list[int] | None
    """In the micro-batch."""


class Account(TypedDict):
    rank: int
    host: str
    device: str
    symptom: str | None
    message: str
    rise: list[Any] | None
    is_at_a_turn: bool
    """Whether an epoch has just begun, weights were loaded, or others are trained."""
    losses: list[float]
    counts: list[int]
    """Of each micro-batch's samples."""
    limits: list[str]
    module: NotRequired[str | None]
    """The layer that moved first, whatever the samples."""
    origin: NotRequired[Origin | None]
    fault: NotRequired[Origin | None]
    """Where a result does not repeat."""
    pulls: NotRequired[list[float] | None]
    sample_losses: NotRequired[list[float] | None]
    layers: NotRequired[dict[str, str]]
    """For the samples that lead, the first layer in which each does."""


def incident_of(step: int, accounts: Sequence[Account], is_forced: bool = False) -> Incident | None:
    """Unless it `is_forced`, a moderate spike that no sample accounts for is none."""
    alarmed = sorted((item for item in accounts if item["symptom"]), key=_urgency, reverse=True)
    symptom, message = (alarmed[0]["symptom"], alarmed[0]["message"]) if alarmed else (None, "")
    limits = list(dict.fromkeys(limit for account in accounts for limit in account["limits"]))
    if found := _earliest(accounts, "fault"):
        incident = Incident(UNREPEATABLE, step, message or "a result does not repeat", symptom=symptom)
        incident.cause = (
            "the same inputs, weights and random numbers give another result when it is computed again, and they did "
            "not before. Suspect this device, or a kernel with a race"
        )
        if not found[1]["operator"]:
            limits.append("no operator is named, since this step's own results were not kept. Lower --recheck-every")
        _place(incident, *found)
    elif symptom == NON_FINITE:
        incident = _non_finite(Incident(NON_FINITE, step, message), accounts, bool(limits))
    elif symptom == SPIKE:
        incident = Incident(SPIKE, step, message)
        if not _blame_samples(incident, accounts, Rise(*alarmed[0]["rise"] or ())):
            if not is_forced and not any(map(_is_plain_to_see, alarmed)):
                return None
            _blame_a_rank(incident, accounts, alarmed, bool(limits))
    else:
        return None
    incident.limits = limits
    return incident


def _urgency(account: Account) -> float:
    return math.inf if account["symptom"] == NON_FINITE else Rise(*account["rise"] or ()).excess


def _is_plain_to_see(account: Account) -> bool:
    rise = Rise(*account["rise"] or ())
    return rise.is_record or (rise.is_sudden and rise.excess > _WITHOUT_SAMPLES and not account["is_at_a_turn"])


def _earliest(accounts: Sequence[Account], key: Any) -> tuple[Account, Origin] | None:
    """What a rank has only received is the last resort. Then comes what it was given, as by an earlier stage."""
    found: list[tuple[Account, Origin]] = [(item, origin) for item in accounts if (origin := item.get(key))]  # type: ignore[misc]

    def order(pair: tuple[Account, Origin]) -> tuple[Any, ...]:
        origin = pair[1]
        is_passed_on = origin["how"] == "received", origin["how"] == "given", not origin["operator"]
        return *is_passed_on, bool(origin["in_backward"]), origin["micro_batch"], origin["time"]

    return min(found, key=order, default=None)


def _on(incident: Incident, account: Account) -> None:
    incident.rank, incident.host, incident.device = account["rank"], account["host"], account["device"]


def _place(incident: Incident, account: Account, origin: Origin) -> None:
    _on(incident, account)
    incident.module, incident.operator, incident.line = origin["module"], origin["operator"], origin["line"] or None
    incident.forward_line, incident.in_backward = origin["forward_line"] or None, origin["in_backward"]
    incident.micro_batch = origin["micro_batch"]
    if origin["samples"]:
        first = sum(account["counts"][: origin["micro_batch"]])
        _name_samples(incident, account, [first + sample for sample in origin["samples"]])


def _name_samples(incident: Incident, account: Account, samples: list[int]) -> None:
    incident.samples, first = sorted(samples), 0
    for number, count in enumerate(account["counts"]):
        if first <= samples[0] < first + count:
            incident.micro_batch = number
            incident.samples_in_micro_batch = [item - first for item in incident.samples if 0 <= item - first < count]
        first += count


def _non_finite(incident: Incident, accounts: Sequence[Account], is_limited: bool) -> Incident:
    if found := _earliest(accounts, "origin"):
        _place(incident, *found)
        incident.cause = _CAUSES[found[1]["how"]]
        return incident
    spoiled = [(item, at) for item in accounts for at, loss in enumerate(item["losses"]) if not math.isfinite(loss)]
    if spoiled or len(accounts) == 1:
        _on(incident, spoiled[0][0] if spoiled else accounts[0])
        incident.micro_batch = spoiled[0][1] if spoiled else None
    if not is_limited:
        incident.cause = (
            "the forward and backward passes are finite when they are computed again. So it arose after them, as in "
            "a hook, a sum over ranks or the script's own handling of gradients, or it does not repeat"
        )
    return incident


def _blame_samples(incident: Incident, accounts: Sequence[Account], rise: Rise) -> bool:
    own_measure = "sample_losses" if rise.what == LOSS else "pulls"
    factor = rise.value / rise.usual if rise.usual > 0 else 1
    for key in sorted(_STANDS_OUT, key=lambda key: key != own_measure):
        values: list[list[float]] = [account.get(key) or [] for account in accounts]  # type: ignore[misc]
        ordered = sorted(value for own in values for value in own if not math.isnan(value))
        if (limit := _limit_among(ordered, key, factor ** (0.5 if key == own_measure else 0.25))) is None:
            continue
        usual, worst = _usual_of(ordered), ordered[-1]
        account, own = next(pair for pair in zip(accounts, values, strict=True) if worst in pair[1])
        _on(incident, account)
        beyond = [at for at, value in enumerate(own) if value > limit]
        _name_samples(incident, account, sorted(beyond, key=own.__getitem__, reverse=True))
        incident.module = account.get("layers", {}).get(str(own.index(worst))) or account.get("module")
        measure = "loss" if key == "sample_losses" else "gradient"
        times = f"{worst / usual:,.0f} times" if usual else "far above"
        repeats = "" if any(item["limits"] for item in accounts) else ". It repeats, so it is the data's or the model's"
        incident.cause = f"the worst sample's {measure} is {times} the usual{repeats}"
        return True
    return False


def _usual_of(ordered: Sequence[float]) -> float:
    """A little below the median, since half of the samples may be bad."""
    return ordered[(len(ordered) - 1) * 2 // 5]


def _limit_among(ordered: Sequence[float], key: str, factor: float) -> float | None:
    """Samples beyond it lie far outside the others' spread, and together raise the step's value by `factor`."""
    if len(ordered) < 2 or (usual := _usual_of(ordered)) < 0:
        return None
    spread, worst = 1.48 * _usual_of(sorted(abs(value - usual) for value in ordered)), ordered[-1]
    limit = usual + max((_STANDS_OUT[key] - 1) * usual, _DEVIATIONS * spread, _SHARE_OF_THE_WORST * (worst - usual))
    total: Any = (lambda values: math.hypot(*values)) if key == "pulls" else sum
    without = total([value if value <= limit else usual for value in ordered])
    return limit if worst > limit and total(ordered) >= factor * without else None


def _blame_a_rank(
    incident: Incident, accounts: Sequence[Account], alarmed: Sequence[Account], is_limited: bool
) -> None:
    """The gradients are all ranks', so only a loss that stands out tells them apart."""
    totals = sorted(((sum(item["losses"]), item["rank"]) for item in accounts if item["losses"]), reverse=True)
    stands_out = len(totals) > 1 and totals[0][0] > 2 * abs(totals[1][0])
    account = next(item for item in accounts if item["rank"] == totals[0][1]) if stands_out else alarmed[0]
    if stands_out or len(accounts) == 1:
        _on(incident, account)
    incident.module, losses = account.get("module"), sorted(account["losses"])
    if incident.rank is not None and len(losses) > 1 and losses[-1] > 2 * abs(losses[-2]):
        incident.micro_batch = account["losses"].index(losses[-1])
    if not is_limited:
        incident.cause = "no sample stands out, so suspect the whole batch, the learning rate or the last updates"
