"""What records must be, and have in common, before they can give a verdict or become a baseline."""

from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc

from accuracy_kit.compare.scope import Scope
from accuracy_kit.compare.unseen import unseen_in
from accuracy_kit.errors import IncomparableError, suggest
from accuracy_kit.launch.provenance import VOLATILE
from accuracy_kit.records.schema import Metadata, Record

_WAY_TO_A_NORM = " torch's clip_grad_norm_ gives a norm, and with a threshold of inf it only measures."


def require_whole(record: Record, steps: int | None = None) -> None:
    """With `steps`, it need only be whole so far."""
    metadata = record.metadata
    if steps and metadata.is_run and metadata.steps >= steps > metadata.first_step:
        return
    if not metadata.finished:
        remedy = f". Give a whole log, or compare the whole steps with --steps {max(metadata.steps, 1)}."
        if record.knows_its_steps:
            way = f", or compare those with --steps {metadata.steps}" if metadata.steps > metadata.first_step else ""
            remedy = f"\nMake the run again{way}. `accuracy-kit show` prints what it holds."
        problem = f"is unfinished, with {metadata.steps} whole steps: {metadata.failure}"
        raise IncomparableError(f"{record.path} {problem}{remedy}")
    if not metadata.is_run and not record.size:
        why = "".join(f" ({note})" for note in metadata.notes)
        raise IncomparableError(
            f"{record.path} is empty: it holds no value{why}, so there is nothing to compare. Check the file."
        )
    if not record.size or (metadata.steps <= metadata.first_step and record.has_steps):
        raise IncomparableError(
            f"{record.path} is empty: it holds no training step, so there is nothing to compare. "
            "Record at least one optimizer step."
        )


def require_reproducible_norm(record: Record, other: Record | None = None) -> None:
    """In accuracy mode a float norm is refused even if it matched: the next layout would change it."""
    demanding = [side.path for side in (record, other) if side and side.metadata.profile.get("accuracy_mode")]
    metadata = record.metadata
    if (
        demanding
        and metadata.is_run
        and metadata.clips is not False
        and metadata.capabilities.get("reproducible_norm") is not True
    ):
        clips = "does not say whether it clips" if metadata.clips is None else "clips its gradients"
        raise IncomparableError(
            f"{record.path} {clips}, and has no proven reproducible norm, which the accuracy mode of {demanding[0]} "
            'demands. Make that run again without clipping, or with the exact norm: components.norm = "exact", or '
            "accuracy_kit.clip_grad_norm_ in your own script."
        )


def require_kinds(record: Record, other: Record | None = None) -> None:
    """What either profile requires must be on both sides, or it would not be compared."""
    for demanding in (record, other) if record.metadata.is_run else ():
        required = demanding.metadata.profile.get("require_kinds", ()) if demanding else ()
        if demanding and (missing := [kind for kind in required if kind not in record.kinds]):
            why = "".join(f" For {kind}, {reason}." for kind, reason in unseen_in(record) if kind in missing)
            why += _WAY_TO_A_NORM * ("grad_norm" in missing and not why)
            raise IncomparableError(
                f"{record.path} has no {' or '.join(missing)} rows, which require_kinds of {demanding.path} demands."
                f"{why} Make the run again with them, or take them out of require_kinds."
            )


def require_same(run: Record, reference: Record, keys: Sequence[str]) -> None:
    ours, theirs = circumstances(run.metadata), circumstances(reference.metadata)
    for key in keys:
        if key not in ours | theirs:
            raise IncomparableError(f"--require-same {key}: neither record has that key. {suggest(key, ours | theirs)}")
        if ours.get(key) is None or ours.get(key) != theirs.get(key):
            raise IncomparableError(
                f"{key} must be known and the same, but it is {ours.get(key)!r} in {run.path} and "
                f"{theirs.get(key)!r} in {reference.path}. Make both runs alike, or drop --require-same {key}."
            )
    if "commit" in keys and ours.get("uncommitted") != theirs.get("uncommitted"):
        raise IncomparableError(
            f"{run.path} and {reference.path} have the same commit, but different uncommitted changes. "
            "Make both runs from the same tree, or drop --require-same commit."
        )


def circumstances(metadata: Metadata) -> dict[str, Any]:
    """The environment and provenance, less what differs between any two runs."""
    return {key: value for key, value in (metadata.environment | metadata.provenance).items() if key not in VOLATILE}


def step_range(run: Record, reference: Record, scope: Scope) -> tuple[int, int]:
    if not (run.has_steps and reference.has_steps):
        return run.metadata.steps + 1, run.metadata.steps
    for side in (run, reference):
        if not side.knows_its_steps and (not scope.steps or side.metadata.steps < scope.steps):
            require_whole(side)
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
    present = run.kinds | reference.kinds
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
    if kinds and not run.knows_its_steps:
        raise IncomparableError(
            f"{run.path} and {reference.path} have lines of {run.metadata.ranks} and {reference.metadata.ranks} ranks, "
            "which cannot be paired. Give the logs of all ranks, from runs with one layout."
        )
    if kinds:
        others = [kind for kind in pc.unique(run.rows["kind"]).to_pylist() if kind not in kinds]
        raise IncomparableError(
            f"the runs have {run.metadata.ranks} and {reference.metadata.ranks} ranks, so their per-rank "
            f"{', '.join(sorted(kinds))} rows cannot be paired. Leave those out with --only {','.join(others)}, "
            "or compare with --noise, which pools them."
        )
