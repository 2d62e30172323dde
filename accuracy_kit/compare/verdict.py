"""Compare two records. The verdict rests on the rows alone."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow.compute as pc

from accuracy_kit.compare import distance, gates, tensors
from accuracy_kit.compare.alignment import align
from accuracy_kit.compare.causes import causes_of
from accuracy_kit.compare.finding import Finding
from accuracy_kit.compare.findings import findings_of, settle
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.scope import Scope
from accuracy_kit.compare.tensors import TensorDifference
from accuracy_kit.compare.tolerance import tolerated
from accuracy_kit.errors import IncomparableError, suggest
from accuracy_kit.records.schema import KINDS, Record, flattened


class Change(NamedTuple):
    key: str
    reference: Any
    run: Any


@dataclass(frozen=True)
class Comparison:
    run: Record
    reference: Record
    differences: Differences
    first_step: int
    last_step: int
    left_out: dict[str, int]
    """How many rows of each side the scope excluded."""
    findings: list[Finding] = field(default_factory=list)
    approximations: Sequence[str] = ()
    """Why a match is not bit for bit."""
    tolerated: int = 0
    """How many rows differ within the tolerance. They are not among the differences."""
    one_sided_steps: tuple[int, int] = (0, 0)
    """How many steps only the run recorded, and only the reference."""
    ignored: int = 0
    notes: Sequence[str] = ()
    tensors: Sequence[TensorDifference] = ()
    micro_batches: int = 1

    @property
    def verdict(self) -> str:
        return "diverged" if len(self.differences) else "within_tolerance" if self.approximations else "identical"

    @property
    def passed(self) -> bool:
        return not len(self.differences) and all(finding.allowed for finding in self.findings)

    @property
    def steps(self) -> int:
        """How many training steps had rows to compare."""
        present = pc.unique(self.differences.run["step"]).to_pylist()
        return sum(step >= self.first_step for step in present)

    @property
    def settings(self) -> list[Change]:
        if not self._are_runs:
            return []
        return _changes(flattened(self.reference.metadata.profile), flattened(self.run.metadata.profile))

    @property
    def environment(self) -> list[Change]:
        if not self._are_runs:
            return []
        return _changes(gates.circumstances(self.reference.metadata), gates.circumstances(self.run.metadata))

    @property
    def _are_runs(self) -> bool:
        return self.run.metadata.form == self.reference.metadata.form == "run"

    @property
    def first_loss(self) -> dict[str, Any] | None:
        found = self.differences.first("loss")
        return distance.of_scalar(found) if found else None

    @property
    def first_token(self) -> dict[str, Any] | None:
        found = self.differences.first("token_loss")
        return distance.of_first_token(found) if found else None


def compare(run: Record, reference: Record, scope: Scope | None = None) -> Comparison:
    """Raises IncomparableError when there can be no verdict."""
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
    ours, theirs = _within(aligned.run, aligned.reference, scope, first_step, last_step)

    differences = Differences(ours.rows, theirs.rows)
    tensors.match_renamed(differences)
    is_near = tolerated(differences, ours, theirs, scope.tolerance)
    differences.drop(is_near)
    examined = tensors.examine(differences, ours, theirs, scope.tolerance)
    causes = list(tensors.findings(differences, examined, last_step))
    # A cause is read off the first difference, which a narrowed view may hide.
    if not scope.only and run.metadata.form == reference.metadata.form == "run":
        causes += causes_of(differences, run.metadata)
    notes = [*aligned.notes, *dict.fromkeys(note for side in (run, reference) for note in side.metadata.notes)]
    asked = [f"rtol = {scope.tolerance.rtol:g} and atol = {scope.tolerance.atol:g}"] if scope.tolerance else []
    return Comparison(
        run,
        reference,
        differences,
        first_step,
        last_step,
        {"run": len(run.rows) - len(ours.rows), "reference": len(reference.rows) - len(theirs.rows)},
        _findings(run, reference, causes),
        [*asked, *aligned.approximations],
        int(is_near.sum()),
        aligned.one_sided_steps,
        aligned.ignored,
        notes,
        examined,
        ours.metadata.micro_batches,
    )


def _findings(run: Record, reference: Record, causes: list[Finding]) -> list[Finding]:
    findings = settle([*findings_of(run), *causes], run)
    return findings + [
        dataclasses.replace(finding, message=f"in the reference, {finding.message}")
        for finding in findings_of(reference)
        if finding.code not in {ours.code for ours in findings}
    ]


def _within(run: Record, reference: Record, scope: Scope, first_step: int, last_step: int) -> tuple[Record, Record]:
    wanted = pc.field("step") <= last_step
    if scope.from_step is not None:
        wanted &= pc.field("step") >= first_step
    if scope.only:
        wanted &= pc.field("kind").isin(scope.only)
    if run.metadata.steps != reference.metadata.steps:
        wanted &= pc.field("kind") != "checkpoint"
    ours, theirs = (dataclasses.replace(side, rows=side.rows.filter(wanted)) for side in (run, reference))
    _require_rows(ours, theirs, scope)
    _require_pairable_ranks(ours, theirs)
    return ours, theirs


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


def _changes(reference: Mapping[str, Any], run: Mapping[str, Any]) -> list[Change]:
    keys = {**reference, **run}
    return [Change(key, reference.get(key), run.get(key)) for key in keys if reference.get(key) != run.get(key)]
