"""Say how two implementations stand to each other: where the error jumps, and what had no partner."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.errors import listed
from accuracy_kit.parity.excerpts.rows import Match
from accuracy_kit.parity.judging import Judged, Walk
from accuracy_kit.parity.log_probs.judging import LIMITS, Agreement
from accuracy_kit.parity.pairing import Ground
from accuracy_kit.parity.sides import roles
from accuracy_kit.parity.taps import Tap
from accuracy_kit.parity.verdict import Parity
from accuracy_kit.reports import page
from accuracy_kit.reports.layout import Section, count, share

_LAYER = re.compile(r"(?:[^.]*\.)*?\d+(?=\.|$)")
_MOST_LINES = 40


class Report(NamedTuple):
    title: str
    sections: list[Section]
    facts: dict[str, Any]
    errors: list[list[Any]] | None = None
    """For the HTML page: each pair's error, limit and label."""

    @property
    def passed(self) -> bool:
        return self.facts["passed"]

    def write_page(self, path: Path) -> None:
        page.write_document(path, self.title, self.passed, self.sections, errors=self.errors)


def of_tap(made: Tap) -> Report:
    ranks, contents = [made, *made.later_ranks.values()], made.contents
    kinds = Counter(entry.kind for rank in ranks for entry in rank.entries)
    outputs, inputs, gradients = kinds["output"], kinds["input"], kinds["grad"]
    kept = f"{count(outputs, 'output')}, {count(inputs, 'input')} and {count(gradients, 'gradient')}"
    kept += f", and {count(len(made.later_calls), 'decode call')}," * bool(made.later_calls)
    where = f", on {len(ranks)} of {contents.ranks} ranks" * (contents.ranks > 1)
    sections: list[Section] = [
        ("Kept", [f"{kept} of a {contents.model}{where}"]),
        ("Doubt", ["the pass drew random numbers, as dropout does. Call model.eval()"] * contents.is_random),
        ("Next", [f"accuracy-kit parity {shlex.quote(str(made.path))} OTHER_TAP"]),
    ]
    counts = {"ranks": len(ranks), "outputs": outputs, "inputs": inputs, "gradients": gradients}
    counts["calls"] = contents.calls
    return Report(f"TAPPED  {made.path}", sections, {"tap": str(made.path), "model": contents.model, **counts})


def _of_verdict(
    result: Parity | Agreement, paths: Sequence[Path], sections: list[Section], facts: dict[str, Any]
) -> Report:
    common = {"verdict": result.verdict, "passed": result.verdict != "diverged", "coverage": result.coverage.as_json()}
    return Report(f"{result.verdict.upper()}  {paths[0]} against {paths[1]}", sections, common | facts)


def of_taps(result: Parity) -> Report:
    shown, every = result.shown, [item for walk in result.walks for item in walk.judged]
    first, gradients = shown.first, sum(item.is_gradient for item in every)
    compared = f"{count(len(every) - gradients, 'pair')} of outputs, {gradients:,} of gradients"
    lone = [[it.label for it in found] for found in result.unmatched]
    unmatched = (f"{len(found):,} in {found[0].side.path}: {roles(found)}" for found in result.unmatched if found)
    sights, doubts = sorted(item.sight for item in every), list(_doubts(shown))
    if first and any(match.is_unseen_before for match in result.plan.matches):
        doubts.append(
            "the tap of the decode lacks the tokens that filled its cache, and other ones would look like this"
        )
    calls = [f"call {at} of {side}" for at, side in zip(result.passes[shown].calls, "AB", strict=True) if at]
    in_call = [f"in decode {' and '.join(calls)}"] * bool(calls)
    typical, widest = share(sights[len(sights) // 2]), share(max(sights))
    sections: list[Section] = [
        ("First", [*_first_lines(shown, first), *in_call] if first else []),
        ("By layer", _by_layer(shown)),
        ("Could see", [] if first else [f"an error of {widest} in any pair, and of {typical} in a typical one"]),
        ("Compared", [compared, *result.plan.places]),
        ("Left out", _left_out(result.coverage)),
        ("Unmatched", [] if first else list(unmatched)),
        ("Doubt", doubts),
    ]
    facts = {
        "first": first and _pair_facts(first, result.passes[shown].calls),
        "smallest_error_seen": None if first else max(sights),
        "matched": len(every),
        "unmatched": sum(map(len, lone)),
        "unmatched_names": dict(zip(("run", "reference"), lone, strict=True)),
        "pairs": [_pair_facts(item, passes.calls) for walk, passes in result.passes.items() for item in walk.judged],
        "rows": [_match_facts(match) for match in result.plan.matches],
        "findings": [],
        "notes": doubts,
    }
    sound = len(shown.up_to_first)
    labels = [f"{_pair_label(it)}: {share(it.distance.error)}" for it in shown.judged]
    errors = [[it.distance.error, it.limit if at < sound else None, labels[at]] for at, it in enumerate(shown.judged)]
    return _of_verdict(result, result.paths, sections, facts)._replace(errors=errors)


def _left_out(coverage: Coverage) -> list[str]:
    return [f"{what}: {ours:,} of A, {theirs:,} of B" for (_, what), (ours, theirs) in coverage.omitted.items()]


def _match_facts(match: Match) -> dict[str, Any]:
    ours, theirs = ([int(columns[0]), int(columns[-1])] for columns in match.columns)
    return {"row": match.rows[0], "positions": ours, "reference_row": match.rows[1], "reference_positions": theirs}


def _pair_facts(item: Judged, calls: tuple[int, int]) -> dict[str, Any]:
    return {
        "name": item.pair.ours.shown_name,
        "reference_name": item.pair.theirs.shown_name,
        "rank": item.pair.ours.rank,
        "reference_rank": item.pair.theirs.rank,
        "call": calls[0],
        "reference_call": calls[1],
        "kind": "grad" if item.is_gradient else "output",
        "error": item.distance.error,
        "limit": item.limit,
    }


def _pair_label(item: Judged) -> str:
    return f"{item.pair.ours.label}, against {item.pair.theirs.label}"


def _first_lines(result: Walk, first: Judged) -> Iterator[str]:
    yield _pair_label(first)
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
    earlier = result.up_to_first[:-1]
    if first.is_gradient:
        if last := next((it for it in reversed(earlier) if it.is_gradient), None):
            yield f"the outputs agree, and so does the backward pass as far as {last.pair.ours.shown_name}"
        else:
            yield "the outputs agree, and this is the first gradient: check that both sides compute the same loss"
        return
    reached = [max((it.pair.ends[place].place for it in earlier), default=-1) for place in (0, 1)]
    ours, theirs = (
        [it for it in lone if start < it.place < end.place]
        for lone, start, end in zip(result.unmatched, reached, first.pair.ends, strict=True)
    )
    if labels := listed([it.label for it in ours]):
        yield f"the error may begin earlier, in what has no partner: {labels}"
    if labels := listed([it.label for it in theirs if it in it.side.landmarks]):
        yield f"a layer may be missing: before this, the reference has modules with weights and no partner: {labels}"


def _by_layer(result: Walk) -> list[str]:
    """The largest error in each numbered block, and in each module outside of them."""
    layers: dict[str, list[float]] = {}
    marked = None
    for item in result.judged:
        name = item.pair.ours.shown_name
        name = name.rpartition(".")[0] or name if item.is_gradient else name
        layer = found[0] if (found := _LAYER.match(name)) else name
        layer += item.pair.ours.on_rank
        errors = layers.setdefault(layer, [-1.0, -1.0])
        errors[item.is_gradient] = max(errors[item.is_gradient], item.distance.error)
        marked = layer if item is result.first else marked
    stride, width = -(-len(layers) // _MOST_LINES), max(map(len, layers))
    lines = []
    for place, (layer, (forward, backward)) in enumerate(layers.items()):
        if place % stride == 0 or place == len(layers) - 1 or layer == marked:
            cells = [f"{layer:<{width}}", f"{share(forward) if forward >= 0 else '':<7}"]
            cells += [f"gradients {share(backward)}"] * (backward >= 0) + ["<- first"] * (layer == marked)
            lines.append("  ".join(cells).rstrip())
    return lines


def _doubts(result: Walk) -> Iterator[str]:
    if not (first := result.first):
        return
    for side in result.sides:
        if side.is_random:
            yield f"{side.path} drew random numbers, and other ones are beyond noise. Call model.eval() first"
    has_experts = any("expert" in it.name for side in result.sides for it in side.tensors)
    if has_experts and first.precision not in ("float32", "float64"):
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
        ("Could see", [f"{limit.largest:g} in one value, and {limit.mean:g} in the mean, for {result.precision}"]),
        ("KL", [f"{result.kl:.3g} nats a token, if the reference sampled them"]),
        ("Worst", worst),
        ("Cause", [f"{finding.code}: {finding.message}" for finding in result.findings]),
        ("Compared", [count(result.matched, "value") + lone]),
        ("Left out", _left_out(result.coverage)),
        ("Doubt", [advice] if other and not passed else []),
    ]
    facts = {
        "first": None,
        "matched": result.matched,
        "unmatched": result.unmatched,
        "max_difference": result.largest,
        "mean_difference": result.mean,
        "smallest_error_seen": limit.largest,
        "smallest_mean_error_seen": limit.mean,
        "kl": result.kl,
        "worst": [token._asdict() for token in result.worst],
        "precision": result.precision,
        "findings": [{"code": finding.code, "message": finding.message} for finding in result.findings],
    }
    return _of_verdict(result, (result.run.path, result.reference.path), sections, facts)
