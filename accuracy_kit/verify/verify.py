"""Checks that need no baseline."""

import dataclasses
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accuracy_kit.compare import seeding
from accuracy_kit.compare.result import Comparison, Finding
from accuracy_kit.compare.scope import Scope, for_tolerance
from accuracy_kit.errors import IncomparableError, ProfileError, TrainingError
from accuracy_kit.launch import guard
from accuracy_kit.launch.folders import workspace
from accuracy_kit.noise import NoiseReport, calibration
from accuracy_kit.profile.settings import CommandProfile, Profile
from accuracy_kit.records import secrets, store, token_steps
from accuracy_kit.records.schema import Record
from accuracy_kit.verdicts import compare, weigh
from accuracy_kit.verify import resuming
from accuracy_kit.workflows import revisions
from accuracy_kit.workflows.trials import Say, Trial

_SEED_EARLIER = "Seed the generators before the first draw, and let nothing depend on the order of a set"


@dataclass(frozen=True)
class Checks:
    repeat: bool = False
    resume: int | None = None
    vary: tuple[str, ...] = ()
    against: str | None = None
    build: str | None = None


class Outcome(NamedTuple):
    check: str
    comparison: Comparison


def verify(trial: Trial, checks: Checks, scope: Scope, out: Path | None, say: Say) -> Generator[Outcome, None, None]:
    """Each outcome as soon as it is known. `scope` applies to `vary` and `against`: the others are bit for bit."""
    if scope.noise:
        trial = trial.with_settings(**{"record.sketches": True, token_steps.KEY: "all"})
    name, profile = trial.checked()
    variant = _variant(trial, profile, checks.vary)
    _require_resumable(profile, checks.resume)
    if (scope.tolerance or scope.only or scope.noise) and not (checks.vary or checks.against):
        raise ProfileError(
            "--noise, --rtol, --atol and --only apply to --vary and --against. Add one of those, or drop them."
        )
    if scope.noise and scope.tolerance:
        raise ProfileError("--noise measures what --rtol and --atol guess. Give one or the other.")
    if checks.build and checks.against is None:
        raise ProfileError("--build applies to --against. Add that, or drop it.")
    trial.say_limits(say)
    with ExitStack() as stack:
        if checks.against is not None:
            repository = stack.enter_context(revisions.repository(checks.build))
            commits = {"working-tree": repository.working_tree(), "revision": repository.resolve(checks.against)}
        runner = _Runner(stack.enter_context(workspace(out, f"{name}-verify")), say)
        if checks.repeat or checks.resume or variant:
            straight = runner.run(trial, "straight")
            if checks.repeat:
                yield Outcome("repeat", _repeat(runner, trial, profile, straight))
            if checks.resume:
                yield Outcome("resume", _resume(runner, trial, profile, straight, checks.resume).proven())
            if variant:
                varied = runner.run(variant, "varied")
                result = _held_against(varied, straight, trial, scope, say)
                changes = secrets.without_secrets([f"{name}={value}" for name, value in variant.variables.items()])
                notes = [f"varied the environment variable {change}" for change in changes]
                yield Outcome("vary", _with_notes(result, *notes))
        if checks.against is not None:
            with repository.checkout(commits["working-tree"]) as tree:
                changed = runner.run(dataclasses.replace(trial, tree=tree), "working-tree")
            with repository.checkout(commits["revision"]) as tree:
                earlier = dataclasses.replace(trial, tree=tree)
                result = _held_against(changed, runner.run(earlier, "revision"), earlier, scope, say)
            if commits["working-tree"] == commits["revision"]:
                result = _with_notes(result, f"the working tree is {checks.against} itself: git sees no change in it")
            yield Outcome("against", result)


def _held_against(run: Record, reference: Record, trial: Trial, scope: Scope, say: Say) -> Comparison:
    """`trial` made the reference. No rerun is made if the bits agree, and one pair if its floor is enough to pass."""
    if not scope.noise:
        return compare(run, reference, for_tolerance(scope, reference))
    with suppress(IncomparableError):
        if not len((same := compare(run, reference, dataclasses.replace(scope, noise=False))).differences):
            return same.with_detail(NoiseReport(None))
    calibrate = calibration()

    def by_floor_of(reruns: Sequence[Record]) -> Comparison:
        store.write(calibrated := calibrate.with_floor(reference, reruns))
        return compare(run, calibrated, scope)

    reruns = calibrate.noisy_reruns(reference, trial, calibrate.RERUNS, say)
    pair = [next(reruns), next(reruns)]
    with suppress(IncomparableError):
        if (result := by_floor_of(pair)).passed:
            return result
    return by_floor_of([*pair, *reruns])


def _with_notes(comparison: Comparison, *notes: str) -> Comparison:
    return dataclasses.replace(comparison, notes=[*comparison.notes, *notes])


class _Runner(NamedTuple):
    folder: Path
    say: Say

    def run(self, trial: Trial, label: str) -> Record:
        self.say(f"running {self.folder / label}")
        try:
            return trial.run(self.folder / label)
        except TrainingError as error:
            raise TrainingError(f"the {label} run failed: {error}") from None


def _variant(trial: Trial, profile: Profile | CommandProfile, assignments: tuple[str, ...]) -> Trial | None:
    if not assignments:
        return None
    variant = trial.varied(list(assignments))
    if variant.device != trial.device and isinstance(profile, CommandProfile):
        raise ProfileError("--vary device: a command chooses its own. Vary a variable, as in CUDA_VISIBLE_DEVICES=.")
    varied = variant.checked()[1]
    if varied.steps != profile.steps:
        raise ProfileError("--vary steps: runs of different lengths give no verdict. Set both with --steps.")
    is_alike = all(os.environ.get(name) == value for name, value in variant.variables.items())
    if varied == profile and variant.device == trial.device and is_alike:
        raise ProfileError(
            f"--vary {' '.join(secrets.without_secrets(assignments))} changes nothing, so it would prove nothing. "
            "Give another value."
        )
    return variant


def _require_resumable(profile: Profile | CommandProfile, step: int | None) -> None:
    if step and profile.steps and step >= profile.steps:
        raise ProfileError(f"--resume {step} leaves none of the {profile.steps} steps to resume. Give an earlier step.")
    if step and isinstance(profile, CommandProfile) and not profile.resume.load:
        raise ProfileError(
            "--resume needs to know how the command resumes. Give its profile a [resume] table, as in\n"
            '    save = ["python", "train.py", "--save", "{checkpoint}", "--save-at", "{step}"]\n'
            '    load = ["python", "train.py", "--load", "{checkpoint}"]'
        )


def _repeat(runner: _Runner, trial: Trial, profile: Profile | CommandProfile, straight: Record) -> Comparison:
    """A third run with other seeds of ours shows whether the script would repeat without the kit."""
    result = _unstable(compare(runner.run(trial, "repeated"), straight))
    if len(result.differences) or not isinstance(profile, CommandProfile) or not profile.deterministic:
        return result
    hashing = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "random")}
    reseeded = dataclasses.replace(trial.with_settings(seed=profile.seed ^ 1), variables=hashing | {**trial.variables})
    return _with_seed_note(result, "repeat", lambda: weigh(runner.run(reseeded, "reseeded"), straight))


def _with_seed_note(result: Comparison, deed: str, reseeded: Callable[[], Comparison]) -> Comparison:
    try:
        apart = reseeded().differences
    except (TrainingError, IncomparableError):
        evidence = "does not get as far"
    else:
        # A generator's state matters only through what is drawn from it.
        if not len(others := np.setdiff1d(np.arange(len(apart)), apart.indices("rng"))):
            return result
        evidence = "differs at step {step}, in {kind} {name}".format(**apart[others[0]].row)
    unseeded = result.reference.metadata.seeded_by_kit
    remedy = f"Seed {seeding.generators_named(unseeded)} in the script" if unseeded else _SEED_EARLIER
    return _with_notes(result, f"only the kit's seed makes this run {deed}: with another, it {evidence}. {remedy}")


def _unstable(comparison: Comparison) -> Comparison:
    if not len(comparison.differences):
        return comparison
    row = comparison.differences[0].row
    message = (
        f"two runs of the same code part at step {row['step']}; the first unstable thing is {row['kind']} {row['name']}"
    )
    return dataclasses.replace(
        comparison, findings=[Finding("nondeterministic", message, row["step"]), *comparison.findings]
    )


def _resume(
    runner: _Runner, trial: Trial, profile: Profile | CommandProfile, straight: Record, step: int
) -> Comparison:
    """A real job's new process would not draw again what the first drew without a seed, so that is tried too."""
    if step >= straight.metadata.steps:
        raise ProfileError(f"--resume {step} leaves none of the {straight.metadata.steps} steps. Give an earlier step.")
    result = _stop_and_resume(runner, trial, profile, straight, step, profile.seed)
    if len(result.differences) or not isinstance(profile, CommandProfile) or not profile.deterministic:
        return result
    apart = runner._replace(folder=runner.folder / "reseeded-resume")
    apart.folder.mkdir()
    return _with_seed_note(
        result, "resume", lambda: _stop_and_resume(apart, trial, profile, straight, step, profile.seed ^ 1)
    )


def _stop_and_resume(
    runner: _Runner, trial: Trial, profile: Profile | CommandProfile, straight: Record, step: int, later_seed: int
) -> Comparison:
    stopping, resumed = (
        trial.with_settings(steps=step),
        trial.with_settings(resume=str((runner.folder / "stopped").absolute())),
    )
    if isinstance(profile, CommandProfile):
        place = str((runner.folder / "checkpoint").absolute())
        save, load = (
            _filled_in(command, profile.command, place, step)
            for command in (profile.resume.save or profile.command, profile.resume.load)
        )
        stopping = stopping.with_settings(command=save, checkpoint="")
        resumed = trial.with_settings(command=load, first_step=step, steps=straight.metadata.steps, seed=later_seed)
    with guard.layer(runner.folder) as layer:
        stopped = runner.run(dataclasses.replace(stopping, layer=layer), "stopped")
        before = resuming.until_the_stop(stopped, straight)
        if len(before.differences):
            return before
        continued = runner.run(dataclasses.replace(resumed, layer=layer), "resumed")
    return resuming.after_the_stop(continued, stopped, straight)


def _filled_in(template: Sequence[str], command: Sequence[str], checkpoint: str, step: int) -> list[str]:
    words = [word for part in template for word in (command if part == "{command}" else [part])]
    return [word.replace("{checkpoint}", checkpoint).replace("{step}", str(step)) for word in words]
