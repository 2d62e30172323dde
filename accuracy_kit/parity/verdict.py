"""Hold every rank of one tap against the other, and give the verdict."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.errors import IncomparableError
from accuracy_kit.parity import account, pairing
from accuracy_kit.parity.excerpts.passes import Passes, Plan, call_names, plan_of
from accuracy_kit.parity.judging import Walk
from accuracy_kit.parity.pairing import Ground
from accuracy_kit.parity.sides import Side, Tensor, is_named, sides_of
from accuracy_kit.parity.taps import Precision, Tap


@dataclass(frozen=True)
class Parity:
    walks: list[Walk]
    shown: Walk
    """The one in which a difference comes earliest."""
    unmatched: list[list[Tensor]]
    coverage: Coverage
    paths: tuple[Path, Path]
    plan: Plan
    passes: dict[Walk, Passes]

    @property
    def verdict(self) -> str:
        if self.shown.first:
            return "diverged"
        is_exact = not any(walk.healed or walk.excused for walk in self.walks) and all(
            item.distance.is_exact and not (item.pair.is_partial or item.pair.is_transposed)
            for walk in self.walks
            for item in walk.judged
        )
        return "identical" if is_exact and not any(self.unmatched) else "within_noise"


def parity(
    run: Tap, reference: Tap, mapping: Sequence[tuple[str, str]], ignore: Sequence[str], precision: Precision
) -> Parity:
    """Raises IncomparableError when there can be no verdict."""
    _require_matches(ignore, (run, reference))
    plan = plan_of(run, reference, ignore, precision)
    sources = {both: passes for passes in plan.passes for both in _lanes(passes, ignore)}
    lanes = list(sources)
    demanded = [[list(pairing.mapped(*both, *rule)) for rule in mapping] for both in lanes]
    for (pattern, replacement), *found in zip(mapping, *demanded, strict=True):
        if not any(found):
            raise IncomparableError(
                f"--map {pattern}={replacement} gives no two tensors of one size. Check both names in the taps' "
                "tap.json files. Fused projections pair without a map."
            )
    walks = [
        Walk(*both, [pair for pairs in found for pair in pairs], precision)
        for both, found in zip(lanes, demanded, strict=True)
    ]
    problems = [_incomparable(walk) for walk in walks]
    red = [walk for walk, problem in zip(walks, problems, strict=True) if walk.first and not problem]
    if not red and any(problems):
        raise IncomparableError(next(filter(None, problems)))
    if red and any(match.may_be_chance for match in plan.matches):
        raise IncomparableError(
            f"{run.path} and {reference.path} share one token, in the middle of a row, and it may be there by "
            "chance. Tap the prefill together with the decode, or end the full pass with that token."
        )
    coverage, passes = plan.coverage, {walk: sources[walk.sides] for walk in walks}
    for walk in walks:
        if passes[walk].is_moved:
            account.excuse_places(coverage, walk)
    unmatched = account.settle(coverage, walks, (run, reference), ignore, is_red=bool(red))
    if not red:
        coverage.require_proof()
    shown = min(red, key=lambda walk: len(walk.up_to_first), default=walks[-1] if plan.matches else walks[0])
    return Parity(walks, shown, unmatched, coverage, (run.path, reference.path), plan, passes)


def _lanes(passes: Passes, ignore: Sequence[str]) -> list[tuple[Side, Side]]:
    ours, theirs = sides_of(passes.run, ignore), sides_of(passes.reference, ignore)
    count = max(len(ours), len(theirs))
    lanes = [(ours[at * len(ours) // count], theirs[at * len(theirs) // count]) for at in range(count)]
    return [both for both in lanes if all(side.wanted for side in both)] or lanes[:1]


def _require_matches(ignore: Sequence[str], taps: Sequence[Tap]) -> None:
    sides = [side for tap in taps for side in sides_of(tap, ignore)] if ignore else []
    names = {name for side in sides for tensor in side.kept for name in tensor.selectors}
    names |= {name for tap in taps for selectors, *_ in account.absent_from(tap) for name in selectors}
    names |= {name for tap in taps for name in call_names(tap)}
    for glob in ignore:
        if not is_named(names, [glob]):
            close = difflib.get_close_matches(glob, sorted(names), n=1)
            remedy = f"Did you mean {close[0]}?" if close else "The names are in the taps' tap.json files."
            raise IncomparableError(f"--ignore {glob} matches nothing in either tap. {remedy}")


def _incomparable(walk: Walk) -> str | None:
    """Why the two passes are not of the same thing, if so."""
    sides, first = walk.sides, walk.first
    sound = [item for item in walk.up_to_first if item.pair.ours.is_float or item is first]
    if first and len(sound) == 1 and not first.pair.is_near and first.pair.ground != Ground.CONTENT:
        sound = []
    if (first or not sound) and _have_other_tokens(*sides):
        return (
            f"{sides[0].path} and {sides[1].path} were given other tokens. Feed both models the same batch, or one of "
            "them whole samples of it, or decode the same tokens with a cache."
        )
    paired = pairing.ends_of(item.pair for item in sound)
    ends = {it.side: it.place for it in (first.pair.ends if first else ())}
    landmarks = pairing.without(walk.spared, *(side.landmarks for side in sides))
    wanted = [[it for it in own if it.place <= ends.get(it.side, math.inf) and not it.is_ignored] for own in landmarks]
    counts = [(len(paired.intersection(own)), len(own)) for own in wanted]
    shares = sorted((found + 1) / (total + 1) if first else found / max(total, 1) for found, total in counts)
    if sound and shares[1] >= 1 / 2 and shares[0] >= 1 / 8:
        return None
    told = " and ".join(
        f"{len(paired.intersection(side.landmarks))} of {len(side.landmarks)} in {side.path}{side.tensors[0].on_rank}"
        for side in sides
    )
    return (
        f"too few pairs: of the outputs of modules with weights, {told} have a partner. Give both models the same "
        "weights and the same input, and turn dropout off. Modules under torch.compile are not seen, so set "
        "TORCH_COMPILE_DISABLE=1 for those."
    )


def _have_other_tokens(ours: Side, theirs: Side) -> bool:
    """Tokens are looked up in a table, so other ones would look like a wrong table."""
    given = [
        [np.sort(it.values(), None).tolist() for it in side.tensors if it.enters_weights and "int" in it.dtype]
        for side in (ours, theirs)
    ]
    return all(given) and given[0][0] not in given[1] and given[1][0] not in given[0]
