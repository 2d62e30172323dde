"""Train to the step that is audited, in a trial, and collect what the ranks found."""

import glob
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from accuracy_kit.audit import verdict
from accuracy_kit.audit.results import EXPERIMENTS, Plan
from accuracy_kit.checks import review_of
from accuracy_kit.errors import ProfileError, TrainingError, listed, suggest
from accuracy_kit.launch import command, folders
from accuracy_kit.launch.protocol import AUDIT_VARIABLE
from accuracy_kit.profile import files
from accuracy_kit.profile.settings import CommandProfile
from accuracy_kit.readers.runs import stored
from accuracy_kit.records import store
from accuracy_kit.records.schema import Record
from accuracy_kit.workflows.run import Request, under_torchrun
from accuracy_kit.workflows.trials import Say, Trial

_USUAL_STEP = 3  # by then a warm-up has left 0, and a stale cache has had updates to miss
_STEPS_TO_SETTLE, _MOST_RERUNS = 17, 2
_TIMEOUT = 1800  # no step ends while the experiments run


def audit(
    request: Request,
    step: int | None,
    draws: bool,
    skipped: Sequence[str],
    say: Say,
    quote: Callable[[Exception], None],
) -> verdict.Audit:
    """`quote` is given the error of a run that failed, which has the training's output."""
    for name in skipped:
        if name not in EXPERIMENTS:
            raise ProfileError(f"--skip {name}: there is no such experiment. {suggest(name, EXPERIMENTS)}")
    if under_torchrun():
        raise ProfileError("audit starts the ranks itself. Write `accuracy-kit audit -- torchrun ...`.")
    file = None if request.profile is None else files.find(request.profile)
    trial = Trial(file, request.overrides, request.device, request.inject)
    name, profile = trial.checked()
    if step is None and not isinstance(profile, CommandProfile) and profile.resume:
        raise ProfileError(f"{name} resumes from {profile.resume}. Give --step with a step after that checkpoint's.")
    first = profile.first_step if isinstance(profile, CommandProfile) else 0
    last = profile.steps
    plan = plan_for(step, first, last, draws)
    if isinstance(profile, CommandProfile):
        trial = trial.with_settings(checkpoint="")  # it is stopped before it saves one
    if "timeout" not in profile.model_fields_set:
        trial = trial.with_settings(timeout=_TIMEOUT)
    out = folders.claim_empty(request.out, f"{name}-audit")
    trial.say_limits(say)
    say(f"auditing step {plan.step} of {name}")
    record, error = _attempt(trial, plan, skipped, out)
    for _ in range(_MOST_RERUNS):
        # Only a run tells how many steps a script takes, where one resumes by itself, and which have finite numbers.
        first, reached = record.metadata.first_step or first, record.metadata.steps
        if (record.metadata.failure or "").startswith(command.too_few_steps(reached, plan.last_step)):
            last = reached
        fitted = plan_for(step, first, last, draws)
        fitted = fitted if step else _with_finite_numbers(record, fitted, last)
        if fitted == plan:
            break
        say(f"that step does not suit the training; auditing step {fitted.step} in another run")
        _clear(out)
        plan, (record, error) = fitted, _attempt(trial, fitted, skipped, out)
    found = verdict.judge(record, plan.step, [], skipped)
    notes = ["only one step was taken, so what goes wrong after an update could not show"] * (
        plan.last_step == first + 1
    )
    shards = [name for outcome in found.experiments for name in outcome.shards]
    if shards and any(finding.code == "replicas-differ" for finding in found.checked):
        say("the ranks hold shards that were cut by hand; auditing again with those declared")
        _clear(out)
        declared = trial.with_settings(**{"record.per_rank": [*profile.record.per_rank, *map(glob.escape, shards)]})
        record, error = _attempt(declared, plan, skipped, out)
        notes.append(f"each rank holds its own shard of {listed(shards, 3)}. For `run`, name them in record.per_rank")
    if error:
        quote(error)
    return verdict.judge(record, plan.step, notes, skipped)


def plan_for(step: int | None, first: int, last: int | None, draws: bool) -> Plan:
    """The training's steps are those after `first`, up to `last` if that is known."""
    if last is not None and last <= first:
        raise ProfileError(
            f"steps = {last} leaves nothing to audit, since the run starts after step {first}. Raise it."
        )
    if step is not None and step <= first:
        raise ProfileError(f"--step {step}: the training is resumed after step {first}. Give {first + 1} or more.")
    if step is not None and last is not None and step > last:
        raise ProfileError(f"--step {step}: the training ends with step {last}. Give {last} or less, or train longer.")
    wanted = step or first + _USUAL_STEP
    end = max(wanted, first + 2)
    end = min(end, last or end)
    return Plan(min(wanted, end), end, draws)


def _with_finite_numbers(record: Record, usual: Plan, last: int | None) -> Plan:
    """The first step with a NaN still has its cause in it. A loss scale that overflows needs time to come down."""
    if spoiled := [
        found.step
        for found in review_of(record).findings
        if found.code == "non-finite" and 0 < found.step <= usual.step
    ]:
        step = max(min(spoiled), record.metadata.first_step + 1)
        return usual._replace(step=step, last_step=step)
    if usual.step in record.skipped_steps.to_pylist():
        later = usual.step + _STEPS_TO_SETTLE
        step = min(later, last or later)
        return usual._replace(step=step, last_step=step)
    return usual


def _attempt(trial: Trial, plan: Plan, skipped: Sequence[str], out: Path) -> tuple[Record, TrainingError | None]:
    planned = replace(trial, variables={AUDIT_VARIABLE: json.dumps(plan._replace(skipped=skipped)._asdict())}).until(
        plan.last_step
    )
    try:
        return planned.run(out), None
    except TrainingError as error:
        if not (out / store.FILE_NAME).exists():
            raise
        return stored(out / store.FILE_NAME), error


def _clear(out: Path) -> None:
    """The folder was new or empty, so all that it holds is the first run's."""
    for path in out.iterdir():
        (shutil.rmtree if path.is_dir() and not path.is_symlink() else Path.unlink)(path)
