"""Hold a run against a reference or its baseline. `run --check`, `compare` and the pytest fixture all come here."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accuracy_kit.baselines import find
from accuracy_kit.compare.compare import compare, opinion_by_noise
from accuracy_kit.compare.result import Comparison
from accuracy_kit.compare.scope import Scope
from accuracy_kit.compare.streaming import compare_streams
from accuracy_kit.compare.unseen import Unseen, refused
from accuracy_kit.errors import IncomparableError
from accuracy_kit.readers.registry import open_one, require_pattern_used
from accuracy_kit.records import large, store
from accuracy_kit.records.schema import SCHEMA, Record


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
        path = run if isinstance(run, Path) else large.path_if_unread(run)
        comparison = self._streamed(path, reference) if path else None
        if comparison is None:
            record = (open_one(run, pattern=self.pattern) if isinstance(run, Path) else run).named(self.name)
            other = open_one(reference, pattern=self.pattern) if reference else self._baseline_of(record)
            require_pattern_used(self.pattern, [record, other])
            comparison = compare(record, other, self.scope)
            if len(comparison.differences) and not self.scope.noise:
                comparison = dataclasses.replace(comparison, by_noise=opinion_by_noise(record, other, self.scope))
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

    def _streamed(self, run: Path, reference: Path | None) -> Comparison | None:
        ours = None if self.in_full or self.scope.noise or self.pattern is not None else _stream(run)
        if not ours or not large.is_large(ours):
            return None
        if reference is None and ours.metadata.finished:
            outline = Record(SCHEMA.empty_table(), ours.metadata, ours.path).named(self.name)
            reference = find.locate(outline, self.baselines)
        theirs = _stream(reference) if reference else None
        if not theirs:
            return None
        comparison = compare_streams(ours, theirs, self.scope)
        if len(comparison.differences) and theirs.metadata.reruns:
            return None  # what --noise would say takes both records whole
        return dataclasses.replace(comparison, run=comparison.run.named(self.name))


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


def _stream(path: Path) -> store.Stream | None:
    file = path / store.FILE_NAME if path.is_dir() else path
    stream = store.Stream(file) if store.is_parquet(file) else None
    return stream if stream and stream.metadata.traits.is_training else None
