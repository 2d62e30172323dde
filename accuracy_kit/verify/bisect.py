"""Find the first commit that changed the bits."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from accuracy_kit.compare.result import Comparison
from accuracy_kit.compare.scope import Scope, for_tolerance
from accuracy_kit.errors import AccuracyKitError, IncomparableError, RevisionError
from accuracy_kit.records.schema import Record
from accuracy_kit.verdicts import compare
from accuracy_kit.workflows import revisions
from accuracy_kit.workflows.trials import Say, Trial, gist, last_words


class Bisection(NamedTuple):
    suspects: dict[str, str]
    """Commits and their subjects, newest first. There are several if some could not run."""
    uncommitted: str | None
    """The made-up commit of the working tree's changes, if there is one."""
    comparison: Comparison
    """The newest suspect against the good commit."""
    tested: int
    skipped: dict[str, str]


def bisect(trial: Trial, good: str, bad: str | None, build: str | None, scope: Scope, say: Say) -> Bisection:
    with revisions.repository(build) as repository, tempfile.TemporaryDirectory(prefix="accuracy-kit-") as scratch:
        first, last = repository.resolve(good), repository.working_tree() if bad is None else repository.resolve(bad)
        if first == last:
            raise RevisionError(f"--good {good} is the bad revision itself. Give an older commit.")
        trial.say_limits(say)

        def run(commit: str) -> Record:
            with repository.checkout(commit) as tree, tempfile.TemporaryDirectory(dir=scratch) as out:
                record = replace(trial, tree=tree).run(Path(out))
            return replace(record, path=Path(commit[:10]))

        def end(commit: str, label: str) -> Record:
            say(f"running {label}")
            try:
                return run(commit)
            except AccuracyKitError as error:
                raise RevisionError(f"{label} cannot run, so there is nothing to bisect: {error}") from None

        reference = end(first, f"the good commit {first[:10]}")
        scope = for_tolerance(scope, reference)

        def judge(record: Record) -> Comparison:
            """Commits may differ in how long they train."""
            steps = min(record.metadata.steps, reference.metadata.steps)
            return compare(record, reference, replace(scope, steps=steps))

        if len(judge(end(first, "the good commit again")).differences):
            raise IncomparableError(
                f"the good commit {first[:10]} differs from itself in a repeat, so every commit would look bad. "
                "Find the nondeterminism with `accuracy-kit verify`, or give a tolerance."
            )
        label = "the working tree" if bad is None else f"the bad commit {last[:10]}"
        results = {last: judge(end(last, label))}
        if not len(results[last].differences):
            raise IncomparableError(
                f"{label} gives the same result as {good} does today, so there is no commit to find. If a baseline "
                "differs, `accuracy-kit explain` tells whether the environment changed."
            )
        skipped, tested = {}, 2
        commit = repository.bisect("start", "--no-checkout", last, first, "--")
        while commit:
            try:
                result = judge(run(commit))
                word = "bad" if len(result.differences) else "good"
                results |= {commit: result} if word == "bad" else {}
            except AccuracyKitError as error:
                word, skipped[commit] = "skip", gist(error)
                say(last_words(error))
            say(f"{commit[:10]}  {word:<4}  {repository.subject(commit)}")
            commit, tested = repository.bisect(word, commit), tested + 1
        suspects = {commit: repository.subject(commit) for commit in repository.suspects()}
        uncommitted = last if bad is None and last != repository.resolve("HEAD") else None
        return Bisection(suspects, uncommitted, results[next(iter(suspects))], tested, skipped)
