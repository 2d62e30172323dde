"""How far a run's sampler and trainer disagree, from what its check stored. Gaps are of log-probabilities, in nats."""

import math
from collections.abc import Mapping
from typing import Any

from accuracy_kit.records.schema import Metadata
from accuracy_kit.reports.layout import count, share, strict

Facts = Mapping[str, Any]
_SERIES = ("steps", "positions")
_PLACE = ("step", "rank", "sample", "position", "token")


def _account_in(metadata: Metadata) -> Facts:
    """A figure that is not finite becomes None, like one that is not known."""
    return strict(metadata.checked.get("rollouts", {}), lambda _: None)


def as_json(metadata: Metadata) -> dict[str, Any] | None:
    """Without the series, which would take thousands of lines."""
    return {key: value for key, value in _account_in(metadata).items() if key not in _SERIES} or None


def lines(metadata: Metadata) -> list[str]:
    if not (account := _account_in(metadata)):
        return []
    measured = [_size(account), *_judgement(account)] if account.get("tokens") else ["no sampled token was judged"]
    return [*measured, _staleness(account), *account.get("unjudged", [])]


def _size(account: Facts) -> str:
    return f"{count(account['tokens'], 'sampled token')}; the gap in log-probability to the trainer's: {_gaps(account)}"


def _gaps(facts: Facts) -> str:
    return f"mean {_figure(facts.get('mean'))}, largest {_figure(facts.get('largest'))}"


def _judgement(account: Facts) -> list[str]:
    """`gap` judges only the tokens that the trainer's own weights drew, so it may not speak for the whole mean."""
    word, parts = account.get("gap", "not judged"), _parts(account)
    is_all_rounding = word == "rounding" and set(parts) <= {"rounding"} and account.get("mean") is not None
    if word == "identical" and account.get("largest") == 0:
        return ["the two are identical"]
    if is_all_rounding:
        return [f"the gap is rounding{_limit(account)}"]
    split = [_split(account)] if parts else []
    if word == "not judged":
        return [*split, "whether the gap is rounding was not judged"]
    verdict = "the two are identical" if word == "identical" else f"the gap is {word}{_limit(account)}"
    is_partial = "weights" in parts or word != "beyond rounding"
    return [*split, "with the same weights, " * is_partial + verdict]


def _limit(account: Facts) -> str:
    if account.get("rounding") is None:
        return ""
    how = "measured" if account.get("rounding_is_measured") else "only estimated"
    return f", which can explain a mean of {_figure(account['rounding'])} ({how})"


def _parts(facts: Facts) -> dict[str, float | None]:
    """The causes that have a part in the mean gap, the largest first."""
    parts = [(cause, part) for cause, part in facts.get("causes", {}).items() if part != 0]
    return dict(sorted(parts, key=lambda item: -math.inf if item[1] is None else -item[1]))


def _split(facts: Facts) -> str:
    mean, words = facts.get("mean"), []
    for cause, part in _parts(facts).items():
        words.append(f"{cause} {_figure(part)}" + (f" ({share(part / mean)})" if part and mean else ""))
    return f"by cause: {', '.join(words)}"


def _staleness(account: Facts) -> str:
    lag, age = account.get("lag"), account.get("age")
    behind = "lag unknown, as the engine's weights were not seen" if lag is None else f"lag {count(lag, 'step')}"
    return behind + (f"; a rollout was trained on up to {count(age, 'update')} after it was sampled" if age else "")


def _figure(value: float | None, digits: int = 3) -> str:
    return "unknown" if value is None else f"{value:.{digits}g}"


def pictures(metadata: Metadata) -> dict[str, Any]:
    """For the HTML page. Each point has its place `at`, and the `label` that pointing at it shows."""
    account = _account_in(metadata)
    if not any(account.get(key) for key in (*_SERIES, "worst")):
        return {}
    steps, buckets = (account.get(key, []) for key in _SERIES)
    drawn = {
        "steps": [step | {"at": step["step"], "label": _step_label(step)} for step in steps],
        "positions": [
            bucket | {"at": bucket["position"], "label": _bucket_label(bucket), "rounding": account.get("rounding")}
            for bucket in buckets
        ],
        "causes": list(dict.fromkeys(cause for step in steps for cause, part in _parts(step).items() if part)),
        "limit": "the mean that rounding can explain" + " (estimated)" * (not account.get("rounding_is_measured")),
        "worst": [_cells(token) for token in account.get("worst", [])],
    }
    return {"rollouts": drawn}


def _step_label(step: Facts) -> str:
    lag = "" if step.get("lag") is None else f", lag {step['lag']}"
    split = f"; {_split(step)}" if _parts(step) else ""
    return f"Step {step['step']}, {count(step['tokens'], 'token')}{lag}: {_gaps(step)}{split}"


def _bucket_label(bucket: Facts) -> str:
    return f"From position {bucket['position']}, {count(bucket['tokens'], 'token')}: {_gaps(bucket)}"


def _cells(token: Facts) -> list[str]:
    sampler, trainer = token.get("sampler"), token.get("trainer")
    gap = None if sampler is None or trainer is None else abs(sampler - trainer)
    place = ["" if token.get(key) is None else str(token[key]) for key in _PLACE]
    return [*place, _figure(sampler, 7), _figure(trainer, 7), _figure(gap)]
