"""Hold a run against a reference or its baseline. `run --check`, `compare` and the pytest fixture all come here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accuracy_kit.baselines import find
from accuracy_kit.compare.result import Comparison
from accuracy_kit.compare.scope import Scope
from accuracy_kit.compare.unseen import Unseen, refused
from accuracy_kit.errors import IncomparableError
from accuracy_kit.readers.registry import open_one, require_pattern_used
from accuracy_kit.records.schema import Record
from accuracy_kit.verdicts import compare, opinion_by_noise


@dataclass(frozen=True)
class Check:
    baselines: Path = find.DEFAULT_FOLDER
    name: str | None = None
    """The baseline's name, in place of the profile's."""
    scope: Scope = field(default_factory=Scope)
    strict: bool = False
    """Whether anything unseen gives no verdict."""
    in_full: bool = False
    """Whether to keep every difference, as a picture needs. Otherwise large runs are never loaded whole."""
    pattern: str | None = None
    """The regular expression by which to read a log."""

    def __call__(self, run: Record | Path, reference: Path | None = None) -> Comparison:
        """Raises IncomparableError when there can be no verdict."""
        record = (open_one(run, pattern=self.pattern) if isinstance(run, Path) else run).named(self.name)
        other = open_one(reference, pattern=self.pattern) if reference else self._baseline_of(record)
        require_pattern_used(self.pattern, [record, other])
        record, other = (record.whole(), other.whole()) if self.in_full else (record, other)
        comparison = compare(record, other, self.scope)
        if len(comparison.differences) and not self.scope.noise:
            comparison = comparison.with_detail(opinion_by_noise(record, other, self.scope))
        if _is_one_file(comparison.run.path, comparison.reference.path):
            raise IncomparableError(
                f"both sides are {comparison.run.path}, which proves nothing. Give another run as the reference."
            )
        if self.strict:
            require_all_seen(comparison.run, comparison.unseen, comparison.passed, self.scope.allow_unseen)
        return comparison

    def _baseline_of(self, run: Record) -> Record:
        calibrated = find.calibrated_baseline(run, self.baselines) if self.scope.noise else None
        return calibrated or find.baseline_of(run, self.baselines, self.scope.steps)


def _is_one_file(one: Path, other: Path) -> bool:
    return one.resolve() == other.resolve() or (one.exists() and other.exists() and one.samefile(other))


def require_all_seen(
    run: Record, unseen: Sequence[Unseen], is_passing: bool = True, allowed: Sequence[str] = ()
) -> None:
    if gaps := refused(unseen, run, allowed):
        lines = [
            "--strict refuses a record with unseen parts:",
            *(f"    {kind}: {reason}." for kind, reason in gaps),
            "Follow that advice, or accept a kind with allow_unseen in the profile.",
            *([] if is_passing else ["What was seen does not pass either. Drop --strict to see where."]),
        ]
        error = IncomparableError("\n".join(lines))
        error.results = {"unseen": [gap._asdict() for gap in unseen]}
        raise error
