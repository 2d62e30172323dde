"""Checks that need no baseline."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accuracy_kit.compare import seeding
from accuracy_kit.compare.result import Comparison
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

Outcome = tuple[str, Comparison]


class Checks(NamedTuple):
    repeat: bool
    resume: int | None
    vary: list[str]
    against: str | None
    build: str | None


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
    if checks.build and checks.against is None:
        raise ProfileError("--build applies to --against. Add that, or drop it.")
    trial.say_limits(say)
    with ExitStack() as stack:
        if checks.against is not None:
            repository = stack.enter_context(revisions.repository(checks.build))
            commits = {"working-tree": repository.working_tree(), "revision": repository.resolve(checks.against)}
        runner = _Runner(stack.enter_context(workspace(out, f"{name}-verify")), say, trial, profile)
        if checks.repeat or checks.resume or variant:
            straight = runner.run(trial, "straight")
            if checks.repeat:
                yield "repeat", runner.repeat(straight)
            if checks.resume:
                yield "resume", runner.resume(straight, checks.resume).proven()
            if variant:
                result = _held_against(runner.run(variant, "varied"), straight, trial, scope, say)
                changes = secrets.without_secrets([f"{name}={value}" for name, value in variant.variables.items()])
                notes = [f"varied the environment variable {change}" for change in changes]
                yield "vary", _with_notes(result, *notes)
        if checks.against is not None:
            with repository.checkout(commits["working-tree"]) as tree:
                changed = runner.run(replace(trial, tree=tree), "working-tree")
            with repository.checkout(commits["revision"]) as tree:
                earlier = replace(trial, tree=tree)
                result = _held_against(changed, runner.run(earlier, "revision"), earlier, scope, say)
            if commits["working-tree"] == commits["revision"]:
                result = _with_notes(result, f"the working tree is {checks.against} itself: git sees no change in it")
            yield "against", result


def _held_against(run: Record, reference: Record, trial: Trial, scope: Scope, say: Say) -> Comparison:
    """`trial` made the reference. No rerun is made if the bits agree, and one pair if its floor is enough to pass."""
    if not scope.noise:
        return compare(run, reference, for_tolerance(scope, reference))
    with suppress(IncomparableError):
        if not len((same := compare(run, reference, replace(scope, noise=False))).differences):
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
    return replace(comparison, notes=[*comparison.notes, *notes])


def _variant(trial: Trial, profile: Profile | CommandProfile, assignments: list[str]) -> Trial | None:
    if not assignments:
        return None
    variant = trial.varied(assignments)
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


class _Runner(NamedTuple):
    folder: Path
    say: Say
    trial: Trial
    profile: Profile | CommandProfile

    def run(self, trial: Trial, label: str) -> Record:
        self.say(f"running {self.folder / label}")
        try:
            return trial.run(self.folder / label)
        except TrainingError as error:
            raise TrainingError(f"the {label} run failed: {error}") from None

    def repeat(self, straight: Record) -> Comparison:
        """A third run with other seeds of ours shows whether the script would repeat without the kit."""
        message = "two runs of the same code part at step {step}; the first unstable thing is {kind} {name}"
        result = resuming.as_repeat(compare(self.run(self.trial, "repeated"), straight), message)
        variables = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "random"), **self.trial.variables}
        reseeded = replace(self.trial.with_settings(seed=self.profile.seed ^ 1), variables=variables)
        return self._with_seed_note(result, "repeat", lambda: weigh(self.run(reseeded, "reseeded"), straight))

    def resume(self, straight: Record, step: int) -> Comparison:
        """A real job's new process would not draw again what the first drew without a seed, so that is tried too."""
        if step >= (last := straight.metadata.steps):
            raise ProfileError(f"--resume {step} leaves none of the {last} steps. Give an earlier step.")

        def reseeded() -> Comparison:
            (folder := self.folder / "reseeded-resume").mkdir()
            return self._replace(folder=folder)._stop_and_resume(straight, step, self.profile.seed ^ 1)

        return self._with_seed_note(self._stop_and_resume(straight, step, self.profile.seed), "resume", reseeded)

    def _stop_and_resume(self, straight: Record, step: int, later_seed: int) -> Comparison:
        trial, profile, folder = self.trial, self.profile, self.folder.absolute()
        stopping, resumed = trial.with_settings(steps=step), trial.with_settings(resume=str(folder / "stopped"))
        if isinstance(profile, CommandProfile):
            save, load = (
                _filled_in(command, profile.command, str(folder / "checkpoint"), step)
                for command in (profile.resume.save or profile.command, profile.resume.load)
            )
            stopping = stopping.with_settings(command=save, checkpoint="")
            resumed = trial.with_settings(command=load, first_step=step, steps=straight.metadata.steps, seed=later_seed)
        with guard.layer(self.folder) as layer:
            stopped = self.run(replace(stopping, layer=layer), "stopped")
            before = resuming.until_the_stop(stopped, straight)
            if len(before.differences):
                return before
            continued = self.run(replace(resumed, layer=layer), "resumed")
        return resuming.after_the_stop(continued, stopped, straight)

    def _with_seed_note(self, result: Comparison, deed: str, reseeded: Callable[[], Comparison]) -> Comparison:
        if len(result.differences) or not isinstance(self.profile, CommandProfile) or not self.profile.deterministic:
            return result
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


def _filled_in(template: Sequence[str], command: Sequence[str], checkpoint: str, step: int) -> list[str]:
    words = [word for part in template for word in (command if part == "{command}" else [part])]
    return [word.replace("{checkpoint}", checkpoint).replace("{step}", str(step)) for word in words]
