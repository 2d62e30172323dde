"""Say how two implementations stand to each other: where the error jumps, and what had no partner."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from accuracy_kit.compare.parity.judging import Judged, Parity
from accuracy_kit.compare.parity.log_probs import LIMITS, Agreement
from accuracy_kit.compare.parity.pairing import Ground, Side
from accuracy_kit.errors import listed
from accuracy_kit.reports.layout import Section, count, share

_LAYER = re.compile(r"(?:[^.]*\.)*?\d+(?=\.|$)")
_MOST_LINES = 40


class Report(NamedTuple):
    title: str
    sections: list[Section]
    facts: dict[str, Any]
    errors: list[list[Any]] | None = None
    """For the HTML page: each pair's error, limit and label."""


def _title(verdict: str, run: object, reference: object) -> str:
    return f"{verdict.upper()}  {run} against {reference}"


def of_taps(result: Parity) -> Report:
    ours, theirs, first = result.ours, result.theirs, result.first
    gradients = sum(map(result.is_gradient, result.judged))
    compared = f"{count(len(result.judged) - gradients, 'pair')} of outputs, {gradients:,} of gradients"
    ignored = len(ours.ignored) + len(theirs.ignored)
    sections: list[Section] = [
        ("First", list(_first_lines(result, first)) if first else []),
        ("By layer", _by_layer(result)),
        ("Could see", [] if first else [_sight(result)]),
        ("Compared", [compared + (f"; {count(ignored, 'tensor')} left out by --ignore" if ignored else "")]),
        ("Unmatched", list(_unmatched_lines(result))),
        ("Doubt", list(_doubts(result))),
    ]
    lone = [[_label(side, at) for at in found] for side, found in zip((ours, theirs), result.unmatched, strict=True)]
    facts = {
        "verdict": result.verdict,
        "passed": not first,
        "first": first and _pair_facts(result, first),
        "matched": len(result.judged),
        "unmatched": sum(map(len, lone)),
        "unmatched_names": dict(zip(("run", "reference"), lone, strict=True)),
        "pairs": [_pair_facts(result, item) for item in result.judged],
        "findings": [],
        "notes": list(_doubts(result)),
    }
    sound = len(result.up_to_first)
    errors = [
        [
            it.distance.error,
            it.limit if place < sound else None,
            f"{_pair_label(result, it)}: {share(it.distance.error)}",
        ]
        for place, it in enumerate(result.judged)
    ]
    return Report(_title(result.verdict, ours.tap.path, theirs.tap.path), sections, facts, errors)


def _pair_facts(result: Parity, item: Judged) -> dict[str, Any]:
    return {
        "name": result.ours.tap.name_of(item.pair.ours),
        "reference_name": result.theirs.tap.name_of(item.pair.theirs),
        "kind": "grad" if result.is_gradient(item) else "output",
        "error": item.distance.error,
        "limit": item.limit,
    }


def _label(side: Side, index: int) -> str:
    entry, name = side.entries[index], side.tap.name_of(index)
    if entry.kind == "input":
        return f"{name} (what it gives to {entry.read_by})" if entry.read_by else f"the input of {name}"
    return f"the gradient of {name}" if entry.kind == "grad" else name


def _pair_label(result: Parity, item: Judged) -> str:
    return f"{_label(result.ours, item.pair.ours)}, against {_label(result.theirs, item.pair.theirs)}"


def _first_lines(result: Parity, first: Judged) -> Iterator[str]:
    yield _pair_label(result, first)
    error = first.distance.error
    amount = f"off by {share(error)}" if math.isfinite(error) else "not finite on one side, or zero in the reference"
    excuses = f"{first.precision} and the error before it ({share(first.before)})"
    yield f"{amount}, where {excuses} explain {share(first.limit)}"
    if first.is_scaled:
        yield f"it is the reference's times {first.distance.factor:.4g}"
    elif first.is_reordered:
        yield "it has the reference's values in another order"
    elif first.pair.ground == Ground.PLACE:
        yield "their contents are unrelated, so they were paired by their place and size"
    reached = max((it.pair.ours for it in result.up_to_first[:-1]), default=-1)
    if not result.is_gradient(first) and (lone := [at for at in result.unmatched[0] if reached < at < first.pair.ours]):
        yield f"the error may begin earlier, in what has no partner: {listed([_label(result.ours, at) for at in lone])}"
    reached = max((it.pair.theirs for it in result.up_to_first[:-1]), default=-1)
    passed = [at for at in result.theirs.landmarks if reached < at < first.pair.theirs and at in result.unmatched[1]]
    if passed and not result.is_gradient(first):
        labels = listed([_label(result.theirs, at) for at in passed])
        yield f"a layer may be missing: before this, the reference has modules with weights and no partner: {labels}"
    if result.is_gradient(first):
        earlier = [item for item in result.up_to_first[:-1] if result.is_gradient(item)]
        if earlier:
            last = result.ours.tap.name_of(earlier[-1].pair.ours)
            yield f"the outputs agree, and so does the backward pass as far as {last}"
        else:
            yield "the outputs agree, and this is the first gradient: check that both sides compute the same loss"


def _by_layer(result: Parity) -> list[str]:
    """The largest error in each numbered block, and in each module outside of them."""
    layers: dict[str, list[float]] = {}
    marked = None
    for item in result.judged:
        name = result.ours.tap.name_of(item.pair.ours)
        name = name.rpartition(".")[0] or name if result.is_gradient(item) else name
        layer = found[0] if (found := _LAYER.match(name)) else name
        errors = layers.setdefault(layer, [-1.0, -1.0])
        errors[result.is_gradient(item)] = max(errors[result.is_gradient(item)], item.distance.error)
        marked = layer if item is result.first else marked
    stride, width = -(-len(layers) // _MOST_LINES), max(map(len, layers))
    lines = []
    for place, (layer, (forward, backward)) in enumerate(layers.items()):
        if place % stride == 0 or place == len(layers) - 1 or layer == marked:
            cells = [f"{layer:<{width}}", f"{share(forward) if forward >= 0 else '':<7}"]
            cells += [f"gradients {share(backward)}"] * (backward >= 0) + ["<- first"] * (layer == marked)
            lines.append("  ".join(cells).rstrip())
    return lines


def _sight(result: Parity) -> str:
    limits = sorted(item.limit for item in result.judged)
    typical, widest = share(limits[len(limits) // 2]), share(limits[-1])
    return f"an error of {typical} in a typical tensor, and of {widest} in the noisiest"


def _unmatched_lines(result: Parity) -> Iterator[str]:
    for side, lone in zip((result.ours, result.theirs), result.unmatched, strict=True):
        if lone:
            yield f"{len(lone):,} of {len(side.kept):,} in {side.tap.path}: {_roles(side, lone)}"


def _roles(side: Side, indices: Sequence[int]) -> str:
    return listed(list(dict.fromkeys(re.sub(r"(?<![^. ])\d+(?![^. )])", "*", _label(side, at)) for at in indices)))


def _doubts(result: Parity) -> Iterator[str]:
    sides, first = (result.ours, result.theirs), result.first
    if result.healed:
        roles = _roles(result.ours, [item.pair.ours for item in result.healed])
        yield f"these differ from their likely partners, but what follows agrees, so they count as unmatched: {roles}"
    for (side, other), lone in zip((sides, sides[::-1]), result.unmatched, strict=True):
        if not first and side.results and set(side.results) <= set(lone):
            yield f"what the model of {side.tap.path} returns has no partner, so its last operations were not compared"
        if side.gradients and not other.gradients:
            yield f"only {side.tap.path} has gradients, so the backward pass was not compared"
        if side.tap.contents.ranks > 1:
            yield f"{side.tap.path} has what the first of {side.tap.contents.ranks} ranks computed"
        if first and side.tap.contents.is_random:
            yield f"{side.tap.path} drew random numbers, and other ones are beyond noise. Call model.eval() first"
    has_experts = any("expert" in entry.name for side in sides for entry in side.entries)
    if first and has_experts and first.precision not in ("float32", "float64"):
        yield "the model has experts, and a token that rounding sends to another one can do this. Tap both in float32"


def of_log_probs(result: Agreement) -> Report:
    limit, passed, other = LIMITS[result.precision], result.verdict != "diverged", result.explained_by
    worst = [
        f"{place}{'' if token is None else f', token {token}'}: {reference:.6g} -> {run:.6g}"
        for place, token, run, reference in result.worst
    ]
    lone = f"; {result.unmatched:,} more have a value on one side alone" if result.unmatched else ""
    advice = f"the rounding of {other} would explain this. If a side computed in it, pass --precision {other}"
    sections: list[Section] = [
        ("Difference", [f"largest {result.largest:.3g}, mean {result.mean:.3g}"]),
        ("Limit", [f"largest {limit.largest:g}, mean {limit.mean:g}, for {result.precision}"]),
        ("KL", [f"{result.kl:.3g} nats a token, if the reference sampled them"]),
        ("Worst", worst),
        ("Cause", [f"{finding.code}: {finding.message}" for finding in result.findings]),
        ("Compared", [count(result.matched, "value") + lone]),
        ("Doubt", [advice] if other and not passed else []),
    ]
    facts = {
        "verdict": result.verdict,
        "passed": passed,
        "first": None,
        "matched": result.matched,
        "unmatched": result.unmatched,
        "max_difference": result.largest,
        "mean_difference": result.mean,
        "kl": result.kl,
        "worst": [token._asdict() for token in result.worst],
        "precision": result.precision,
        "findings": [{"code": finding.code, "message": finding.message} for finding in result.findings],
    }
    return Report(_title(result.verdict, result.run.path, result.reference.path), sections, facts)
