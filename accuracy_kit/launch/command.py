"""Run the user's own command, with the recorder started in each of its Python processes."""

import importlib.util
import json
import os
import subprocess
import time
from pathlib import Path

from accuracy_kit.launch import protocol
from accuracy_kit.launch.processes import guarding
from accuracy_kit.launch.reference import Failure, OnStep
from accuracy_kit.profile import files
from accuracy_kit.profile.settings import CommandProfile
from accuracy_kit.records import parts, secrets

_POLL = 0.05
_LINGER = 30.0  # how long a command may take to end once its steps are recorded
_LAST_LINES = 20


def determinism_variables(profile: CommandProfile) -> dict[str, str]:
    """Those that must be set before Python starts. The user's own values win."""
    usual = {"PYTHONHASHSEED": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if profile.deterministic else {}
    return {name: os.environ.get(name, value) for name, value in usual.items()}


def supervise_command(profile: CommandProfile, out: Path, on_step: OnStep) -> Failure | None:
    log = out / "logs" / "command.log"
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                profile.command,
                env=_environment(profile, out),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            program, cause = secrets.without_secrets(profile.command)[0], getattr(error, "strerror", error)
            return Failure(f"cannot start {program!r}: {cause}. Check the command.", refused=True)
    try:
        with guarding(process, out):
            problem = _watch(process, profile, out, on_step)
    except KeyboardInterrupt:
        return Failure("the run was interrupted", refused=True)
    if protocol.refusal_path(out).exists():
        return Failure(protocol.refusal_path(out).read_text(), refused=True)
    steps = parts.last_step(out)
    if problem is None and steps <= profile.first_step:
        problem = "the command ended without stepping a torch optimizer, so there is nothing to record"
    elif problem is None and steps < (profile.steps or 0):
        problem = (
            f"the command ended after {steps} steps, and {profile.steps} were asked for. Ask for fewer, or train longer"
        )
    elif problem is None and not protocol.stopped_path(out, 0).exists() and (failed := protocol.failed_trainers(out)):
        problem = f"the process {failed[0]} trained and then failed, although the command itself did not"
    if problem is None:
        return None
    return Failure(f"{problem}. {secrets.text_without_secrets(_end_of(log), profile.command)}")


def _environment(profile: CommandProfile, out: Path) -> dict[str, str]:
    specs = {name: importlib.util.find_spec(name) for name in ("accuracy_kit", "accuracy_kit_kernels")}
    homes = {name: str(Path(spec.origin).parent.parent) for name, spec in specs.items() if spec and spec.origin}
    return {
        **os.environ,
        **determinism_variables(profile),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(files.STARTUP), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "ACCURACY_KIT_PACKAGES": json.dumps(homes),
        protocol.OUT_VARIABLE: str(out.resolve()),
        protocol.PROFILE_VARIABLE: profile.model_dump_json(),
    }


def _watch(process: subprocess.Popen[bytes], profile: CommandProfile, out: Path, on_step: OnStep) -> str | None:
    progress, step, deadline = parts.Progress(out), 0, time.monotonic() + profile.timeout
    stopped_at = None
    while True:
        status = process.poll()
        for step in progress.new_steps():
            on_step(step, None)
            deadline = time.monotonic() + profile.timeout
        if profile.steps and stopped_at is None and protocol.all_stopped(out, progress.ranks):
            stopped_at = time.monotonic()
        # Once every rank was stopped by us, a rough teardown is our doing and not the script's.
        if stopped_at is not None and (status is not None or time.monotonic() > stopped_at + _LINGER):
            return None
        if status is not None:
            end = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
            return f"the command {end}{_laggards(out)}" if status else None
        if time.monotonic() > deadline:
            late = f"step {step + 1} did not end within {profile.timeout:g} seconds{_laggards(out)}"
            return f"{late}. If it is only slow, raise `timeout`"
        time.sleep(_POLL)


def _laggards(out: Path) -> str:
    reached = {rank: parts.last_step(out, rank) for rank in parts.ranks_present(out)}
    behind = [rank for rank, step in reached.items() if step == min(reached.values()) < max(reached.values())]
    return f"; ranks {behind[:16]} stayed behind the others, at step {reached[behind[0]]}" if behind else ""


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - (1 << 16), 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    # A launcher's own report comes last, and would push out the error that matters.
    errors = [index for index, line in enumerate(lines) if line.endswith("Traceback (most recent call last):")]
    shown = lines[-_LAST_LINES:]
    if len(errors) > 1 and errors[0] < len(lines) - _LAST_LINES:
        shown = [*lines[errors[0] : errors[1]][:_LAST_LINES], "...", *shown]
    return "\n".join(["The end of its output:", *(f"    {line}" for line in shown)]) if lines else "It printed nothing."
