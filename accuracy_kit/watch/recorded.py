"""Explain a recorded run's first NaN or spike, by running it again up to that step under watch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from accuracy_kit import checks
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import RecordError
from accuracy_kit.launch.folders import workspace
from accuracy_kit.records.schema import Record
from accuracy_kit.verdicts import weigh
from accuracy_kit.watch import incidents
from accuracy_kit.watch.incidents import Incident
from accuracy_kit.watch.plan import NON_FINITE, SPIKE, UNREPEATABLE, Plan
from accuracy_kit.workflows import replay
from accuracy_kit.workflows.trials import Say, Trial


def explain(
    run: Record, profile: str | None, consent: Callable[[dict[str, Any]], None], say: Say
) -> tuple[Incident, Path | None] | None:
    """With the incident's folder. None if the run has neither a NaN nor a spike."""
    if not run.metadata.is_run or not (trouble := checks.first_trouble(run.scan)):
        return None
    step, rise = trouble
    trial = replay.trial_of(run, replay.profile_of(run, profile), run)
    replay.require_command(trial, run)
    if code := replay.foreign_code(trial):
        consent(code)
    trial.say_limits(say)
    with workspace(None, f"{trial.checked()[0]}-explain") as folder:

        def repeated(label: str, trial: Trial) -> Record:
            say(f"running {folder / label}")
            return trial.until(step).run(folder / label)

        # A trial's writes outside its own run are discarded.
        plan = Plan(
            str((folder / "watched").absolute()), label := "watched", explained_step=step, rise=rise and list(rise)
        )
        again = repeated(label, replace(trial, variables={**trial.variables, **plan.as_variable()}))
        place, incident = next(incidents.all_in(plan.folder), (None, None))
        if (apart := _first_apart(again, run, step)) is None and incident:
            return incident, place
        if incident and incident.code == (SPIKE if rise else NON_FINITE):
            incident.limits.append(f"the repeat meets it too, but differs from the run from step {apart} on")
            return incident, place
        if apart is None or _first_apart(repeated("repeated", trial), again, step) is not None:
            why = "does not show it before the update" if apart is None else "gives other bits each time"
            raise RecordError(f"{run.path} goes wrong at step {step}, but a repeat {why}. Run the job under `watch`.")
    what = f"the {rise.what} is {rise.value:.4g}" if rise else "a loss or a gradient is not finite"
    cause = (
        f"two repeats agree with each other, and differ from the run from step {apart} on. So its code, data or "
        "environment have changed since, or its hardware erred"
    )
    symptom = SPIKE if rise else NON_FINITE
    return Incident(UNREPEATABLE, step, f"{what} in the run, and not in a repeat", symptom=symptom, cause=cause), None


def _first_apart(one: Record, other: Record, last: int) -> int | None:
    """A NaN's bits may differ, so the last step counts only by its inputs."""
    differences = weigh(one.whole(), other.whole(), Scope(steps=last, only=("input", "loss", "grad"))).differences
    return int(differences.steps.min()) if len(differences) else None
