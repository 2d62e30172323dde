"""Was it the code, the environment or nondeterminism?"""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from accuracy_kit.compare import effects
from accuracy_kit.compare.pairing import Differences
from accuracy_kit.compare.result import Comparison
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import AccuracyKitError, RevisionError, TrainingError
from accuracy_kit.explain.first_operator import Culprit, zoom
from accuracy_kit.launch import provenance
from accuracy_kit.launch.folders import workspace
from accuracy_kit.records.kinds import OUTCOMES
from accuracy_kit.records.schema import Record
from accuracy_kit.verdicts import compare, weigh
from accuracy_kit.workflows import replay, revisions
from accuracy_kit.workflows.leftovers import Leftovers
from accuracy_kit.workflows.trials import Say, Trial, gist, last_words

Cause = Literal["none", "code", "environment", "nondeterminism", "code and environment", "unknown"]
_NO_ENVIRONMENT = "the baseline's environment cannot be reproduced here, so no operator is named"


@dataclass
class Explanation:
    comparison: Comparison
    cause: Cause = "none"
    evidence: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    """What could not be reproduced."""
    culprit: Culprit | None = None
    good_commit: str | None = None


def explain(
    run: Record,
    reference: Record,
    profile: str | None,
    build: str | None,
    consent: Callable[[dict[str, Any]], None],
    say: Say,
) -> Explanation:
    """`consent` hears of code that only a record names, and raises to refuse it."""
    explanation = Explanation(compare(run.whole(), reference.whole()))
    if not len(explanation.comparison.differences):
        return explanation
    file = replay.profile_of(run, profile)
    trials = [replay.trial_of(run, file, reference), replay.trial_of(reference, file, run)]
    replay.require_command(trials[0], run)
    ours, theirs = map(replay.foreign_code, trials)
    if ours:
        consent(ours)
    if theirs and theirs != ours and trials[1].has_its_command:
        consent(theirs)
    trials[0].say_limits(say)
    with ExitStack() as stack:
        folder = stack.enter_context(workspace(None, f"{trials[0].checked()[0]}-explain"))
        explanation.cause = _Inquiry(explanation, stack, folder, build, say).settle(*trials)
    return explanation


class _Apart(NamedTuple):
    """Where two records' values first differ or, if none do, their rows."""

    step: int
    is_after_update: bool
    in_values: bool

    @classmethod
    def of(cls, differences: Differences, counted: np.ndarray) -> "_Apart":
        real = counted & effects.in_values(differences)
        row = differences[int((real if real.any() else counted).argmax())].row
        return cls(row["step"], row["kind"] in OUTCOMES, bool(real.any()))


class _Inquiry:
    def __init__(self, explanation: Explanation, stack: ExitStack, folder: Path, build: str | None, say: Say) -> None:
        self._found, self._stack, self._folder, self._say = explanation, stack, folder, say
        self._evidence, self._limits = explanation.evidence, explanation.limits
        self._run, self._reference = explanation.comparison.run, explanation.comparison.reference
        differences = explanation.comparison.differences
        self._first = _Apart.of(differences, np.ones(len(differences), bool))
        # What follows an update is known to be whole only once the next step is.
        self._last = min(max(self._first.step + self._first.is_after_update, 1), self._run.metadata.steps)
        self._repository: revisions.Repository | None = None
        with suppress(RevisionError):
            self._repository = stack.enter_context(revisions.repository(build))

    def settle(self, ours: Trial, theirs: Trial) -> Cause:
        ours, is_its_code = self._at_its_commit(ours)
        leftovers = Leftovers(self._run)
        with leftovers.blamed():
            again = self._try(replace(ours, leftovers=leftovers), "repeated")
        if self._step_apart(again, self._run):
            return self._settle_unrepeatable(ours, again, is_its_code, leftovers.advice())
        self._evidence.append("a repeat of the run gives the run's bits")
        if not theirs.has_its_command:
            self._limits.append(
                "the baseline's command had other arguments, which it does not store since they might be secrets. "
                "Make a run with them, and give it as the reference"
            )
            return "unknown"
        if cause := self._settle_with_the_same_files(ours, replace(theirs, tree=ours.tree)):
            return cause
        if today := self._baseline_today(replay.in_environment_of(theirs, ours)):
            return self._settle_with_its_commit(ours, theirs, again, *today)
        if _surroundings_differ(self._run, self._reference):
            self._evidence.append("the recorded environments differ")
            self._limits.append(_NO_ENVIRONMENT)
        else:
            self._evidence.append("the recorded environments are the same, so suspect the code or the data")
        return "unknown"

    def _settle_with_its_commit(
        self, ours: Trial, theirs: Trial, again: Record, old: Trial, record: Record, is_exact: bool
    ) -> Cause:
        commit = f"the baseline's commit {str(self._found.good_commit)[:10]}, run in the run's environment,"
        if not self._step_apart(record, self._reference):
            self._zoom(ours, old, self._first, f"{commit} still gives the baseline's bits")
            return "code"
        if not is_exact and not _surroundings_differ(record, self._reference):
            self._limits.append(f"{commit} does not give the baseline's bits, but the baseline had uncommitted changes")
            return "unknown"
        if not self._step_apart(record, self._run):
            self._evidence.append(f"{commit} gives the run's bits, and not the baseline's")
            if (then := replace(theirs, tree=old.tree)) != old and self._is_reference(then, "baseline-as-it-was"):
                self._zoom(old, then, self._first, "in the baseline's own environment, it gives the baseline's bits")
            else:
                self._limits.append(_NO_ENVIRONMENT)
            return "environment"
        if apart := self._step_apart(self._try(old, "baseline-repeated"), record):
            self._zoom(old, old, apart, f"{commit} differs from itself at step {apart.step}")
            return "nondeterminism"
        apart = self._step_apart(again, record)
        self._zoom(ours, old, apart, f"{commit} gives neither the baseline's bits nor the run's")
        return "code and environment"

    def _settle_with_the_same_files(self, ours: Trial, theirs: Trial) -> Cause | None:
        """If the reference's settings or its environment bring its bits back, no commit is needed."""
        here = replay.in_environment_of(theirs, ours)
        what = "the injected fault" if here == replace(ours, inject=here.inject) else "the settings"
        record = self._run if here == ours else self._attempt(here, "with-its-settings")
        if here != ours and record and not self._step_apart(record, self._reference):
            evidence = f"the same files give the reference's bits: the whole difference is in {what}"
            self._zoom(ours, here, self._first, evidence)
            return "code"
        if theirs == here or not self._is_reference(theirs, "in-its-environment"):
            return None
        self._evidence.append("in the reference's environment, the same files give the reference's bits")
        cause: Cause = "code and environment"
        if not record:
            self._limits.append(
                "the reference's settings do not run in the run's environment, so the two are not told apart"
            )
        elif self._step_apart(record, self._run):
            self._evidence.append("its settings in the run's environment give neither side's bits")
        else:
            cause = "environment"
        self._zoom(ours, theirs, self._first)
        return cause

    def _settle_unrepeatable(self, ours: Trial, again: Record, is_its_code: bool, advice: str | None) -> Cause:
        if apart := self._step_apart(self._try(ours, "repeated-again"), again):
            self._zoom(ours, ours, apart, f"two repeats of the run differ from each other at step {apart.step}")
            return "nondeterminism"
        is_baseline = not self._step_apart(again, self._reference)
        self._evidence.append(
            f"two repeats agree with each other{' and the baseline' * is_baseline}, but not with the run"
        )
        self._limits.append("the run's bits cannot be reproduced here")
        if advice:
            self._limits.append(advice)
        elif is_its_code and is_baseline and _surroundings_differ(again, self._run):
            return "environment"
        elif is_its_code:
            self._limits.append(
                "either the difference is rare, or the run read a variable or a file that its record does not hold. "
                "Call explain in the shell that made the run"
            )
        return "unknown"

    def _at_its_commit(self, trial: Trial) -> tuple[Trial, bool]:
        """And whether that is known to be the run's code."""
        commit, uncommitted = _code_of(self._run)
        now = provenance.describe()
        if commit is None or (commit, uncommitted) == (now["commit"], now["uncommitted"]):
            return trial, commit is not None
        if self._repository and not uncommitted:
            try:
                return self._checked_out(trial, commit), True
            except AccuracyKitError as error:
                self._limits.append(str(error))
        self._limits.append("the code has changed since the run, so the working tree stands in for it")
        return trial, False

    def _baseline_today(self, trial: Trial) -> tuple[Trial, Record, bool] | None:
        """A baseline is often made from uncommitted changes, and then committed with them."""
        if not self._repository:
            self._limits.append("there is no git repository here, so the baseline's code cannot be run")
            return None
        commit, uncommitted = _code_of(self._reference)
        blessed_in = self._repository.last_change(self._reference.path)
        candidates = [blessed_in, commit] if uncommitted else [commit, blessed_in]
        problem, ran = "the baseline names no commit", []
        for candidate in dict.fromkeys(filter(None, candidates)):
            try:
                old = self._checked_out(trial, candidate)
                ran.append((candidate, old, self._try(old, f"baseline-at-{candidate[:10]}")))
            except AccuracyKitError as error:
                self._say(last_words(error))
                problem = (
                    f"the baseline's commit {candidate[:10]} cannot be run: {gist(error)}. "
                    "If it lacks files that git does not track, supply them with --build"
                )
                continue
            if self._step_apart(ran[-1][2], self._reference) is None:
                ran = ran[-1:]
                break
        if not ran:
            self._limits.append(problem)
            return None
        self._found.good_commit, old, record = ran[0]
        return old, record, self._found.good_commit == commit and not uncommitted

    def _zoom(self, ours: Trial, theirs: Trial, apart: _Apart | None, *evidence: str) -> None:
        self._evidence.extend(evidence)
        if not apart or not apart.in_values:
            self._limits.append("no operator is named, since no value differs that both sides hold")
            return
        after = self._run.metadata.steps if apart.is_after_update else None
        try:
            self._found.culprit = zoom((ours, theirs), apart.step, self._folder, self._say, after)
        except AccuracyKitError as error:
            self._limits.append(f"no operator is named: {error}")

    def _checked_out(self, trial: Trial, commit: str) -> Trial:
        assert self._repository
        checkout = self._repository.checkout(self._repository.resolve(commit))
        return replace(trial, tree=self._stack.enter_context(checkout))

    def _try(self, trial: Trial, label: str) -> Record:
        """Only as far as the first bad step."""
        self._say(f"running {self._folder / label}")
        return (trial.until(self._last) if self._last < self._run.metadata.steps else trial).run(self._folder / label)

    def _attempt(self, trial: Trial, label: str) -> Record | None:
        """Today's files need not take the reference's flags, and its environment may be gone."""
        try:
            return self._try(trial, label)
        except TrainingError as error:
            self._say(last_words(error))
            return None

    def _is_reference(self, trial: Trial, label: str) -> bool:
        """Whether it runs, and gives the reference's bits."""
        return (record := self._attempt(trial, label)) is not None and not self._step_apart(record, self._reference)

    def _step_apart(self, one: Record, other: Record) -> _Apart | None:
        differences = weigh(one, other, Scope(steps=self._last)).differences
        # Between the steps of its cadence, only a run that ends records its state.
        is_due = self._last % one.metadata.profile.get("record", {}).get("every", 1) == 0
        is_whole = is_due or one.metadata.steps == other.metadata.steps
        counted = (np.minimum(*differences.places) >= 0) | (differences.steps < self._last) | is_whole
        return _Apart.of(differences, counted) if counted.any() else None


def _code_of(record: Record) -> tuple[str | None, str | None]:
    commit, uncommitted = map(record.metadata.provenance.get, ("commit", "uncommitted"))
    return commit if re.fullmatch(r"[0-9a-f]{40,64}", str(commit)) else None, uncommitted


def _surroundings_differ(one: Record, other: Record) -> bool:
    ours, theirs = one.metadata, other.metadata
    is_alike = all(ours.provenance.get(name) == theirs.provenance.get(name) for name in provenance.VARIABLES)
    return not is_alike or ours.environment != theirs.environment
