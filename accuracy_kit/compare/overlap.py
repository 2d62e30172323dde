"""What two aligned records must have in common to give a verdict."""

import pyarrow.compute as pc

from accuracy_kit.compare import gates
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.schema import Record


def step_range(run: Record, reference: Record, scope: Scope) -> tuple[int, int]:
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


def require_rows(run: Record, reference: Record, scope: Scope) -> None:
    present = {kind for side in (run, reference) for kind in pc.unique(side.rows["kind"]).to_pylist()}
    absent = [kind for kind in scope.only if kind not in present]
    if absent or not present:
        raise IncomparableError(
            f"nothing to compare: neither record has {' or '.join(absent) or 'any'} rows in the steps asked for. "
            "Widen --only, --steps or --from-step, or narrow --ignore."
        )


def require_pairable_ranks(run: Record, reference: Record) -> None:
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
