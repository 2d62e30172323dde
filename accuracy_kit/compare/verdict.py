"""Compare two records. The verdict rests on the rows alone."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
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
class Tally:
    """Counts of rows, except for `steps`: the training steps that had rows to compare."""

    steps: int = 0
    paired: int = 0
    differing: int = 0
    only_in_run: int = 0
    only_in_reference: int = 0
    tolerated: int = 0
    """Those that differ within the tolerance. They are not among the differing."""
    left_out_of_run: int = 0
    left_out_of_reference: int = 0
    ignored: int = 0
    before: int = 0
    """The run's, in the steps before the first that differs."""

    @classmethod
    def of(
        cls, run: Record, reference: Record, found: Differences, first_step: int, tolerated: int, ignored: int
    ) -> "Tally":
        steps = found.run["step"].to_numpy()
        return cls(
            int((pc.unique(found.run["step"]).to_numpy() >= first_step).sum()),
            found.paired,
            len(found),
            found.only_in_run,
            found.only_in_reference,
            tolerated,
            len(run.rows) - len(found.run),
            len(reference.rows) - len(found.reference),
            ignored,
            int((steps < found.steps[0]).sum()) if len(found) else len(steps),
        )

    def __add__(self, later: "Tally") -> "Tally":
        total = Tally(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(later)))
        return dataclasses.replace(total, before=self.before) if self.differing else total


@dataclass(frozen=True)
class Comparison:
    run: Record
    reference: Record
    differences: Differences
    first_step: int
    last_step: int
    tally: Tally
    findings: list[Finding] = field(default_factory=list)
    is_run_sound: bool = True
    """Whether the run by itself shows no fault."""
    approximations: Sequence[str] = ()
    """Why a match is not bit for bit."""
    one_sided_steps: tuple[int, int] = (0, 0)
    """How many steps only the run recorded, and only the reference."""
    notes: Sequence[str] = ()
    tensors: Sequence[TensorDifference] = ()
    micro_batches: int = 1

    @property
    def left_out(self) -> dict[str, int]:
        """How many rows of each side were not compared."""
        return {"run": self.tally.left_out_of_run, "reference": self.tally.left_out_of_reference}

    @property
    def verdict(self) -> str:
        return "diverged" if len(self.differences) else "within_tolerance" if self.approximations else "identical"

    @property
    def passed(self) -> bool:
        return not len(self.differences) and all(finding.allowed for finding in self.findings)

    @property
    def steps(self) -> int:
        return self.tally.steps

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


def compare(
    run: Record, reference: Record, scope: Scope | None = None, findings: Sequence[list[Finding]] = ()
) -> Comparison:
    """Raises IncomparableError when there can be no verdict. `findings` are each side's own, if they are known."""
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
    examined = tensors.examine(differences, ours, theirs, scope.tolerance)
    causes = list(tensors.findings(differences, examined, last_step))
    # A cause is read off the first difference, which a narrowed view may hide.
    if not scope.only and run.metadata.form == reference.metadata.form == "run":
        causes += causes_of(differences, run.metadata)
    notes = [*aligned.notes, *dict.fromkeys(note for side in (run, reference) for note in side.metadata.notes)]
    asked = [f"rtol = {scope.tolerance.rtol:g} and atol = {scope.tolerance.atol:g}"] if scope.tolerance else []
    of_run, of_reference = findings or (findings_of(run), findings_of(reference))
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
        Tally.of(run, reference, differences, first_step, near, aligned.ignored),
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


def _changes(reference: Mapping[str, Any], run: Mapping[str, Any]) -> list[Change]:
    keys = {**reference, **run}
    return [Change(key, reference.get(key), run.get(key)) for key in keys if reference.get(key) != run.get(key)]
