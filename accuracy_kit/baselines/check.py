"""Hold a run against a reference or its baseline. `run --check`, `compare` and the pytest fixture all come here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accuracy_kit import logs
from accuracy_kit.baselines import find
from accuracy_kit.compare.result import Comparison
from accuracy_kit.compare.scope import Scope
from accuracy_kit.compare.unseen import Unseen, refused
from accuracy_kit.errors import IncomparableError
from accuracy_kit.readers.registry import open_one
from accuracy_kit.readers.runs import is_run
from accuracy_kit.records import store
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
    log_options: logs.Options = field(default_factory=logs.Options)

    def __call__(self, run: Record | Path, reference: Path | None = None) -> Comparison:
        """Raises IncomparableError when there can be no verdict."""
        pattern = self.log_options.pattern
        if isinstance(run, Path):
            run = open_one(run, pattern=pattern or self._kept_pattern(reference))
        record = run.named(self.name)
        other = open_one(reference, pattern=pattern) if reference else self._baseline_of(record)
        record, other = logs.as_told([record, other], self.log_options)
        record, other = (record.whole(), other.whole()) if self.in_full else (record, other)
        comparison = compare(record, other, self.scope)
        if len(comparison.differences) and not self.scope.noise:
            comparison = comparison.with_detail(opinion_by_noise(record, other, self.scope))
        ours, theirs = comparison.run.path, comparison.reference.path
        if ours.resolve() == theirs.resolve() or (ours.exists() and theirs.exists() and ours.samefile(theirs)):
            raise IncomparableError(f"both sides are {ours}, which proves nothing. Give another run as the reference.")
        if self.strict:
            require_all_seen(comparison.run, comparison.unseen, comparison.passed, self.scope.allow_unseen)
        return comparison

    def _kept_pattern(self, reference: Path | None) -> str | None:
        """That by which the baseline was read, which may be the only way to read the run."""
        named = find.of_name(self.name, self.baselines) if self.name else []
        files = [path for path in ([reference] if reference else named) if path.is_file() and is_run(path)]
        return next(filter(None, (logs.pattern_of(store.Stream(path).metadata) for path in files)), None)

    def _baseline_of(self, run: Record) -> Record:
        calibrated = find.calibrated_baseline(run, self.baselines) if self.scope.noise else None
        return calibrated or find.baseline_of(run, self.baselines, self.scope.steps)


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
