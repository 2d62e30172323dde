"""Compare any two sources: hand the features' parts to the core."""

import dataclasses

from accuracy_kit import checkpoints, checks, logs
from accuracy_kit.compare import compare as core
from accuracy_kit.compare.alignment import Aligned
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.result import Comparison
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.noise import NoiseJudge, NoiseReport, Opinion, same_samples
from accuracy_kit.records.schema import Record


def compare(run: Record, reference: Record, scope: Scope | None = None) -> Comparison:
    """The verdict. Raises IncomparableError when there can be none."""
    return weigh(run, reference, scope).proven()


def weigh(run: Record, reference: Record, scope: Scope | None = None) -> Comparison:
    """What differs, also where not all could be judged."""
    scope = scope or Scope()
    judge = NoiseJudge(_align) if scope.noise else None
    rules = core.Rules(_align, checks.findings_of, checks.notes_on, same_samples, judge)
    comparison = core.weigh(run, reference, scope, rules)
    return comparison.with_detail(NoiseReport(None) if judge and not comparison.looser_verdict else None)


def _align(run: Record, reference: Record, scope: Scope, coverage: Coverage) -> Aligned:
    if not run.metadata.is_run and not reference.metadata.is_run and run.has_steps != reference.has_steps:
        raise IncomparableError(
            f"nothing to compare: {run.path} is {run.metadata.description}, and {reference.path} is "
            f"{reference.metadata.description}. Compare a checkpoint with another, or with a run."
        )
    # Runs may hold a checkpoint too.
    feature = logs if isinstance(run, logs.Log) or isinstance(reference, logs.Log) else checkpoints
    return feature.align(run, reference, scope, coverage)


def opinion_by_noise(run: Record, reference: Record, scope: Scope) -> Opinion | None:
    """What --noise would say. None if the reference has no floor."""
    if not reference.metadata.reruns or not run.metadata.is_run:
        return None
    try:
        return Opinion(compare(run, reference, dataclasses.replace(scope, noise=True, tolerance=None)))
    except IncomparableError as error:
        return Opinion(str(error))
