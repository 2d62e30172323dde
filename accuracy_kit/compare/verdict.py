"""Compare two records. The verdict rests on the rows alone."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow.compute as pc

from accuracy_kit.compare import distance, gates
from accuracy_kit.compare.causes import causes_of
from accuracy_kit.compare.finding import Finding
from accuracy_kit.compare.findings import findings_of, settle
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.errors import IncomparableError, suggest
from accuracy_kit.records.schema import KINDS, Record


@dataclass(frozen=True)
class Scope:
    """Which rows to compare. By default, all."""

    only: Sequence[str] = ()
    steps: int | None = None
    from_step: int | None = None
    require_same: Sequence[str] = ()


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

    @property
    def verdict(self) -> str:
        return "diverged" if len(self.differences) else "identical"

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
        return _changes(_flatten(self.reference.metadata.profile), _flatten(self.run.metadata.profile))

    @property
    def environment(self) -> list[Change]:
        return _changes(gates.circumstances(self.reference.metadata), gates.circumstances(self.run.metadata))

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
    gates.require_whole(run)
    gates.require_whole(reference)
    gates.require_reproducible_norm(run, reference)
    gates.require_reproducible_norm(reference, run)
    gates.require_same(run, reference, scope.require_same)
    first_step, last_step = _step_range(run, reference, scope)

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

    differences = Differences(ours.rows, theirs.rows)
    # A cause is read off the first difference, which a narrowed view may hide.
    causes = [] if scope.only else causes_of(differences, run.metadata)
    findings = settle([*findings_of(run), *causes], run)
    findings += [
        dataclasses.replace(finding, message=f"in the reference, {finding.message}")
        for finding in findings_of(reference)
        if finding.code not in {ours.code for ours in findings}
    ]
    left_out = {"run": len(run.rows) - len(ours.rows), "reference": len(reference.rows) - len(theirs.rows)}
    return Comparison(run, reference, differences, first_step, last_step, left_out, findings)


def _step_range(run: Record, reference: Record, scope: Scope) -> tuple[int, int]:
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
            "Widen --only, --steps or --from-step."
        )


def _require_pairable_ranks(run: Record, reference: Record) -> None:
    if run.metadata.ranks == reference.metadata.ranks:
        return
    per_rank = pc.field("rank").is_valid() & ~pc.field("replica")
    kinds = {kind for side in (run, reference) for kind in pc.unique(side.rows.filter(per_rank)["kind"]).to_pylist()}
    if kinds:
        others = [kind for kind in pc.unique(run.rows["kind"]).to_pylist() if kind not in kinds]
        raise IncomparableError(
            f"the runs have {run.metadata.ranks} and {reference.metadata.ranks} ranks, so their per-rank "
            f"{', '.join(sorted(kinds))} rows cannot be paired. Leave those out with --only {','.join(others)}."
        )


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(_flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _changes(reference: Mapping[str, Any], run: Mapping[str, Any]) -> list[Change]:
    keys = {**reference, **run}
    return [Change(key, reference.get(key), run.get(key)) for key in keys if reference.get(key) != run.get(key)]
