"""Train to the step that is audited, in a trial, and collect what the ranks found."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from accuracy_kit.audit import verdict
from accuracy_kit.audit.results import Plan
from accuracy_kit.errors import ProfileError, TrainingError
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
_TIMEOUT = 1800  # no step ends while the experiments run


def audit(
    request: Request, step: int | None, draws: bool, say: Say, quote: Callable[[Exception], None]
) -> verdict.Audit:
    """`quote` is given the error of a run that failed, which has the training's output."""
    if under_torchrun():
        raise ProfileError("audit starts the ranks itself. Write `accuracy-kit audit -- torchrun ...`.")
    file = None if request.profile is None else files.find(request.profile)
    trial = Trial(file, request.overrides, request.device, request.inject)
    name, profile = trial.checked()
    if step is None and not isinstance(profile, CommandProfile) and profile.resume:
        raise ProfileError(f"{name} resumes from {profile.resume}. Give --step with a step after that checkpoint's.")
    first = profile.first_step if isinstance(profile, CommandProfile) else 0
    plan = plan_for(step, first, profile.steps, draws)
    if isinstance(profile, CommandProfile):
        trial = trial.with_settings(checkpoint="")  # it is stopped before it saves one
    if "timeout" not in profile.model_fields_set:
        trial = trial.with_settings(timeout=_TIMEOUT)
    out = folders.claim_empty(request.out, f"{name}-audit")
    trial.say_limits(say)
    say(f"auditing step {plan.step} of {name}")
    record, error = _attempt(trial, plan, out)
    # Only a run tells how many steps a script takes, and where one resumes by itself.
    first, reached = record.metadata.first_step or first, record.metadata.steps
    is_short = (record.metadata.failure or "").startswith(command.too_few_steps(reached, plan.last_step))
    fitted = plan_for(step, first, reached if is_short else profile.steps, draws)
    if fitted != plan:
        say(f"that does not fit the training's steps; auditing step {fitted.step} in a second run")
        _clear(out)
        record, error = _attempt(trial, fitted, out)
    if error:
        quote(error)
    is_lone = fitted.last_step == first + 1
    notes = ["the training has only one step, so what goes wrong after an update could not show"] if is_lone else []
    return verdict.judge(record, fitted.step, notes)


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


def _attempt(trial: Trial, plan: Plan, out: Path) -> tuple[Record, TrainingError | None]:
    planned = replace(trial, variables={AUDIT_VARIABLE: json.dumps(plan._asdict())}).until(plan.last_step)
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
