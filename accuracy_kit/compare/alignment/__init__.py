"""Bring two sources to the rows that both can hold, and say what that leaves out. Their traits decide how."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow.compute as pc

from accuracy_kit.compare import naming
from accuracy_kit.compare.alignment import checkpoint_files, checkpoints, earlier_readings, incidentals, logs, scalars
from accuracy_kit.compare.coverage import Coverage, Ground
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.readers import alignment_log
from accuracy_kit.records.schema import PLAIN, Record


class Aligned(NamedTuple):
    """Two sides that are ready to be paired."""

    run: Record
    reference: Record
    notes: Sequence[str] = ()
    approximations: Sequence[str] = ()
    """Why a match would not be bit for bit."""
    one_sided_steps: tuple[int, int] = (0, 0)
    ignored: int = 0


def align(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Aligned:
    foreign = [side.metadata.traits for side in (run, reference) if not side.metadata.traits.is_training]
    has_log = any(traits.counts_by_position for traits in foreign)
    if scope.micro_batches and not has_log:
        raise IncomparableError("--micro-batches applies to alignment logs, and neither side is one. Drop it.")
    logs.require_log_for_flags((run, reference), scope)
    if len({traits.has_steps for traits in foreign}) > 1:
        raise IncomparableError(
            f"nothing to compare: {run.path} is {run.metadata.traits.description}, and {reference.path} is "
            f"{reference.metadata.traits.description}. Compare a checkpoint with another, or with a run."
        )
    notes: list[str] = []
    if any(traits.is_printed for traits in foreign):
        named = _named(Aligned(run, reference), scope, coverage)
        sides = earlier_readings.in_common((named.run, named.reference), coverage, notes)
        common = scalars.in_common(*sides, scope, coverage)
        notes += [*common.notes, *named.notes]
        return Aligned(common.run, common.reference, notes, common.approximations, common.lone_steps, named.ignored)
    if has_log:
        # A log's names come from its lines' positions, so they are settled first.
        as_logs = _as_logs(run, reference, scope)
        coverage.omit_between(Ground.not_held, "a run's rows other than losses", (run, reference), as_logs[:2])
        return _named(as_logs, scope, coverage)
    sides = checkpoint_files.files_in_common((run, reference), coverage, notes)
    named = _named(Aligned(*sides), scope, coverage)
    sides = earlier_readings.in_common((named.run, named.reference), coverage, notes)
    sides = incidentals.without_incidentals(sides, coverage, notes)
    if not all(traits.has_steps for traits in foreign):
        sides = checkpoints.tensors_in_common(sides, scope, coverage, notes)
    return Aligned(*sides, [*notes, *named.notes], ignored=named.ignored)


def _named(aligned: Aligned, scope: Scope, coverage: Coverage) -> Aligned:
    """Apply --ignore and --rename. A glob may match a name before or after it is rewritten."""
    run, in_run = naming.renamed(naming.without(aligned.run, scope.ignore), scope.rename)
    reference, in_reference = naming.renamed(naming.without(aligned.reference, scope.ignore), scope.rename)
    run = naming.without(run, scope.ignore)
    reference = naming.without(reference, scope.ignore)
    coverage.omit_between(Ground.asked, "--ignore", aligned[:2], (run, reference))
    ignored = len(aligned.run.rows) + len(aligned.reference.rows) - len(run.rows) - len(reference.rows)
    if ignored and not run.metadata.traits.is_training and _is_all_plain(run) and _is_all_plain(reference):
        raise IncomparableError("nothing to compare: --ignore leaves no tensor or loss. Narrow it.")
    notes = list(aligned.notes)
    if scope.rename:
        notes.append(f"--rename changed {in_run:,} names of the run and {in_reference:,} of the reference")
    return Aligned(run, reference, notes, ignored=ignored)


def _is_all_plain(record: Record) -> bool:
    return pc.all(pc.starts_with(record.rows["dtype"], PLAIN), min_count=0).as_py()


def _as_logs(run: Record, reference: Record, scope: Scope) -> Aligned:
    sides = [alignment_log.of_run(side) if side.metadata.traits.is_training else side for side in (run, reference)]
    micro_batches = scope.micro_batches or max(log.metadata.micro_batches for log in sides)
    ours, theirs = (alignment_log.regrouped(log, micro_batches) for log in sides)
    if run.metadata.traits.is_training or reference.metadata.traits.is_training:
        return Aligned(ours, theirs, ["a log holds per-token and final losses, and nothing else of a run"])
    return Aligned(ours, theirs)
