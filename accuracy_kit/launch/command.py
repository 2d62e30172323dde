"""Run the user's own command, with the recorder started in each of its Python processes."""

import contextlib
import importlib.util
import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from accuracy_kit.errors import TrainingError
from accuracy_kit.launch import protocol
from accuracy_kit.launch.processes import guarding
from accuracy_kit.launch.reference import Failure, OnStep
from accuracy_kit.profile import files
from accuracy_kit.profile.settings import CommandProfile
from accuracy_kit.records import parts, secrets

_POLL = 0.05
_SHARED_POLL = 0.2  # many hosts ask one file server
_LINGER = 30.0  # how long a command may take to end once its steps are recorded
_LAST_WORDS = 2.0  # how long a command that is called off may take to fail by itself, and so to say why
_LAST_LINES = 20
_PLACEHOLDER = re.compile(r"(?<!\$)\{(node_rank|nodes)\}")  # ${nodes} is a shell's own

CALLED_OFF = Failure("the command was stopped, since the run failed on another node")


class Node(NamedTuple):
    """Says where a command stands among those that make one run."""

    rank: int
    nodes: int
    is_called_off: Callable[[], bool]


_ALONE = Node(0, 1, lambda: False)


def determinism_variables(profile: CommandProfile) -> dict[str, str]:
    """Those that must be set before Python starts. The user's own values win."""
    usual = {"PYTHONHASHSEED": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if profile.deterministic else {}
    return {name: os.environ.get(name, value) for name, value in usual.items()}


def supervise_command(profile: CommandProfile, out: Path, on_step: OnStep) -> Failure | None:
    """Run the only command of a run to its end. Return what went wrong, if anything did."""
    failure = _run(profile, out, on_step, _ALONE)
    if failure and failure.refused:
        return failure
    if failure and (unfilled := _PLACEHOLDER.search(" ".join(profile.command))):
        advice = f"The command has {unfilled[0]}, which only `run --nodes N --node-rank R` fills in."
        failure = Failure(f"{failure.message}\n{advice}")
    was_stopped = protocol.stopped_path(out, 0).exists()
    return refusal(out) or failure or shortfall(profile, out) or _failed_trainer(profile, out, 0, was_stopped)


def supervise_node(profile: CommandProfile, out: Path, on_step: OnStep, node: Node) -> Failure | None:
    """Run one host's command. Refusals and the count of steps are left to node 0, once all have ended."""
    values = {"node_rank": str(node.rank), "nodes": str(node.nodes)}
    words = [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in profile.command]
    profile = profile.model_copy(update={"command": words})
    if failure := _run(profile, out, on_step, node):
        return failure
    if not protocol.trainers(out, node.rank):
        return quoting("the command ended without training, so this node has no rank", profile, out, node.rank)
    return _failed_trainer(profile, out, node.rank, protocol.any_stopped(out))


def refusal(out: Path) -> Failure | None:
    path = protocol.refusal_path(out)
    return Failure(path.read_text(), refused=True) if path.exists() else None


def shortfall(profile: CommandProfile, out: Path) -> Failure | None:
    steps = parts.last_step(out)
    if steps <= profile.first_step:
        problem = "the command ended without stepping a torch optimizer, so there is nothing to record"
    elif steps < (profile.steps or 0):
        problem = (
            f"the command ended after {steps} steps, and {profile.steps} were asked for. Ask for fewer, or train longer"
        )
    else:
        return None
    return quoting(problem, profile, out, 0)


def _failed_trainer(profile: CommandProfile, out: Path, node: int, was_stopped: bool) -> Failure | None:
    failed = protocol.failed_trainers(out, node)
    if not failed or was_stopped:
        return None
    problem = f"the process {failed[0]} trained and then failed, although the command itself did not"
    return quoting(problem, profile, out, node)


def start(profile: CommandProfile, out: Path, node: int, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    with _log(out, node).open("wb") as output:
        try:
            return subprocess.Popen(
                profile.command,
                env=_environment(profile, out, node) | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            program, cause = secrets.without_secrets(profile.command)[0], getattr(error, "strerror", error)
            raise TrainingError(f"cannot start {program!r}: {cause}. Check the command.") from None


def _run(profile: CommandProfile, out: Path, on_step: OnStep, node: Node) -> Failure | None:
    try:
        process = start(profile, out, node.rank, {})
    except TrainingError as error:
        return Failure(str(error), refused=True)
    try:
        with guarding(process, out, node.rank):
            failure = _watch(process, profile, out, on_step, node)
    except KeyboardInterrupt:
        return Failure("the run was interrupted", refused=True)
    if failure is None or failure is CALLED_OFF:
        return failure
    return quoting(failure.message, profile, out, node.rank)


def _log(out: Path, node: int) -> Path:
    return out / "logs" / (f"command-{node}.log" if node else "command.log")


def quoting(problem: str, profile: CommandProfile, out: Path, node: int) -> Failure:
    return Failure(f"{problem}. {secrets.text_without_secrets(_end_of(_log(out, node)), profile.command)}")


def _environment(profile: CommandProfile, out: Path, node: int) -> dict[str, str]:
    specs = {name: importlib.util.find_spec(name) for name in ("accuracy_kit", "accuracy_kit_kernels")}
    homes = {name: str(Path(spec.origin).parent.parent) for name, spec in specs.items() if spec and spec.origin}
    return {
        **os.environ,
        **determinism_variables(profile),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(files.STARTUP), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "ACCURACY_KIT_PACKAGES": json.dumps(homes),
        protocol.OUT_VARIABLE: str(out.resolve()),
        protocol.NODE_VARIABLE: str(node),
        protocol.PROFILE_VARIABLE: profile.model_dump_json(),
    }


def _watch(
    process: subprocess.Popen[bytes], profile: CommandProfile, out: Path, on_step: OnStep, node: Node
) -> Failure | None:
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
            return None if status == 0 or _others_stop_too(out, node) else _exit_failure(status, out)
        if node.is_called_off():
            return _last_words(process, out, node)
        if time.monotonic() > deadline:
            late = f"step {step + 1} did not end within {profile.timeout:g} seconds{_laggards(out)}"
            return Failure(f"{late}. If it is only slow, raise `timeout`")
        time.sleep(_POLL if node.nodes == 1 else _SHARED_POLL)


def _others_stop_too(out: Path, node: Node) -> bool:
    """One host's ranks may be stopped and torn down before another's have reached their stop."""
    deadline = time.monotonic() + _LINGER
    while node.nodes > 1 and protocol.any_stopped(out) and time.monotonic() < deadline and not node.is_called_off():
        if protocol.all_stopped(out, parts.rank_count(out)):
            return True
        time.sleep(_SHARED_POLL)
    return False


def _last_words(process: subprocess.Popen[bytes], out: Path, node: Node) -> Failure:
    """The node that is called off may be where the trouble began, if its command is slow to exit."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        if status := process.wait(_LAST_WORDS):
            return _exit_failure(status, out)
    failed = protocol.failed_trainers(out, node.rank)
    return Failure(f"the process {failed[0]} trained and then failed") if failed else CALLED_OFF


def ending(status: int) -> str:
    return f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"


def _exit_failure(status: int, out: Path) -> Failure:
    return Failure(f"the command {ending(status)}{_laggards(out)}")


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
