"""What a comparison found."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pyarrow.compute as pc

from accuracy_kit.compare import distance, plain_entries, preconditions
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.unseen import Unseen
from accuracy_kit.records import entry_names, token_steps
from accuracy_kit.records.schema import Record, flattened
from accuracy_kit.records.tensor_data import Elements

if TYPE_CHECKING:
    from accuracy_kit.compare.noise.judging import Noise


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    step: int
    allowed: bool = False


class TensorDifference(NamedTuple):
    name: str
    elements: Elements | None
    transformation: tuple[str, str] | None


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
    unseen: Sequence[Unseen] = ()
    noise: "Noise | None" = None
    """Set if the bits differ and were judged against a floor. `differences` then has only what is beyond it."""
    admits_noise: bool = False
    by_noise: "Comparison | str | None" = None
    """For a red bitwise result whose reference has a floor: what --noise gives, or why it gives no verdict."""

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
        return "within_noise" if self.noise else "within_tolerance" if self.approximations else "identical"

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
        if not self._are_runs:
            changes = [Change(*found[1:]) for found in self.plain_changes if entry_names.is_setting(found.name)]
            return sorted(changes, key=lambda change: change.key.count("/"))  # subfolders often repeat them
        ours, theirs = self.run.metadata.profile, self.reference.metadata.profile
        return _changes(_settings(theirs), _settings(ours))

    @property
    def values(self) -> list[Change]:
        """A checkpoint's other numbers and text that differ, such as its epoch or its optimizer's rate."""
        return [Change(*found[1:]) for found in self.plain_changes if not entry_names.is_setting(found.name)]

    @cached_property
    def plain_changes(self) -> list[plain_entries.PlainChange]:
        return list(plain_entries.changes(self.differences, self.run, self.reference))

    @property
    def environment(self) -> list[Change]:
        if not self._are_runs:
            return []
        return _changes(
            preconditions.circumstances(self.reference.metadata), preconditions.circumstances(self.run.metadata)
        )

    @property
    def _are_runs(self) -> bool:
        return self.run.metadata.traits.is_training and self.reference.metadata.traits.is_training

    @property
    def first_loss(self) -> dict[str, Any] | None:
        found = self.differences.first("loss")
        return distance.of_scalar(found) if found else None

    @property
    def first_token(self) -> dict[str, Any] | None:
        found = self.differences.first("token_loss")
        return distance.of_first_token(found) if found else None

    @property
    def unnamed_token(self) -> dict[str, Any] | None:
        """In place of `first_token`, if a side has only a hash of the first tokens' losses that differ."""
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
    return settings


def _changes(reference: Mapping[str, Any], run: Mapping[str, Any]) -> list[Change]:
    keys = {**reference, **run}
    return [Change(key, reference.get(key), run.get(key)) for key in keys if reference.get(key) != run.get(key)]
