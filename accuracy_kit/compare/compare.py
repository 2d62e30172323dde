"""Compare two records. The verdict rests on the rows alone."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from accuracy_kit.compare import first_release, preconditions, seeding
from accuracy_kit.compare.alignment import align
from accuracy_kit.compare.findings.changed_weights import changed_weights
from accuracy_kit.compare.findings.checkpoints import examine, findings_of_tensors, fusions, match_renamed
from accuracy_kit.compare.findings.one_run import findings_of, notes_on, settle
from accuracy_kit.compare.findings.two_runs import causes_of
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.result import Comparison, Finding, Tally
from accuracy_kit.compare.scope import Scope, tolerated
from accuracy_kit.compare.unseen import unseen_between
from accuracy_kit.errors import IncomparableError, suggest
from accuracy_kit.records.schema import KINDS, Record
from accuracy_kit.records.token_steps import are_hashed

if TYPE_CHECKING:
    from accuracy_kit.compare.noise.judging import Noise

# The other causes rest on all that came before being bit for bit the same.
_CAUSES_AMID_NOISE = ("input-differs", "lr-differs", "gradient-scaled", "clipping-off")
_HASHED_AMID_NOISE = "tokens' losses that are hashed (record.token_steps) are judged by their norm alone"


class Whole(NamedTuple):
    """What is known of records that are too large to hold."""

    findings: Sequence[list[Finding]]
    tally: Tally


def compare(run: Record, reference: Record, scope: Scope | None = None, whole: Whole | None = None) -> Comparison:
    """Raises IncomparableError when there can be no verdict. With `whole`, the records are excerpts."""
    scope = scope or Scope()
    for kind in scope.only:
        if kind not in KINDS:
            raise IncomparableError(f"--only {kind}: there is no such kind. {suggest(kind, KINDS)}")
    for side, other in ((run, reference), (reference, run)):
        if not side.metadata.traits.counts_by_position:  # its steps are known only once it is aligned
            preconditions.require_whole(side)
        preconditions.require_reproducible_norm(side, other)
        preconditions.require_kinds(side, other)
    preconditions.require_same(run, reference, scope.require_same)

    ours, theirs, release_notes = first_release.reconciled(run, reference)
    if scope.noise:
        from accuracy_kit.compare.noise import floors, judging  # pandas is slow to load

        judging.require_floor(run, reference)
        theirs = floors.widened(theirs)
        last_narrow_step = floors.last_narrow_step(theirs)
    readers_notes = dict.fromkeys([*ours.metadata.notes, *theirs.metadata.notes])
    aligned = align(ours, theirs, scope)
    first_step, last_step = preconditions.step_range(aligned.run, aligned.reference, scope)
    ours, theirs = narrowed(aligned.run, aligned.reference, scope)
    preconditions.require_rows(ours, theirs, scope)
    if not scope.noise:
        preconditions.require_pairable_ranks(ours, theirs)
    differences, near = differences_of(ours, theirs, scope)
    tally = whole.tally if whole else Tally.of(run, reference, differences, first_step, near, aligned.ignored)
    if not tally.steps and not tally.differing and first_step <= last_step:
        raise IncomparableError(
            "nothing to compare: the rows that were asked for are all of the initial state. Widen --only or --steps."
        )
    noise = judging.judge(ours, theirs, last_narrow_step) if scope.noise and len(differences) else None
    if noise:
        differences, tally = noise.differences, _tally_of(noise, tally)
    examined = examine(differences, ours, theirs, scope.tolerance)
    notes = [*release_notes, *aligned.notes, *readers_notes, *notes_on(run.metadata)]
    if noise and any(are_hashed(side.rows).any() for side in (ours, theirs)):
        notes.append(_HASHED_AMID_NOISE)
    causes = [*findings_of_tensors(differences, examined, last_step), *fusions(differences, ours, theirs, last_step)]
    # A cause is read off the first difference, which a narrowed view may hide.
    if noise and not scope.only:
        causes += [cause for cause in causes_of(differences, run.metadata) if cause.code in _CAUSES_AMID_NOISE]
    elif not scope.only and run.metadata.traits.is_training and reference.metadata.traits.is_training:
        changed = changed_weights(differences, run.metadata)
        differences.lead_with(changed.causes)
        causes += [*changed.findings, *causes_of(differences, run.metadata)]
        notes += changed.notes
    if len(differences):
        notes += seeding.notes_on(differences[0].row, run.metadata, reference.metadata)
    asked = [f"rtol = {scope.tolerance.rtol:g} and atol = {scope.tolerance.atol:g}"] if scope.tolerance else []
    of_run, of_reference = whole.findings if whole else (findings_of(run), findings_of(reference))
    return Comparison(
        run,
        reference,
        differences,
        first_step,
        last_step,
        tally,
        findings=_all_findings([*of_run, *causes], of_reference, run),
        is_run_sound=all(finding.allowed for finding in of_run),
        approximations=[*asked, *aligned.approximations],
        one_sided_steps=aligned.one_sided_steps,
        notes=notes,
        tensors=examined,
        unseen=unseen_between(run, reference),
        is_limited_by_release=bool(release_notes),
        micro_batches=ours.metadata.micro_batches,
        noise=noise,
        admits_noise=scope.noise,
    )


def opinion_by_noise(run: Record, reference: Record, scope: Scope) -> Comparison | str | None:
    """What --noise would give, or why it would give no verdict. None if the reference has no floor."""
    if not reference.metadata.reruns or not run.metadata.traits.is_training:
        return None
    try:
        return compare(run, reference, dataclasses.replace(scope, noise=True, tolerance=None))
    except IncomparableError as error:
        return str(error)


def _tally_of(noise: "Noise", bitwise: Tally) -> Tally:
    beyond = noise.differences
    return Tally(
        bitwise.steps - noise.wide_steps,
        int((beyond.run["step"].to_numpy() <= noise.last_step).sum()),
        len(beyond),
        beyond.only_in_run,
        beyond.only_in_reference,
        len(noise.rows) - len(beyond),
        sum(noise.left_out[0].values()),
        sum(noise.left_out[1].values()),
        bitwise.ignored,
    )


def _all_findings(of_run: list[Finding], of_reference: list[Finding], run: Record) -> list[Finding]:
    settled = settle(of_run, run.metadata)
    return settled + [
        dataclasses.replace(finding, message=f"in the reference, {finding.message}")
        for finding in of_reference
        if finding.code not in {ours.code for ours in settled}
    ]


def narrowed(run: Record, reference: Record, scope: Scope) -> tuple[Record, Record]:
    """To the steps and kinds of the scope."""

    def within(side: Record) -> Record:
        steps = side.rows["step"].to_numpy()
        wanted = (steps >= (scope.from_step or -np.inf)) & (steps <= (scope.steps or np.inf))
        wanted &= ~seeding.are_seeded_otherwise(side, run.metadata, reference.metadata)
        if scope.only:
            wanted &= side.is_of(*scope.only)
        if run.metadata.steps != reference.metadata.steps:
            wanted &= ~side.is_of("checkpoint")
        return side if wanted.all() else dataclasses.replace(side, rows=side.rows.filter(wanted))

    return within(run), within(reference)


def differences_of(run: Record, reference: Record, scope: Scope) -> tuple[Differences, int]:
    """And how many more rows differ within the tolerance."""
    differences = Differences(run.rows, reference.rows)
    match_renamed(differences)
    is_near = tolerated(differences, run, reference, scope.tolerance)
    differences.drop(is_near)
    return differences, int(is_near.sum())
