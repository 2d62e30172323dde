"""One verdict from what each rank answered, and from what the run's own checks found."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from accuracy_kit.audit import results
from accuracy_kit.audit.results import EXPERIMENTS, Fault, Outcome
from accuracy_kit.checks import review_of
from accuracy_kit.compare.result import Finding
from accuracy_kit.compare.unseen import Unseen, unseen_in
from accuracy_kit.errors import listed
from accuracy_kit.records.schema import Record
from accuracy_kit.reports.comparison import place_of

_SEVERITY = ("inapplicable", "passed", "failed", "unable")
"""Of outcomes that are not red by themselves. An allowed failure on one rank must not hide that another was unable."""
_CHECKS = {
    "token weights": ("token-weights", ("token-weights-differ",)),
    "data of ranks": ("shared-data", ("ranks-share-data",)),
    "updates": ("updates", ("update-wrong", "updates-lost")),
}
"""Each with the name of its check, and its codes."""

Said = TypeVar("Said", bound=Hashable)


@dataclass(frozen=True)
class Audit:
    run: Path
    step: int
    ranks: int
    experiments: Sequence[Outcome]
    checked: Sequence[Finding] = ()
    """What the run's own checks found. The other findings are the experiments' faults."""
    allowed: Collection[str] = ()
    notes: Sequence[str] = ()
    unseen: Sequence[Unseen] = ()
    failure: str | None = None
    """Why the run did not finish."""

    @property
    def status(self) -> int:
        if any(not found.allowed for found in self.checked) or any(map(self.is_red, self.experiments)):
            return 1
        return 2 if self.failure or any(outcome.result == "unable" for outcome in self.experiments) else 0

    def is_red(self, outcome: Outcome) -> bool:
        return _is_red(outcome, self.allowed)


def _is_red(outcome: Outcome, allowed: Collection[str]) -> bool:
    codes = {fault.code for fault in outcome.faults}
    return not codes.issubset(allowed) if codes else outcome.result == "failed"


def judge(record: Record, step: int, notes: Sequence[str] = (), skipped: Collection[str] = ()) -> Audit:
    metadata, review = record.metadata, review_of(record)
    allowed, cause = metadata.profile.get("allow_findings", []), (metadata.failure or "").partition("\n")[0]
    missing = f"the run failed first: {cause}" if cause else "the training ended, and its ranks had not run it"
    answers = [_answers(record.path.parent, rank) for rank in range(metadata.ranks)]
    names = dict.fromkeys([*EXPERIMENTS, *(name for answer in answers for name in answer)])
    experiments = [
        merged([answer.get(name) or Outcome(name, "unable", missing) for answer in answers], allowed) for name in names
    ]
    experiments = [
        Outcome(own.name, "inapplicable", "it was left out by name") if own.name in skipped else own
        for own in experiments
    ]
    notes = [*notes, *(note for outcome in experiments for note in outcome.notes), *review.notes]
    return Audit(
        run=Path(place_of(record)),
        step=step,
        ranks=metadata.ranks,
        experiments=[*experiments, *(_of_check(name, record, review.findings, missing) for name in _CHECKS)],
        checked=review.findings,
        allowed=allowed,
        notes=list(dict.fromkeys(notes)),
        unseen=unseen_in(record),
        failure=metadata.failure,
    )


def _answers(run: Path, rank: int) -> Mapping[str, Outcome]:
    return {outcome.name: outcome for outcome in results.read(run, rank)}


def _of_check(name: str, record: Record, findings: Sequence[Finding], missing: str) -> Outcome:
    """The line of a check that needs no second pass."""
    check, codes = _CHECKS[name]
    account = record.metadata.checked.get(check, {})
    tried, unjudged = account.get("tried"), account.get("unjudged", [])
    if faults := [Fault(found.code, found.message) for found in findings if found.code in codes]:
        return Outcome(name, "failed", tried or "checked as the training ran", account.get("sensitivity"), faults)
    if not record.metadata.finished or not account:
        return Outcome(name, "unable", missing)
    if not tried:
        return Outcome(name, "inapplicable", "; ".join(unjudged))
    return Outcome(name, "passed", "; ".join([tried, *unjudged]), account.get("sensitivity"))


def merged(outcomes: Sequence[Outcome], allowed: Collection[str] = ()) -> Outcome:
    """One experiment's outcomes, in the order of the ranks, as one."""
    ranks = len(outcomes)
    worst_first = sorted(outcomes, key=lambda own: (_is_red(own, allowed), _SEVERITY.index(own.result)), reverse=True)
    worst = worst_first[0]
    alike = [rank for rank, own in enumerate(outcomes) if own.result == worst.result]
    scripts = {_gist(fault): fault.script for own in outcomes[::-1] for fault in own.faults if fault.script}
    faults = [
        Fault(code, _on(holders, ranks) + message, module, scripts.get((code, message, module)))
        for (code, message, module), holders in _holders(map(_gist, own.faults) for own in outcomes).items()
    ]
    return replace(
        worst,
        reason=_on(alike, ranks) + worst.reason,
        sensitivity=max((own.sensitivity for own in outcomes if own.sensitivity is not None), default=None),
        faults=faults,
        notes=[_on(holders, ranks) + note for note, holders in _holders(own.notes for own in outcomes).items()],
        shards=sorted({name for own in outcomes for name in own.shards}),
        picture=next((own.picture for own in worst_first if own.picture), None),
    )


def _gist(fault: Fault) -> tuple[str, str, str | None]:
    """Each rank writes a script of its own for the same fault."""
    return fault.code, fault.message, fault.module


def _holders(by_rank: Iterable[Iterable[Said]]) -> dict[Said, list[int]]:
    holders: dict[Said, list[int]] = {}
    for rank, all_said in enumerate(by_rank):
        for said in dict.fromkeys(all_said):
            holders.setdefault(said, []).append(rank)
    return holders


def _on(some: Sequence[int], ranks: int) -> str:
    return "" if len(some) == ranks else f"on rank{'s' * (len(some) > 1)} {listed(list(map(str, some)))}, "
