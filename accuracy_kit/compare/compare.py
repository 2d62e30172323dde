"""Compare two records, window by window. The verdict rests on the rows alone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from accuracy_kit.compare import preconditions, windows
from accuracy_kit.compare.alignment import Align, Aligned, covered
from accuracy_kit.compare.causes.explaining import explained
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.result import Comparison, Detail, Finding, Tally, settle
from accuracy_kit.compare.scope import Scope
from accuracy_kit.compare.unseen import unseen_between
from accuracy_kit.errors import IncomparableError, suggest
from accuracy_kit.records.kinds import KINDS
from accuracy_kit.records.schema import Metadata, Record

Judgement = tuple[Differences, Tally, Detail]


class Judge(Protocol):
    """It gives a looser verdict, under a name of its own, on two whole runs whose bits differ."""

    verdict: str

    def require(self, run: Record, reference: Record) -> None:
        """Raise IncomparableError if it cannot judge these."""

    def __call__(self, run: Record, reference: Record, scope: Scope, coverage: Coverage, tally: Tally) -> Judgement: ...


class Rules(NamedTuple):
    """What the features hand in."""

    align: Align
    findings_of: Callable[[Record], list[Finding]]
    notes_on: Callable[[Metadata], list[str]]
    excuse: Callable[[Sequence[Finding], Aligned], str | None]
    """A harmless reading of what the causes rest on, which then takes their place."""
    judge: Judge | None = None


def weigh(run: Record, reference: Record, scope: Scope, rules: Rules) -> Comparison:
    """What differs, also where not all could be judged. `proven` makes a verdict of it."""
    _require_comparable(run, reference, scope)
    if rules.judge:
        rules.judge.require(run, reference)
    if rules.judge or not (run.metadata.is_run and reference.metadata.is_run):
        run, reference = run.whole(), reference.whole()
    aligned, differences, tally, coverage = _sweep(run, reference, scope, rules.align)
    first_step, last_step = preconditions.step_range(*aligned.sides, scope)
    preconditions.require_rows(*aligned.sides, scope)
    if not rules.judge:
        preconditions.require_pairable_ranks(*aligned.sides)
    if not tally.steps and not tally.differing and first_step <= last_step:
        raise IncomparableError(
            "nothing to compare: the rows that were asked for are all of the initial state. Widen --only or --steps."
        )
    looser, details = None, list[Detail]()
    if rules.judge and len(differences):
        differences, tally, detail = rules.judge(run, reference, scope, coverage, tally)
        looser, details = rules.judge.verdict, [detail]
    details[:0] = aligned.details(differences, scope)
    causes, remarks = explained(differences, run.metadata, reference.metadata, bool(scope.only), bool(looser))
    if not looser and (excuse := rules.excuse(causes, aligned)):
        causes, remarks = [], [excuse]
    of_run, of_reference = rules.findings_of(run), rules.findings_of(reference)
    causes[:0] = [finding for detail in details for finding in detail.findings(last_step)]
    of_readers = dict.fromkeys([*run.metadata.notes, *reference.metadata.notes])
    asked = [f"rtol = {scope.tolerance.rtol:g} and atol = {scope.tolerance.atol:g}"] if scope.tolerance else []
    return Comparison(
        run,
        reference,
        differences,
        first_step,
        last_step,
        tally,
        coverage,
        findings=_all_findings([*of_run, *causes], of_reference, run),
        is_run_sound=all(finding.allowed for finding in of_run),
        approximations=[*asked, *aligned.approximations],
        one_sided_steps=aligned.one_sided_steps,
        notes=[*aligned.notes, *of_readers, *rules.notes_on(run.metadata), *remarks],
        unseen=unseen_between(run, reference, scope, coverage),
        looser_verdict=looser,
        details=details,
        flags=(aligned.run if type(aligned.run) is type(run) else run).flags,
    )


def _require_comparable(run: Record, reference: Record, scope: Scope) -> None:
    for kind in scope.only:
        if kind not in KINDS:
            raise IncomparableError(f"--only {kind}: there is no such kind. {suggest(kind, KINDS)}")
    for side, other in ((run, reference), (reference, run)):
        if side.knows_its_steps:
            preconditions.require_whole(side, scope.steps)
        preconditions.require_reproducible_norm(side, other)
        preconditions.require_kinds(side, other)
    preconditions.require_same(run, reference, scope.require_same)


def _sweep(run: Record, reference: Record, scope: Scope, align: Align) -> tuple[Aligned, Differences, Tally, Coverage]:
    """The counts cover all windows. Of several, the rows and differences are those that a report shows."""
    total, coverage, excerpts = Tally(), Coverage(), windows.Excerpts()
    for count, (window, is_last) in enumerate(windows.paired(run, reference)):
        aligned = covered(*window, scope, of_window := Coverage(), align)
        differences, near = _beyond_tolerance(aligned, scope)
        first_step = scope.from_step or min(side.metadata.first_step for side in aligned.sides) + 1
        first_step = first_step if run.has_steps and reference.has_steps else aligned.run.metadata.steps + 1
        total += Tally.of(*window, differences, first_step, near, aligned.ignored)
        coverage.add(of_window)
        if is_last and not count:
            return aligned, differences, total, coverage
        excerpts.add(window, aligned.sides, differences)
    aligned = covered(*excerpts.of(run, reference), scope, Coverage(), align)
    return aligned, _beyond_tolerance(aligned, scope)[0], total, coverage


def _beyond_tolerance(aligned: Aligned, scope: Scope) -> tuple[Differences, int]:
    """And how many more rows differ within it."""
    differences = aligned.differences()
    differences.drop(is_near := aligned.tolerated(differences, scope))
    return differences, int(is_near.sum())


def _all_findings(of_run: list[Finding], of_reference: list[Finding], run: Record) -> list[Finding]:
    settled = settle(of_run, run.metadata)
    return settled + [
        dataclasses.replace(finding, message=f"in the reference, {finding.message}")
        for finding in of_reference
        if finding.code not in {ours.code for ours in settled}
    ]
