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
_STEPS_TO_SETTLE = 17  # a loss scale halves with each overflow
_TIMEOUT = 1800  # no step ends while the experiments run
_ONE_STEP = "only one step was taken, so what goes wrong after an update could not show"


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
    plan = plan_for(step, first, profile.steps, draws)
    if isinstance(profile, CommandProfile):
        # It is stopped before it saves a checkpoint, and the experiments replay it with torch's own kernels.
        trial = trial.with_settings(checkpoint="", numerics="native")
    if "timeout" not in profile.model_fields_set:
        trial = trial.with_settings(timeout=_TIMEOUT)
    out = folders.claim_empty(request.out, f"{name}-audit")
    trial.say_limits(say)
    say(f"auditing step {plan.step} of {name}")
    runs = _Runs(trial, plan._replace(skipped=skipped), out, say)
    # Only a run tells how many steps a script takes, where one resumes by itself, and which have finite numbers.
    first, last = runs.record.metadata.first_step or first, runs.steps_if_too_few or profile.steps
    fitted = plan_for(step, first, last, draws)
    runs.again(fitted.step, fitted.last_step, "that step does not fit the training's")
    spoiled = [found for found in review_of(runs.record).findings if found.code == "non-finite"]
    if step is None and spoiled and first < spoiled[0].step < fitted.step:
        runs.again(spoiled[0].step, spoiled[0].step, "an earlier step has the first NaN, and its cause")
    elif step is None and fitted.step in runs.record.skipped_steps.to_pylist():
        later = min(fitted.step + _STEPS_TO_SETTLE, last or fitted.step + _STEPS_TO_SETTLE)
        runs.again(later, later, "the loss scale has overflowed")
        later = runs.steps_if_too_few or later
        runs.again(later, later, "the training is shorter")
    notes = [_ONE_STEP] if runs.plan.last_step == first + 1 else []
    found = verdict.judge(runs.record, runs.plan.step, notes, skipped)
    shards = [name for outcome in found.experiments for name in outcome.shards]
    if shards and any(finding.code == "replicas-differ" for finding in found.checked):
        runs.declare([*profile.record.per_rank, *map(glob.escape, shards)])
        notes.append(f"each rank holds its own shard of {listed(shards, 3)}. For `run`, name them in record.per_rank")
        found = verdict.judge(runs.record, runs.plan.step, notes, skipped)
    if runs.error:
        quote(runs.error)
    # A NaN that comes of uninitialised memory need not come again.
    is_lost = not any(finding.code == "non-finite" for finding in found.checked)
    return replace(found, checked=[*spoiled, *found.checked]) if is_lost else found


class _Runs:
    """The latest takes the place of those before it."""

    def __init__(self, trial: Trial, plan: Plan, out: Path, say: Say) -> None:
        self._trial, self.plan, self._out, self._say = trial, plan, out, say
        self._run()

    def _run(self) -> None:
        # The folder was new or empty, so all that it holds is an earlier run's.
        for path in self._out.iterdir() if self._out.exists() else ():
            (shutil.rmtree if path.is_dir() and not path.is_symlink() else Path.unlink)(path)
        planned = replace(self._trial, variables={AUDIT_VARIABLE: json.dumps(self.plan._asdict())})
        self.error: TrainingError | None = None
        try:
            self.record: Record = planned.until(self.plan.last_step).run(self._out)
        except TrainingError as error:
            if not (self._out / store.FILE_NAME).exists():
                raise
            self.record, self.error = stored(self._out / store.FILE_NAME), error

    @property
    def steps_if_too_few(self) -> int | None:
        metadata = self.record.metadata
        is_short = (metadata.failure or "").startswith(command.too_few_steps(metadata.steps, self.plan.last_step))
        return metadata.steps if is_short else None

    def again(self, step: int, last_step: int, reason: str) -> None:
        if (step, last_step) != self.plan[:2]:
            self._say(f"{reason}; auditing step {step} in another run")
            self.plan = self.plan._replace(step=step, last_step=last_step)
            self._run()

    def declare(self, per_rank: list[str]) -> None:
        self._say("the ranks hold shards that were cut by hand; auditing again with those declared")
        self._trial = self._trial.with_settings(**{"record.per_rank": per_rank})
        self._run()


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
