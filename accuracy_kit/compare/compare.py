"""Compare two records. The verdict rests on the rows alone."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from accuracy_kit.compare import earlier_formats, preconditions, savers
from accuracy_kit.compare.alignment import Aligned, align
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.findings.causes import explained
from accuracy_kit.compare.findings.checkpoints import examine, findings_of_tensors, fusions, match_renamed
from accuracy_kit.compare.findings.one_run import findings_of, notes_on, settle
from accuracy_kit.compare.noise.regrouping import has_same_samples
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.result import Comparison, Finding, Tally
from accuracy_kit.compare.scope import Scope, tolerated
from accuracy_kit.compare.unseen import HIDING, refused, unseen_between
from accuracy_kit.errors import IncomparableError, suggest
from accuracy_kit.records.schema import AFTER_A_STEP, FORMAT_VERSION, KINDS, Record

if TYPE_CHECKING:
    from accuracy_kit.compare.noise.judging import Noise

_SAME_SAMPLES = (
    "step {step} has the same samples in both runs, divided or padded otherwise, which changes the rounding. "
    "To see whether it changes more, use --noise"
)


class Whole(NamedTuple):
    """What is known of records that are too large to hold."""

    findings: Sequence[list[Finding]]
    tally: Tally
    coverage: Coverage


def compare(run: Record, reference: Record, scope: Scope | None = None) -> Comparison:
    """The verdict. Raises IncomparableError when there can be none."""
    return weigh(run, reference, scope).proven()


def weigh(run: Record, reference: Record, scope: Scope | None = None, whole: Whole | None = None) -> Comparison:
    """What differs, also where not all could be judged. With `whole`, the records are excerpts."""
    scope = scope or Scope()
    for kind in scope.only:
        if kind not in KINDS:
            raise IncomparableError(f"--only {kind}: there is no such kind. {suggest(kind, KINDS)}")
    for side, other in ((run, reference), (reference, run)):
        if not side.metadata.traits.counts_by_position:  # its steps are known only once it is aligned
            preconditions.require_whole(side, scope.steps)
        preconditions.require_reproducible_norm(side, other)
        preconditions.require_kinds(side, other)
    preconditions.require_same(run, reference, scope.require_same)

    coverage = Coverage()
    if scope.noise:
        from accuracy_kit.compare.noise import judging  # pandas is slow to load

        judging.require_floor(run, reference)
    readers_notes = dict.fromkeys([*run.metadata.notes, *reference.metadata.notes])
    aligned = covered(run, reference, scope, coverage)
    coverage = whole.coverage if whole else coverage
    first_step, last_step = preconditions.step_range(aligned.run, aligned.reference, scope)
    ours, theirs = aligned.run, aligned.reference
    preconditions.require_rows(ours, theirs, scope)
    if not scope.noise:
        preconditions.require_pairable_ranks(ours, theirs)
    differences, near = differences_of(ours, theirs, scope)
    tally = whole.tally if whole else Tally.of(run, reference, differences, first_step, near, aligned.ignored)
    if not tally.steps and not tally.differing and first_step <= last_step:
        raise IncomparableError(
            "nothing to compare: the rows that were asked for are all of the initial state. Widen --only or --steps."
        )
    noise = judged_by_noise(run, reference, scope, coverage) if scope.noise and len(differences) else None
    if noise:
        differences, tally = noise.differences, _tally_of(noise, tally)
    examined = examine(differences, ours, theirs, scope.tolerance)
    notes = [*aligned.notes, *readers_notes, *notes_on(run.metadata)]
    causes = [*findings_of_tensors(differences, examined, last_step), *fusions(differences, ours, theirs, last_step)]
    found, remarks = explained(differences, run.metadata, reference.metadata, bool(scope.only), bool(noise))
    if not noise and (step := _only_rearranged(found, ours, theirs)):
        found, remarks = [], [_SAME_SAMPLES.format(step=step)]
    causes, notes = causes + found, notes + remarks
    asked = [f"rtol = {scope.tolerance.rtol:g} and atol = {scope.tolerance.atol:g}"] if scope.tolerance else []
    of_run, of_reference = whole.findings if whole else (findings_of(run), findings_of(reference))
    unseen = unseen_between(run, reference)
    for kind, reason in refused(unseen, run, scope.allow_unseen):
        if kind in HIDING and _could_matter(kind, run, reference, scope):
            coverage.doubt(f"Unseen {kind}: {reason}", f"To go without it, give `compare` --allow-unseen {kind}")
    if _could_matter("saved", run, reference, scope):
        savers.doubt_exchanged_files(run.metadata, reference.metadata, coverage)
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
        notes=notes,
        tensors=examined,
        unseen=unseen,
        micro_batches=ours.metadata.micro_batches,
        noise=noise,
        admits_noise=scope.noise,
    )


def judged_by_noise(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> "Noise":
    """`coverage` gets what is left out, or in doubt, beyond what `covered` tells it."""
    from accuracy_kit.compare.noise import judging

    whole = covered(run, reference, dataclasses.replace(scope, only=(), steps=None, from_step=None), Coverage())
    end_alike = _end_alike(whole.run, whole.reference)
    return judging.judge(whole.run, whole.reference, coverage, lambda side: _narrowed(side, scope, end_alike))


def _only_rearranged(causes: Sequence[Finding], run: Record, reference: Record) -> int | None:
    """The step at which other inputs are blamed, if they hold the same samples."""
    steps = [cause.step for cause in causes if cause.code == "input-differs"]
    is_pooled_alike = run.metadata.made_in_format == reference.metadata.made_in_format == FORMAT_VERSION
    return steps[0] if steps and is_pooled_alike and has_same_samples(run, reference, steps[0]) else None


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
        bitwise.steps,
        beyond.paired,
        len(beyond),
        beyond.only_in_run,
        beyond.only_in_reference,
        len(noise.rows) - len(beyond),
        bitwise.left_out_of_run + sum(noise.left_out[0].values()),
        bitwise.left_out_of_reference + sum(noise.left_out[1].values()),
        bitwise.ignored,
    )


def _all_findings(of_run: list[Finding], of_reference: list[Finding], run: Record) -> list[Finding]:
    settled = settle(of_run, run.metadata)
    return settled + [
        dataclasses.replace(finding, message=f"in the reference, {finding.message}")
        for finding in of_reference
        if finding.code not in {ours.code for ours in settled}
    ]


def _could_matter(gap: str, run: Record, reference: Record, scope: Scope) -> bool:
    """Against another tool's file, or with --only, no more than certain rows is asked about."""
    are_runs = run.metadata.traits.is_training and reference.metadata.traits.is_training
    return gap == "framework" or (are_runs and (not scope.only or gap in scope.only))


def covered(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Aligned:
    """The rows to be judged. `coverage` gets the ground on which each of the others is left out."""
    aligned = align(*earlier_formats.in_common(run, reference, coverage), scope, coverage)
    sides = aligned.run, aligned.reference
    ours, theirs = (_narrowed(side, scope, _end_alike(*sides)) for side in sides)
    flags = {"--only": scope.only, "--steps": scope.steps, "--from-step": scope.from_step}
    coverage.omit_between(Ground.asked, ", ".join(flag for flag in flags if flags[flag]), sides, (ours, theirs))
    coverage.balance([len(run.rows), len(reference.rows)], [len(ours.rows), len(theirs.rows)])
    return aligned._replace(run=savers.told_apart(ours, theirs), reference=theirs)


def _end_alike(run: Record, reference: Record) -> bool:
    ours, theirs = run.metadata, reference.metadata
    return ours.steps == theirs.steps and ours.finished and theirs.finished


def _narrowed(side: Record, scope: Scope, end_alike: bool) -> Record:
    """To the steps and kinds of the scope. What follows the last of those steps depends on where a run ends."""
    steps = side.rows["step"].to_numpy()
    wanted = (steps >= (scope.from_step or -np.inf)) & (steps <= (scope.steps or np.inf))
    if scope.only:
        wanted &= side.is_of(*scope.only)
    if scope.steps and not end_alike:
        wanted &= ~((steps == scope.steps) & side.is_of("checkpoint", *AFTER_A_STEP))
    return side if wanted.all() else dataclasses.replace(side, rows=side.rows.filter(wanted))


def differences_of(run: Record, reference: Record, scope: Scope) -> tuple[Differences, int]:
    """And how many more rows differ within the tolerance."""
    differences = Differences(run.rows, reference.rows)
    match_renamed(differences)
    is_near = tolerated(differences, run, reference, scope.tolerance)
    differences.drop(is_near)
    return differences, int(is_near.sum())
