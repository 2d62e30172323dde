"""Run one command from a launcher on each of several hosts.

Node 0 leads: it claims the folder, lets the commands start once all nodes have joined, calls them off if one fails or
falls silent, and at last publishes the exit status. The others follow, and listen to node 0 alone.
"""

import json
import math
import signal
import socket
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accuracy_kit.errors import ProfileError, RecordError, TrainingError, listed
from accuracy_kit.launch import agreement, command, heartbeats, logs
from accuracy_kit.launch.heartbeats import Heartbeat, Listener, State
from accuracy_kit.launch.processes import Peers
from accuracy_kit.launch.reference import INTERRUPTED, Failure, OnStep
from accuracy_kit.profile.settings import CommandProfile
from accuracy_kit.records import local_commands, parts, store
from accuracy_kit.records.atomic import replacing

_POLL = 0.1
_MOST_NODES = 100_000
_QUOTED_FAILURES = 3
_INVITATION = "invitation.json"


@dataclass(frozen=True)
class Place:
    """Says which of a run's launchers this one is."""

    nodes: int
    rank: int
    out: Path
    patience: float
    """After how many seconds of silence another launcher counts as lost."""
    flags: Mapping[str, object]
    """Those that give the exit status its meaning, which all launchers must share."""

    def __post_init__(self) -> None:
        if not 1 <= self.nodes <= _MOST_NODES:
            raise ProfileError(f"--nodes {self.nodes} is not a number of hosts. Give one from 1 to {_MOST_NODES:,}.")
        if not 0 <= self.rank < self.nodes:
            raise ProfileError(
                f"--node-rank {self.rank} is not among --nodes {self.nodes}. "
                f"Give each host its own number from 0 to {self.nodes - 1}."
            )
        if not 1 <= self.patience < math.inf:
            raise ProfileError(f"--node-timeout {self.patience:g} is not usable. Give a number of seconds from 1.")


def _lost(other: Listener, patience: float) -> str:
    return (
        f"{other.label} was lost: its launcher has been silent for {patience:g} seconds. "
        "Check that host and the shared folder's free space, or raise --node-timeout if the folder is only slow."
    )


def _output_of(nodes: Iterable[int], out: Path, profile: CommandProfile) -> str:
    quotes = (logs.quoted(logs.end_of(out, node), f"node {node}'s", profile.command) for node in nodes)
    return "\n".join(filter(None, quotes))


class Leader:
    """Node 0, in a folder that it has claimed."""

    def __init__(self, place: Place, terms: Mapping[str, Any]) -> None:
        self._place, run = place, uuid.uuid4().hex
        folder = heartbeats.folder_of(place.out, 0)
        folder.mkdir(parents=True)
        with replacing(folder / _INVITATION) as file:
            file.write(json.dumps({"terms": terms}).encode())
        self._heart = Heartbeat(place.out, 0, run)
        self._heart.start()
        self._others = [Listener(place.out, node, run) for node in range(1, place.nodes)]
        self._pending = list(self._others)
        self._losses: list[str] = []
        self._failures: dict[str, str] = {}
        """By node, in the order in which they became known."""
        self._quoted: list[int] = []
        self._was_signalled = False

    @property
    def hosts(self) -> list[str]:
        return [self._heart.state.host, *(other.state.host if other.state else "?" for other in self._others)]

    def supervise(self, profile: CommandProfile, on_step: OnStep) -> Failure | None:
        """Return once every node's command has ended, or its launcher is lost."""
        out, label = self._place.out, f"node 0 ({self._heart.state.host})"
        try:
            if not self._all_join(profile.timeout):
                return Failure(self._account(), refused=True)
            self._heart.post(phase="training")
            node = command.Node(0, self._place.nodes, self._is_called_off, Peers(self._tell, self._signal))
            failure = command.supervise_node(profile, out, on_step, node)
            if failure and failure is not command.CALLED_OFF:
                self._failures[label] = failure.message
                self._quoted.append(0)
            # A command often fails only because another host is gone, so hear from all before saying what happened.
            while self._pending:
                self._is_called_off()
                time.sleep(_POLL)
        except KeyboardInterrupt:
            self._failures.setdefault(label, INTERRUPTED.message)
            self._repeat(signal.SIGKILL if self._was_signalled else signal.SIGTERM)
            self._heart.post(phase="stopping")
        heartbeats.refresh(out / parts.FOLDER)
        if not self._losses and (refusal := command.refusal(out)):
            return refusal
        failure = None
        if self._losses or self._failures:
            self._quoted = [] if self._losses else self._quoted[:_QUOTED_FAILURES]
            failure = Failure(self._account(), output=_output_of(self._quoted, out, profile))
        if failure := command.with_breakage(out, failure):
            return failure
        if problem := agreement.mixed_environments(out):
            return Failure(problem, refused=True)
        failure = command.shortfall(profile, out)
        self._quoted = [0] if failure else []
        return failure

    def conclude(self, status: int, reason: str | None) -> None:
        self._heart.post(phase="ended", status=status, reason=reason, quoted=self._quoted)
        self._heart.close()

    def _tell(self, number: int) -> None:
        self._was_signalled = True
        self._repeat(number)

    def _repeat(self, number: int) -> None:
        """Let all nodes know of the first signal, and of a second one."""
        known = self._heart.state.signal
        if known != number and (known is None or number == signal.SIGKILL):
            self._heart.post(signal=number)

    def _signal(self) -> int | None:
        self._is_called_off()
        return self._heart.state.signal

    def _all_join(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self._is_called_off():
            absent = [other.label for other in self._others if other.state is None]
            if not absent:
                return True
            if time.monotonic() > deadline:
                self._losses.append(
                    f"{listed(absent)} did not join within {timeout:g} seconds. Start the same command on each host, "
                    "with its own --node-rank and an --out that is this same folder, or raise `timeout`."
                )
                break
            time.sleep(_POLL)
        return False

    def _is_called_off(self) -> bool:
        """Hear the nodes that are still at work, and tell them to stop if anything has gone wrong."""
        for other in list(self._pending):
            state = other.listen()
            if state and state.signal:
                self._repeat(state.signal)
            if state and state.phase == "ended":
                self._pending.remove(other)
                if state.reason:
                    self._failures[other.label] = state.reason
                    self._quoted.append(other.node)
            elif state and other.silence > self._place.patience:
                self._pending.remove(other)
                self._losses.append(_lost(other, self._place.patience))
        has_trouble = bool(self._losses or self._failures)
        if has_trouble and self._heart.state.phase != "stopping":
            self._heart.post(phase="stopping")
        return has_trouble

    def _account(self) -> str:
        failures = [f"{label}: {message}" for label, message in self._failures.items()]
        quoted = 0 if self._losses else _QUOTED_FAILURES  # broken connections would push the loss off the screen
        lines = [*self._losses, *failures[:quoted]]
        if unquoted := list(self._failures)[quoted:]:
            lines.append(f"The command also failed on {listed(unquoted)}.")
        if len(failures) > 1 and quoted:
            lines.append("One node's failure makes the others fail too, and may not be the first to be reported.")
        if done := [other.label for other in self._others if other.state and other.state.status == 0]:
            lines.append(f"The command ended without an error on {listed(done)}.")
        return "\n".join(lines)


class Follower:
    """Any other node. It writes nothing before it has seen node 0 alive, so an earlier run's folder stays as it is."""

    def __init__(self, place: Place, terms: Mapping[str, Any]) -> None:
        self._place, self._terms = place, terms
        self._leader = Listener(place.out, 0)

    def follow(self, profile: CommandProfile) -> int:
        """Do this node's part, and return node 0's verdict as an exit status. Without one, raise its reason."""
        run = self._find_leader(profile.timeout).run
        self._take_place()
        heart = Heartbeat(self._place.out, self._place.rank, run)
        try:
            self._accept_invitation(profile)
            heart.start()  # no sooner, since node 0 takes the first beat as consent and starts its command
            failure = self._train(profile, heart)
            reason = failure.message if failure and failure is not command.CALLED_OFF else None
            heart.post(phase="ended", status=2 if failure else 0, reason=reason)
            last = self._wait_while("joining", "training", "stopping")
        except BaseException as error:
            heart.post(phase="ended", status=2, reason=str(error) or INTERRUPTED.message)
            raise
        finally:
            heart.close()
        if last.status == 1 or (last.status == 0 and not failure):
            return last.status
        output = _output_of(last.quoted, self._place.out, profile)
        raise TrainingError(f"{self._leader.label} gave no verdict:\n{last.reason}", output=output)

    def _find_leader(self, timeout: float) -> State:
        out, started = self._place.out, time.monotonic()
        first, occupied_at = None, None
        while True:
            state, now = self._leader.listen(), time.monotonic()
            if state and state.phase == "ended":
                reason = f" It ended with:\n{state.reason}" if state.reason else ""
                raise RecordError(f"--out {out} holds a run that is over. Give all hosts a new folder.{reason}")
            if state and first and state != first:
                return state
            first = first or state
            if occupied_at is None and out.exists() and (not out.is_dir() or any(out.iterdir())):
                occupied_at = now
            is_single_run = state is None and (out / store.FILE_NAME).exists()
            if is_single_run or (occupied_at is not None and now - occupied_at > self._place.patience):
                raise RecordError(
                    f"--out {out} already exists, and {self._leader.label} is not at work in it. "
                    "Give all hosts a new folder."
                )
            if occupied_at is None and now - started > timeout:
                raise TrainingError(
                    f"node 0 did not appear in {out} within {timeout:g} seconds. Start the same command with "
                    "--node-rank 0 and an --out that is this same folder, or raise `timeout`."
                )
            time.sleep(_POLL)

    def _take_place(self) -> None:
        place = self._place
        try:
            heartbeats.folder_of(place.out, place.rank).mkdir()  # of two launchers, only one gets past this
        except FileExistsError:
            holder = Listener(place.out, place.rank)
            holder.listen()
            raise ProfileError(
                f"--node-rank {place.rank} on {socket.gethostname()} is taken: {holder.label} has joined {place.out} "
                "already. Start one launcher on each host, each with its own --node-rank."
            ) from None

    def _accept_invitation(self, profile: CommandProfile) -> None:
        place = self._place
        invitation = json.loads((heartbeats.folder_of(place.out, 0) / _INVITATION).read_bytes())
        first, own = invitation["terms"], json.loads(json.dumps(self._terms))
        # A hidden word may hold the node's rank, which only the whole commands show.
        if whole := local_commands.read(place.out, first):
            first["command"], own["command"] = whole["command"], profile.command
        if found := agreement.differences(first, own, place.rank):
            raise ProfileError(
                f"node {place.rank} was started otherwise than {self._leader.label}: {listed(found)}. "
                "Give every host the same code, profile, flags and command; only the node's rank may differ."
            )

    def _train(self, profile: CommandProfile, heart: Heartbeat) -> Failure | None:
        if self._wait_while("joining").phase != "training":
            return command.CALLED_OFF
        place = self._place
        peers = Peers(lambda number: heart.post(signal=number), self._signal)
        node = command.Node(place.rank, place.nodes, self._is_called_off, peers)
        return command.supervise_node(profile, place.out, lambda step, loss: None, node)

    def _signal(self) -> int | None:
        state = self._leader.listen()
        return state.signal if state else None

    def _is_called_off(self) -> bool:
        return self._hear().phase != "training"

    def _wait_while(self, *phases: str) -> State:
        while (state := self._hear()).phase in phases:
            time.sleep(_POLL)
        return state

    def _hear(self) -> State:
        state = self._leader.listen()
        assert state is not None
        if state.phase != "ended" and self._leader.silence > self._place.patience:
            lost = _lost(self._leader, self._place.patience)
            raise TrainingError(f"{lost}\nThe finished steps stay readable in {self._place.out}.")
        return state
