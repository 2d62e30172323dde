"""Run the user's own command, with the recorder started in each of its Python processes."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from accuracy_kit.errors import TrainingError, listed
from accuracy_kit.launch import injection, logs, protocol, signals
from accuracy_kit.launch.processes import Child, started
from accuracy_kit.launch.reference import INTERRUPTED, Failure, OnStep
from accuracy_kit.profile.settings import CommandProfile
from accuracy_kit.records import parts, redaction, secrets

_POLL = 0.05
_SHARED_POLL = 0.2  # many hosts ask one file server
_LINGER = 30.0  # the least time that a command has to end once its steps are recorded
_SAVING = 1 << 20  # more bytes than a log grows by in that time
_STEPS_TO_STOP = 2  # after a notice: the step under way, and the one before, which may not have been written yet
_LAST_WORDS = 2.0  # how long a command that is called off may take to fail by itself, and so to say why
_PLACEHOLDER = re.compile(r"(?<!\$)\{(node_rank|nodes)\}")  # ${nodes} is a shell's own

CALLED_OFF = Failure("the command was stopped, since the run failed on another node")


class UnstartedError(TrainingError):
    """The command could not be started."""


class Node(NamedTuple):
    rank: int
    nodes: int
    is_called_off: Callable[[], bool]


_ALONE = Node(0, 1, lambda: False)


def supervise_command(profile: CommandProfile, out: Path, on_step: OnStep) -> Failure | None:
    failure = _run(profile, out, on_step, _ALONE)
    if failure and failure.refused:
        return failure
    if failure and (unfilled := _PLACEHOLDER.search(" ".join(profile.command))):
        advice = f"The command has {unfilled[0]}, which only `run --nodes N --node-rank R` fills in."
        failure = failure._replace(message=f"{failure.message}\n{advice}")
    return complaint(out, failure) or shortfall(profile, out) or _failed_trainer(profile, out, 0)


def supervise_node(profile: CommandProfile, out: Path, on_step: OnStep, node: Node) -> Failure | None:
    """Run one host's command. Refusals and the count of steps are left to node 0, once all have ended."""
    values = {"node_rank": str(node.rank), "nodes": str(node.nodes)}
    words = [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in profile.command]
    profile = profile.model_copy(update={"command": words})
    if (failure := _run(profile, out, on_step, node)) or protocol.broken_marks(out):
        return failure
    if not protocol.marks(out, "training", node.rank):
        return quoting("the command ended without training, so this node has no rank", profile, out, node.rank)
    return _failed_trainer(profile, out, node.rank)


def complaint(out: Path, failure: Failure | None = None) -> Failure | None:
    """If the recorder refused or failed, that comes first, whatever became of the training."""
    if (refusal := protocol.refusal_path(out)).exists():
        return Failure(refusal.read_text(), refused=True)
    if not (marks := protocol.broken_marks(out)):
        return failure
    texts = (mark.read_text(errors="replace").strip() for mark in marks)
    why = next(filter(None, texts), "the recorder failed, and could not write why. Check the disk's free space")
    return Failure(f"{why}\n{failure.message}", output=failure.output) if failure else Failure(why)


def shortfall(profile: CommandProfile, out: Path) -> Failure | None:
    if (steps := parts.last_step(out)) <= profile.first_step:
        problem = "the command ended without stepping a torch optimizer, so there is nothing to record"
    elif steps < (profile.steps or 0):
        problem = too_few_steps(steps, profile.steps)
    else:
        return None
    return quoting(problem, profile, out, 0)


def too_few_steps(steps: int, asked: int | None) -> str:
    """The failure of a command that ended well, but early."""
    return f"the command ended after {steps} steps, and {asked} were asked for. Ask for fewer, or train longer"


def _failed_trainer(profile: CommandProfile, out: Path, node: int) -> Failure | None:
    if not (failed := _failed_trainers(out, node)) or _are_stopped(out, node):
        return None
    problem = f"the process {failed[0]} trained and then failed, although the command itself did not"
    return quoting(problem, profile, out, node)


def _failed_trainers(out: Path, node: int) -> list[int]:
    return sorted(protocol.marks(out, "failed", node).keys() & protocol.marks(out, "training", node))


def _are_stopped(out: Path, node: int) -> bool:
    """Once a node's ranks were stopped by us, a rough teardown is our doing and not the script's."""
    ranks = [_rank_of(mark) for mark in protocol.marks(out, "training", node).values()]
    return bool(ranks) and all(protocol.stopped_path(out, rank).exists() for rank in ranks)


def _rank_of(mark: Path) -> int:
    return int(mark.read_text() or 0)


@contextlib.contextmanager
def running(profile: CommandProfile, out: Path, variables: dict[str, str], node: Node = _ALONE) -> Iterator[Child]:
    with logs.path_of(out, node.rank).open("wb") as log, contextlib.ExitStack() as stack:
        launch = started(
            profile.command,
            _environment(profile, out, node.rank) | variables,
            lambda: protocol.marks(out, "training", node.rank),
            stdin=subprocess.DEVNULL if os.isatty(0) else None,  # a question would go to the log, and wait unseen
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            child = stack.enter_context(launch)
        except (OSError, ValueError) as error:
            program, cause = secrets.without_secrets(profile.command)[0], getattr(error, "strerror", error)
            whole = "" if secrets.is_whole([program]) else redaction.redacted(f"That is {profile.command[0]!r}.")
            raise UnstartedError(f"cannot start {program!r}: {cause}. Check the command.", output=whole) from None
        yield child


def _run(profile: CommandProfile, out: Path, on_step: OnStep, node: Node) -> Failure | None:
    try:
        with running(profile, out, {}, node) as child:
            failure = _watch(child, profile, out, on_step, node)
    except UnstartedError as error:
        return Failure(str(error), refused=True, output=error.output)
    except KeyboardInterrupt:
        return INTERRUPTED
    return failure if failure is None or failure is CALLED_OFF else quoting(failure.message, profile, out, node.rank)


def quoting(problem: str, profile: CommandProfile, out: Path, node: int) -> Failure:
    output = logs.quoted(logs.end_of(out, node), command=profile.command)
    return Failure(f"{problem}.{'' if output else ' It printed nothing.'}", output=output)


def _environment(profile: CommandProfile, out: Path, node: int) -> dict[str, str]:
    return {
        **os.environ,
        **protocol.determinism_variables(profile.deterministic),
        **injection.variables(),
        "PYTHONUNBUFFERED": "1",
        protocol.OUT_VARIABLE: str(out.resolve()),
        protocol.NODE_VARIABLE: str(node),
        protocol.PROFILE_VARIABLE: profile.model_dump_json(),
    }


class _Steps:
    """Follows the training, and tells whether it has gone on since its last notice."""

    def __init__(self, profile: CommandProfile, out: Path, on_step: OnStep) -> None:
        self.progress, self._profile, self._on_step = parts.Progress(out), profile, on_step
        self.last, self.deadline = profile.first_step, time.monotonic() + profile.timeout
        self._noticed_at: int | None = None

    def follow(self) -> None:
        for step in self.progress.new_steps():
            self._on_step(step, None)
            self.last, self.deadline = step, time.monotonic() + self._profile.timeout

    def note_notice(self) -> None:
        self.follow()
        self._noticed_at = self.last

    @property
    def may_be_saving(self) -> bool:
        return self._noticed_at is not None and self.last <= self._noticed_at + _STEPS_TO_STOP


class _Deaths:
    """Finds the ranks that ended first and without a word, since one's end brings down the others."""

    def __init__(self, out: Path, node: Node) -> None:
        self._out, self._marks = out, lambda event: protocol.marks(out, event, node.rank)
        self._are_local = node.nodes > 1  # a lone launcher's may be a Ray cluster's
        self._living, self._first = set[int](), set[int]()

    def follow(self) -> None:
        if not self._first:
            trainers = self._marks("training")
            before, self._living = self._living, set(filter(psutil.pid_exists, trainers))
            gone = (trainers.keys() if self._are_local else before) - self._living  # some die before the first look
            self._first = {process for process in gone if not self._has_end(trainers[process])}

    def note(self, has_failed: bool = True) -> str:
        trainers, failed, dead = self._marks("training"), self._marks("failed"), self._marks("dead")
        cut = {process for process in self._first - failed.keys() if not self._has_end(trainers[process])}
        reported = dead.keys() & trainers if has_failed else None
        names = [f"rank {rank}" for rank in sorted({_rank_of(trainers[process]) for process in reported or cut})]
        return f"; {listed(names)} ended abruptly" if names and not protocol.broken_marks(self._out) else ""

    def _has_end(self, mark: Path) -> bool:
        return parts.has_end(self._out, _rank_of(mark))


def _watch(child: Child, profile: CommandProfile, out: Path, on_step: OnStep, node: Node) -> Failure | None:
    steps, deaths = _Steps(profile, out, on_step), _Deaths(out, node)
    child.before_notice = steps.note_notice
    while True:
        status = child.poll()
        steps.follow()
        deaths.follow()
        if profile.steps and protocol.all_stopped(out, steps.progress.ranks):
            _linger(child, profile)
            return None
        if status is not None:
            if steps.may_be_saving and (status or steps.last != profile.steps):
                child.count_as_interrupted()
            if status == 0 and not protocol.is_in_rerun():
                child.let_go()
            # One host's ranks may be stopped and torn down before another's have reached their stop.
            if (status == 0 and not deaths.note(has_failed=False)) or (node.nodes > 1 and _are_stopped(out, node.rank)):
                return None
            return Failure(f"the command {ending(status)}{deaths.note()}{_laggards(out)}")
        if not steps.may_be_saving and node.is_called_off():
            # This node may be where the trouble began, if its command is slow to exit.
            if _status_within(child, _LAST_WORDS):
                continue
            failed = _failed_trainers(out, node.rank)
            problem = f"the process {failed[0]} trained and then failed" if failed else "the command was stopped"
            return Failure(f"{problem}{deaths.note()}") if failed or deaths.note() else CALLED_OFF
        if time.monotonic() > steps.deadline and not steps.may_be_saving and not protocol.broken_marks(out):
            late = f"step {steps.last + 1} did not end within {profile.timeout:g} seconds"
            return Failure(f"{late}{deaths.note()}{_laggards(out)}. If it is only slow, raise `timeout`")
        time.sleep(_POLL if node.nodes == 1 else _SHARED_POLL)


def _linger(child: Child, profile: CommandProfile) -> None:
    """A script that we have stopped may save in a `finally` block. It has `timeout` for that, and more as it writes."""
    patience, written, notices = max(profile.timeout, _LINGER), child.family.bytes_written(), child.notices
    if _status_within(child, _LINGER) is not None:
        return
    signals.tell(f"The command was stopped, and has not ended yet. It has {patience:g} seconds (`timeout`) to save.")
    while _status_within(child, patience) is None:
        before, written = written, child.family.bytes_written()
        if written < before + _SAVING and child.notices == notices:
            signals.tell("Ending the command. If it was still saving, raise `timeout`.")
            return


def _status_within(child: Child, seconds: float) -> int | None:
    deadline = time.monotonic() + seconds
    while (status := child.poll()) is None and time.monotonic() < deadline:
        time.sleep(_POLL)
    return status


def ending(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"


def _laggards(out: Path) -> str:
    reached = {rank: parts.last_step(out, rank) for rank in parts.ranks_present(out)}
    behind = [rank for rank, step in reached.items() if step == min(reached.values()) < max(reached.values())]
    return f"; ranks {behind[:16]} stayed behind the others, at step {reached[behind[0]]}" if behind else ""
