"""Make one run from a launcher on each of several hosts, which share nothing but its folder.

Each leaves a note there when it has joined, and another when its command has ended. Node 0 then merges the parts and
leaves the verdict. A note is written once, and every wait for one has an end.
"""

import contextlib
import itertools
import json
import math
import os
import re
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accuracy_kit.errors import ProfileError, RecordError, TrainingError, listed
from accuracy_kit.launch import command, logs, protocol, provenance
from accuracy_kit.launch.reference import INTERRUPTED, Failure, OnStep
from accuracy_kit.profile.settings import CommandProfile
from accuracy_kit.records import local_commands, redaction, secrets
from accuracy_kit.records.atomic import replacing
from accuracy_kit.records.schema import Metadata, flattened

_POLL = 0.1
_MOST_NODES = 100_000
_QUOTED_FAILURES = 3


@dataclass(frozen=True)
class Place:
    """Which of a run's launchers this one is."""

    nodes: int
    rank: int | None
    out: Path
    patience: float
    """How many seconds the others have to report, once a command has failed."""
    flags: Mapping[str, object]
    """Those that give the exit status its meaning, which all launchers must share."""

    def __post_init__(self) -> None:
        if not 1 <= self.nodes <= _MOST_NODES:
            raise ProfileError(f"--nodes {self.nodes} is not a number of hosts. Give one from 1 to {_MOST_NODES:,}.")
        if not 0 <= (self.rank or 0) < self.nodes:
            raise ProfileError(
                f"--node-rank {self.rank} is not among --nodes {self.nodes}. "
                f"Give each host its own number from 0 to {self.nodes - 1}."
            )
        if not 1 <= self.patience < math.inf:
            raise ProfileError(f"--node-timeout {self.patience:g} is not usable. Give a number of seconds from 1.")


class Hosts:
    """One launcher's view of all. Notes are filed by seat, which is --node-rank, or else the order of arrival."""

    def __init__(self, place: Place, profile: CommandProfile) -> None:
        self.place, self._profile, self._folder = place, profile, place.out / "hosts"
        self._notes: dict[str, dict[int, Any]] = defaultdict(dict)
        self._seats = list(range(place.nodes))
        """In the order of the nodes."""
        self._long_wait = profile.timeout + place.patience
        self._seat = self._take_seat()

    @property
    def node(self) -> int:
        return self._seats.index(self._seat)

    @property
    def names(self) -> list[str]:
        return [self._notes["joined"][seat]["host"] for seat in self._seats]

    def join(self, plan: Metadata, fill_folder: Callable[[], None]) -> None:
        """Return once all have joined. No command starts before, so a folder with a free seat holds no old parts."""
        place = self.place
        facts = {key: value for key, value in plan.provenance.items() if key not in provenance.VOLATILE}
        flags = {"--nodes": place.nodes, "having --node-rank": place.rank is not None, **place.flags}
        terms = json.loads(json.dumps({**flags, **flattened(plan.profile), "the profile's name": plan.name, **facts}))
        try:
            self._hold_against_first(terms) if self._seat else fill_folder()
            self._leave("joined", {"host": socket.gethostname(), "terms": None if self._seat else terms})
            self._await_joining(self._seats)
        except BaseException as error:
            self._leave("ended", str(error) or INTERRUPTED.message)
            raise
        protocol.spread_path(place.out).touch()
        if place.rank is None:  # a node's number goes into seeds, so it must not be left to chance
            self._seats.sort(key=lambda seat: self._notes["joined"][seat]["host"])

    def run(self, on_step: OnStep) -> Failure | None:
        """Run this host's command, and return what went wrong on any host."""
        out, node = self.place.out, command.Node(self.node, self.place.nodes, lambda: bool(self._failures()))
        failure = command.supervise_node(self._profile, out, on_step, node)
        self._leave("ended", failure.message if failure and failure is not command.CALLED_OFF else None)
        try:
            # While none has failed, the others may be saving.
            self._wait(lambda: not self._unended() or self._has_crash(), self._long_wait)
            self._wait(lambda: not self._unended(), self.place.patience if self._has_crash() else 0)
        except KeyboardInterrupt:
            return INTERRUPTED
        if lost := self._unended():
            return Failure(
                f"{self._labels(lost)} was lost: its launcher has left no result. Check that host and the shared "
                f"folder's free space, or raise --node-timeout if it is only slow.\n{self._account()}".strip()
            )
        if not (failures := self._failures()):
            return None
        nodes = [self._seats.index(seat) for seat in failures if seat in self._seats][:_QUOTED_FAILURES]
        quotes = (logs.quoted(logs.end_of(out, node), f"node {node}'s", self._profile.command) for node in nodes)
        return command.complaint(out, Failure(self._account(), output="\n".join(filter(None, quotes))))

    def leave_verdict(self, status: int, reason: str | None = None) -> None:
        self._leave("verdict", [status, reason])

    def verdict(self) -> int:
        """Return node 0's, as an exit status. If it has none, raise its reason."""
        first = self._seats[0]
        self._wait(lambda: first in self._notes["verdict"], self._long_wait)
        late = f"It left none within {self._long_wait:g} seconds. If it is only slow, raise --node-timeout."
        status, reason = self._notes["verdict"].get(first, (None, late))
        if status not in (0, 1):
            raise TrainingError(f"{self._labels([first])} gave no verdict:\n{reason}")
        return int(status)

    def _take_seat(self) -> int:
        out, rank = self.place.out, self.place.rank
        is_filled = out.exists() and (not out.is_dir() or bool({*os.listdir(out)} - {self._folder.name}))
        ending = f" Its run ended with:\n{self._account()}" if self._failures() else ""
        if ending or logs.path_of(out, 0).exists() or (is_filled and not (self._folder / "0.seat").exists()):
            raise RecordError(f"--out {out} already exists, and is not empty. Give all hosts a new folder.{ending}")
        self._folder.mkdir(parents=True, exist_ok=True)
        for seat in (wanted := self._seats if rank is None else [rank]):
            with contextlib.suppress(FileExistsError):
                (self._folder / f"{seat}.seat").touch(exist_ok=False)  # of two launchers, only one gets past this
                return seat
        raise RecordError(
            f"--out {out} already exists, and this launcher's place in it is taken: {self._labels(wanted)} came first. "
            "Start one launcher on each host, each with its own --node-rank or all with none, in a new folder."
        )

    def _hold_against_first(self, own: dict[str, Any]) -> None:
        self._await_joining([0])
        first = self._notes["joined"][0]["terms"]
        # A hidden word may hold the node's rank, which only the whole commands show.
        if whole := local_commands.read(self.place.out, first):
            first, own = first | {"command": whole["command"]}, own | {"command": self._profile.command}
        if found := differences(first, own, self.place.rank or 0):
            raise ProfileError(
                f"{socket.gethostname()} was started otherwise than {self._labels([0])}: {listed(found)}. "
                "Give every host the same code, profile, flags and command; only the node's rank may differ."
            )

    def _await_joining(self, seats: Sequence[int]) -> None:
        self._wait(lambda: self._notes["joined"].keys() >= {*seats} or self._failures(), self._profile.timeout)
        if absent := [seat for seat in seats if seat not in self._notes["joined"]]:
            raise TrainingError(
                self._account()
                or f"{self._labels(absent)} did not join within {self._profile.timeout:g} seconds. Start the same "
                f"command on each host, with an --out that is the folder {self.place.out}, or raise `timeout`."
            )

    def _leave(self, kind: str, content: object) -> None:
        with replacing(self._folder / f"{self._seat}.{kind}") as file:
            file.write(json.dumps(content).encode())

    def _read(self) -> None:
        """By a listing, which makes an NFS client check what it has cached of the names."""
        with contextlib.suppress(OSError):  # the next look tries again
            for name in sorted(os.listdir(self._folder)):
                found = re.fullmatch(r"([0-9]+)\.(joined|ended|verdict)", name)
                if found and int(found[1]) not in self._notes[found[2]]:
                    self._notes[found[2]][int(found[1])] = json.loads((self._folder / name).read_bytes())

    def _wait(self, is_over: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._read()
        while not is_over() and time.monotonic() < deadline:
            time.sleep(_POLL)
            self._read()

    def _unended(self) -> list[int]:
        return [seat for seat in self._seats if seat not in self._notes["ended"]]

    def _failures(self) -> dict[int, str]:
        """By seat, in the order in which they became known."""
        self._read()
        return {seat: reason for seat, reason in self._notes["ended"].items() if reason}

    def _has_crash(self) -> bool:
        return bool({*self._failures().values()} - {INTERRUPTED.message})

    def _labels(self, seats: Iterable[int]) -> str:
        nodes = {seat: node for node, seat in enumerate(self._seats)}
        hosts = {seat: f" ({note['host']})" for seat, note in self._notes["joined"].items()}
        return listed([f"node {nodes.get(seat, seat)}{hosts.get(seat, '')}" for seat in seats])

    def _account(self) -> str:
        seats = list(failures := self._failures())
        lines = [f"{self._labels([seat])}: {failures[seat]}" for seat in seats[:_QUOTED_FAILURES]]
        if unquoted := seats[_QUOTED_FAILURES:]:
            lines.append(f"The command also failed on {self._labels(unquoted)}.")
        if len(seats) > 1:
            lines.append("One node's failure makes the others fail too, and may not be the first to be reported.")
        return "\n".join(lines)


def differences(first: Mapping[str, Any], own: Mapping[str, Any], node: int) -> list[str]:
    """Say how `node` was started otherwise than node 0, since one record describes them both."""
    # A host may have the code without its repository.
    unknown = () if first.get("commit") and own.get("commit") else ("commit", "dirty", "uncommitted")
    keys = [key for key in {**first, **own} if key not in ("command", *unknown) and first.get(key) != own.get(key)]
    found = [f"{key} is {own.get(key)!r} there and {first.get(key)!r} on node 0" for key in keys]
    # Each host may have a token of its own. What is said of a difference is shared.
    pairs = itertools.zip_longest(*map(redaction.redacted_words, (first["command"], own["command"])))
    shared = itertools.zip_longest(*map(secrets.without_secrets, (own["command"], first["command"])))
    for index, ((expected, word), shown) in enumerate(zip(pairs, shared, strict=True), start=1):
        if expected is None or word is None or not _is_same_but_for_rank(expected, word, node):
            there, on_first = ("missing" if item is None else repr(item) for item in shown)
            return [f"word {index} of the command is {there} there and {on_first} on node 0", *found]
    return found


def _is_same_but_for_rank(first: str, own: str, node: int) -> bool:
    """A shell may have filled in the node's rank already, as in torchrun's --node-rank=$SLURM_NODEID."""
    pieces = itertools.zip_longest(re.split(r"(\d+)", first), re.split(r"(\d+)", own))
    return all(theirs == ours or (theirs, ours) == ("0", str(node)) for theirs, ours in pieces)
