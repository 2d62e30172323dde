"""What a comparison found."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import pyarrow.compute as pc

from accuracy_kit.compare import distance, preconditions
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.pairing import Differences, rows_of
from accuracy_kit.compare.unseen import Unseen
from accuracy_kit.records import token_steps
from accuracy_kit.records.schema import Metadata, Record, flattened

Sections = dict[str, Sequence[str]]
"""A report's lines by their labels."""


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    step: int
    allowed: bool = False


class Change(NamedTuple):
    key: str
    reference: Any
    run: Any


def settle(findings: Iterable[Finding], metadata: Metadata) -> list[Finding]:
    """Keep the earliest of each code, and mark those that the profile accepts."""
    accepted = metadata.profile.get("allow_findings", [])
    earliest: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: (finding.step, finding.code != "non-finite")):
        earliest.setdefault(finding.code, finding)
    return [dataclasses.replace(found, allowed=code in accepted) for code, found in earliest.items()]


class Detail:
    """What a feature adds to a comparison and to its reports."""

    def findings(self, step: int) -> list[Finding]:
        return []

    def settings(self) -> list[Change]:
        return []

    def amend(self, sections: Sections, comparison: "Comparison") -> Sections:
        return sections

    def as_json(self, comparison: "Comparison") -> dict[str, Any]:
        return {}

    def pictures(self) -> dict[str, Any]:
        """For the HTML page."""
        return {}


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
            found.lone[0],
            found.lone[1],
            tolerated,
            max(len(run.rows) - len(found.run), 0),
            max(len(reference.rows) - len(found.reference), 0),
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
    coverage: Coverage
    findings: list[Finding]
    is_run_sound: bool
    """Whether the run by itself shows no fault."""
    approximations: Sequence[str]
    """Why a match is not bit for bit."""
    one_sided_steps: tuple[int, int]
    """How many steps only the run recorded, and only the reference."""
    notes: Sequence[str]
    unseen: Sequence[Unseen]
    looser_verdict: str | None
    """Set if the bits differ and another judge has weighed them. `differences` then has only what it refused."""
    details: Sequence[Detail]
    flags: str
    """Those that a command needs to read the run as it was read here."""

    def with_detail(self, detail: Detail | None) -> Self:
        return dataclasses.replace(self, details=[*self.details, detail]) if detail else self

    @property
    def nondeterministic(self) -> list[str]:
        """The operators of either side that have no deterministic implementation."""
        return sorted({*self.run.metadata.nondeterministic, *self.reference.metadata.nondeterministic})

    @property
    def left_out(self) -> dict[str, int]:
        """How many rows of each side were not compared."""
        return {"run": self.tally.left_out_of_run, "reference": self.tally.left_out_of_reference}

    @property
    def verdict(self) -> str:
        if len(self.differences):
            return "diverged"
        return self.looser_verdict or ("within_tolerance" if self.approximations else "identical")

    @property
    def passed(self) -> bool:
        return not self.is_red and not self.coverage.unjudged

    @property
    def is_red(self) -> bool:
        return bool(len(self.differences)) or not all(finding.allowed for finding in self.findings)

    def proven(self) -> Self:
        """Raises IncomparableError if it is neither red nor a pass."""
        if not self.is_red:
            self.coverage.require_proof(unseen=[gap._asdict() for gap in self.unseen])
        return self

    @property
    def steps(self) -> int:
        return self.tally.steps

    @property
    def settings(self) -> list[Change]:
        if not self.are_runs:
            return [change for detail in self.details for change in detail.settings()]
        return _changes(_settings(self.reference.metadata.profile), _settings(self.run.metadata.profile))

    @property
    def environment(self) -> list[Change]:
        ours, theirs = (preconditions.circumstances(side.metadata) for side in (self.run, self.reference))
        return _changes(theirs, ours) if self.are_runs else []

    @property
    def are_runs(self) -> bool:
        return self.run.metadata.is_run and self.reference.metadata.is_run

    @property
    def first_loss(self) -> dict[str, Any] | None:
        return (found := self.differences.first("loss")) and distance.of_scalar(found)

    @property
    def step_loss(self) -> tuple[int, distance.StepLoss, distance.StepLoss] | None:
        """The first step at which two trainings' losses differ, with the reference's and the run's."""
        first = self.differences.first("loss") if self.are_runs else None
        if not first or first.row["name"].partition("#")[0] != "loss" or any(row and row["replica"] for row in first):
            return None
        step = first.row["step"]
        ours, theirs = (distance.step_losses(rows_of(side, step, "loss")) for side in self.differences.sides)
        return (step, theirs[step], ours[step]) if ours and theirs else None

    @property
    def unnamed_token(self) -> dict[str, Any] | None:
        """In place of the first token, if a side has only a hash of the first tokens' losses that differ."""
        run, reference = self.differences.first("token_loss") or (None, None)
        if not run or not reference or run["shape"] != reference["shape"] or not run["shape"]:
            return None
        sides = {"run": self.run, "reference": self.reference}
        hashed_in = [label for label, side in sides.items() if not token_steps.keeps(side.metadata, run["step"])]
        return {key: run[key] for key in ("step", "name", "rank")} | {"hashed_in": hashed_in} if hashed_in else None


def _settings(profile: Mapping[str, Any]) -> dict[str, Any]:
    settings = flattened(profile)
    for key in ("record.sketches", token_steps.KEY):  # they change no row's digest
        settings.pop(key, None)
    if "command" in settings:
        settings.setdefault("dropout", True)
        settings.setdefault("rollout_lag", 0)
    return settings


def _changes(reference: Mapping[str, Any], run: Mapping[str, Any]) -> list[Change]:
    keys = {**reference, **run}
    return [Change(key, reference.get(key), run.get(key)) for key in keys if reference.get(key) != run.get(key)]
