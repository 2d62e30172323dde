"""Bring sources of different forms to the rows that both can hold, and say what that leaves out."""

import pyarrow.compute as pc

from accuracy_kit.compare import naming
from accuracy_kit.compare.alignment import checkpoints, companions, curves
from accuracy_kit.compare.alignment.aligned import Aligned
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.readers import alignment_log
from accuracy_kit.records.schema import PLAIN, Record


def align(run: Record, reference: Record, scope: Scope) -> Aligned:
    forms = {run.metadata.form, reference.metadata.form}
    if scope.micro_batches and "log" not in forms:
        raise IncomparableError("--micro-batches applies to alignment logs, and neither side is one. Drop it.")
    if forms <= {"run", "log"}:
        # A log's names come from its lines' positions, so they are settled first.
        return _named(_logs(run, reference, scope) if "log" in forms else Aligned(run, reference), scope)
    if forms <= {"run", "checkpoint"} or "checkpoint" not in forms:
        is_saved = "checkpoint" in forms
        named = _named(companions.align(run, reference, scope) if is_saved else Aligned(run, reference), scope)
        aligned = (checkpoints if is_saved else curves).align(named.run, named.reference, scope)
        return aligned._replace(notes=[*aligned.notes, *named.notes], ignored=named.ignored)
    raise IncomparableError(
        f"nothing to compare: {run.path} is {run.metadata.traits.description}, and {reference.path} is "
        f"{reference.metadata.traits.description}. Compare a checkpoint with another, or with a run."
    )


def _named(aligned: Aligned, scope: Scope) -> Aligned:
    """A glob may match a name before or after it is rewritten."""
    sides = [naming.renamed(naming.without(side, scope.ignore), scope.rename) for side in aligned[:2]]
    run, reference = (naming.without(side, scope.ignore) for side, _ in sides)
    ignored = len(aligned.run.rows) + len(aligned.reference.rows) - len(run.rows) - len(reference.rows)
    if (
        ignored
        and run.metadata.form != "run"
        and all(pc.all(pc.starts_with(side.rows["dtype"], PLAIN), min_count=0).as_py() for side in (run, reference))
    ):
        raise IncomparableError("nothing to compare: --ignore leaves no tensor or loss. Narrow it.")
    note = f"--rename changed {sides[0][1]:,} names of the run and {sides[1][1]:,} of the reference"
    return Aligned(run, reference, [*aligned.notes, *[note] * bool(scope.rename)], ignored=ignored)


def _logs(run: Record, reference: Record, scope: Scope) -> Aligned:
    sides = [alignment_log.of_run(side) if side.metadata.form == "run" else side for side in (run, reference)]
    count = scope.micro_batches or max(side.metadata.micro_batches for side in sides)
    ours, theirs = (alignment_log.regrouped(side, count) for side in sides)
    is_mixed = run.metadata.form != reference.metadata.form
    return Aligned(ours, theirs, ["a log holds per-token and final losses, and nothing else of a run"] * is_mixed)
