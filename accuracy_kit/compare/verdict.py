"""Compare two records. The verdict rests on the rows alone."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from accuracy_kit.compare import gates, tensors
from accuracy_kit.compare.alignment import align
from accuracy_kit.compare.causes import causes_of
from accuracy_kit.compare.comparison import Comparison, Tally
from accuracy_kit.compare.finding import Finding
from accuracy_kit.compare.findings import findings_of, settle
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.scope import Scope
from accuracy_kit.compare.tolerance import tolerated
from accuracy_kit.errors import IncomparableError, suggest
from accuracy_kit.records.schema import KINDS, Record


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
        if side.metadata.form != "log":  # its steps are known only once it is aligned
            gates.require_whole(side)
        gates.require_reproducible_norm(side, other)
    gates.require_same(run, reference, scope.require_same)

    aligned = align(run, reference, scope)
    first_step, last_step = _step_range(aligned.run, aligned.reference, scope)
    ours, theirs = narrowed(aligned.run, aligned.reference, scope)
    _require_rows(ours, theirs, scope)
    _require_pairable_ranks(ours, theirs)
    differences, near = differences_of(ours, theirs, scope)
    tally = whole.tally if whole else Tally.of(run, reference, differences, first_step, near, aligned.ignored)
    if not tally.steps and not tally.differing and first_step <= last_step:
        raise IncomparableError(
            "nothing to compare: the rows that were asked for are all of the initial state. Widen --only or --steps."
        )
    examined = tensors.examine(differences, ours, theirs, scope.tolerance)
    causes = list(tensors.findings(differences, examined, last_step))
    # A cause is read off the first difference, which a narrowed view may hide.
    if not scope.only and run.metadata.form == reference.metadata.form == "run":
        causes += causes_of(differences, run.metadata)
    notes = [*aligned.notes, *dict.fromkeys(note for side in (run, reference) for note in side.metadata.notes)]
    asked = [f"rtol = {scope.tolerance.rtol:g} and atol = {scope.tolerance.atol:g}"] if scope.tolerance else []
    of_run, of_reference = whole.findings if whole else (findings_of(run), findings_of(reference))
    settled = settle([*of_run, *causes], run.metadata)
    settled += [
        dataclasses.replace(finding, message=f"in the reference, {finding.message}")
        for finding in of_reference
        if finding.code not in {ours.code for ours in settled}
    ]
    return Comparison(
        run,
        reference,
        differences,
        first_step,
        last_step,
        tally,
        settled,
        all(finding.allowed for finding in of_run),
        [*asked, *aligned.approximations],
        aligned.one_sided_steps,
        notes,
        examined,
        ours.metadata.micro_batches,
    )


def narrowed(run: Record, reference: Record, scope: Scope) -> tuple[Record, Record]:
    """To the steps and kinds of the scope."""

    def within(side: Record) -> Record:
        steps = side.rows["step"].to_numpy()
        wanted = (steps >= (scope.from_step or -np.inf)) & (steps <= (scope.steps or np.inf))
        if scope.only:
            wanted &= side.is_of(*scope.only)
        if run.metadata.steps != reference.metadata.steps:
            wanted &= ~side.is_of("checkpoint")
        return side if wanted.all() else dataclasses.replace(side, rows=side.rows.filter(wanted))

    return within(run), within(reference)


def differences_of(run: Record, reference: Record, scope: Scope) -> tuple[Differences, int]:
    """And how many more rows differ within the tolerance."""
    differences = Differences(run.rows, reference.rows)
    tensors.match_renamed(differences)
    is_near = tolerated(differences, run, reference, scope.tolerance)
    differences.drop(is_near)
    return differences, int(is_near.sum())


def _step_range(run: Record, reference: Record, scope: Scope) -> tuple[int, int]:
    forms = {run.metadata.form, reference.metadata.form}
    if "checkpoint" in forms:
        return run.metadata.steps + 1, run.metadata.steps
    for side in (run, reference) if "log" in forms else ():
        if not scope.steps or side.metadata.steps < scope.steps:
            gates.require_whole(side)
    earlier, later = sorted((run, reference), key=lambda record: record.metadata.first_step)
    if later.metadata.first_step >= earlier.metadata.steps:
        raise IncomparableError(
            f"nothing to compare: {earlier.path} ends at step {earlier.metadata.steps}, and {later.path} was resumed "
            f"after step {later.metadata.first_step}. Compare runs that have steps in common."
        )
    shorter, longer = sorted((run, reference), key=lambda record: record.metadata.steps)
    last = scope.steps or longer.metadata.steps
    if shorter.metadata.steps < last:
        wanted = f"--steps asks for {last}" if scope.steps else f"{longer.path} has {last}"
        raise IncomparableError(
            f"{shorter.path} is shorter: it has {shorter.metadata.steps} steps, and {wanted}. Run all the steps, "
            f"or compare the common ones by giving `compare` the flag --steps {shorter.metadata.steps}."
        )
    first = scope.from_step or earlier.metadata.first_step + 1
    if later.metadata.first_step >= first:
        raise IncomparableError(
            f"{later.path} was resumed after step {later.metadata.first_step}, so it lacks step {first}. "
            f"Compare the common steps by giving `compare` the flag --from-step {later.metadata.first_step + 1}."
        )
    return first, last


def _require_rows(run: Record, reference: Record, scope: Scope) -> None:
    present = {kind for side in (run, reference) for kind in pc.unique(side.rows["kind"]).to_pylist()}
    absent = [kind for kind in scope.only if kind not in present]
    if absent or not present:
        raise IncomparableError(
            f"nothing to compare: neither record has {' or '.join(absent) or 'any'} rows in the steps asked for. "
            "Widen --only, --steps or --from-step, or narrow --ignore."
        )


def _require_pairable_ranks(run: Record, reference: Record) -> None:
    if run.metadata.ranks == reference.metadata.ranks:
        return
    per_rank = pc.field("rank").is_valid() & ~pc.field("replica")
    kinds = {kind for side in (run, reference) for kind in pc.unique(side.rows.filter(per_rank)["kind"]).to_pylist()}
    if kinds and "log" in (run.metadata.form, reference.metadata.form):
        raise IncomparableError(
            f"{run.path} and {reference.path} have lines of {run.metadata.ranks} and {reference.metadata.ranks} ranks, "
            "which cannot be paired. Give the logs of all ranks, from runs with one layout."
        )
    if kinds:
        others = [kind for kind in pc.unique(run.rows["kind"]).to_pylist() if kind not in kinds]
        raise IncomparableError(
            f"the runs have {run.metadata.ranks} and {reference.metadata.ranks} ranks, so their per-rank "
            f"{', '.join(sorted(kinds))} rows cannot be paired. Leave those out with --only {','.join(others)}."
        )
