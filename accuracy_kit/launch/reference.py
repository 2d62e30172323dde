"""Start the reference training, watch its ranks until they finish, fail or stall, and leave none behind."""

import contextlib
import json
import os
import select
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from pydantic import BaseModel

from accuracy_kit.launch import logs, protocol
from accuracy_kit.launch.processes import Child, module_command, started
from accuracy_kit.profile.settings import Profile

Event = dict[str, Any]
OnStep = Callable[[int, float | None], None]

# When one rank fails, the others lose their connections. Wait this long to hear the real cause.
_GRACE = 0.5
_POLL = 0.05
_CAUSES = {
    "refused": "{message}",
    "killed": "rank {rank} was killed by {message}",
    "crashed": "rank {rank} failed with {message}",
    "exited": "rank {rank} exited with status {message}",
}


class Join(BaseModel):
    """Says where this process belongs in a launch that torchrun made."""

    rank: int
    local_rank: int
    data_digest: str


class Job(BaseModel):
    profile: Profile
    out: Path
    data: Path
    resume: Path | None
    import_paths: list[Path]
    """Where `module:attribute` names are looked for, after the installed packages."""
    device: Literal["cpu", "cuda"]
    inject: str | None
    join: Join | None = None


class Failure(NamedTuple):
    message: str
    refused: bool = False
    """Whether the trainer stopped on purpose, so that its logs have nothing to add."""
    output: str = ""
    """What the training printed or raised. Unlike the message, it is for the terminal alone."""


INTERRUPTED = Failure("the run was interrupted", refused=True)


def supervise(job: Job, on_step: OnStep) -> Failure | None:
    ranks = [job.join.rank] if job.join else range(job.profile.parallel.ranks)
    reading, writing = os.pipe()
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as waits, open(reading, "rb", 0) as events:
        arguments = [json.dumps(job.model_dump(), default=str), str(writing), str(waits.fileno())]
        command = [*module_command("accuracy_kit.reference"), *arguments]
        files: dict[str, Any] = {"stdout": output, "stderr": output, "pass_fds": (writing, waits.fileno())}
        try:
            with open(writing, "wb", 0) as ours, started(command, os.environ, start_new_session=True, **files) as child:
                ours.close()
                heard, stalled = _listen(child, events, job.profile.timeout, ranks, on_step)
                if stalled:
                    return _stall(child.pid, job.profile.timeout, waits.fileno(), ranks, heard)
                if (failure := _failure(heard, ranks, output)) and child.notices:
                    child.count_as_interrupted()
        except KeyboardInterrupt:
            return INTERRUPTED
        return failure


def _listen(
    child: Child, events: IO[bytes], timeout: float, ranks: Sequence[int], on_step: OnStep
) -> tuple[list[Event], bool]:
    """Return what the ranks said of their ends, and whether they stalled."""
    heard: list[Event] = []
    deadline = time.monotonic() + timeout
    failing = False
    pending = b""
    while True:
        child.poll()
        if not select.select([events], [], [], _POLL)[0]:
            if time.monotonic() > deadline:
                return heard, not failing
            continue
        if not (data := events.read(1 << 16)):
            return heard, False
        *lines, pending = (pending + data).split(b"\n")
        for event in map(json.loads, lines):
            if event["event"] == "exited" and any(said["rank"] == event["rank"] for said in heard):
                continue  # the rank has said why itself
            if event["event"] != "step":
                heard.append(event)
            elif event["rank"] == ranks[0]:
                on_step(event["step"], event["loss"])
            if not failing:
                failing = event["event"] in _CAUSES
                deadline = time.monotonic() + (_GRACE if failing else timeout)
        # A process that a component forked may keep the pipe open for ever.
        if sum(event["event"] == "done" for event in heard) == len(ranks):
            return heard, False


def _stall(leader: int, timeout: float, waits: int, ranks: Sequence[int], heard: list[Event]) -> Failure:
    done = {event["rank"] for event in heard}
    places = defaultdict(list)
    for rank in ranks:
        waiting = f"wait at '{label}'" if (label := protocol.waiting_for(waits, rank)) else "are in no collective"
        places["have finished" if rank in done else waiting].append(rank)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGUSR1)  # each rank writes its stack to its log
        time.sleep(_GRACE)
    where = "; ".join(f"ranks {members} {place}" for place, members in places.items())
    return Failure(f"no progress for {timeout:g} seconds: {where}. If the run is only slow, raise `timeout`")


def _failure(heard: list[Event], ranks: Sequence[int], output: IO[bytes]) -> Failure | None:
    silent = [event for event in heard if event["event"] in ("killed", "exited")]
    refusals = [event for event in heard if event["event"] == "refused"]
    for event in (*refusals, *silent, *heard):
        if event["event"] == "crashed":
            kind, lines = event["message"].partition(":")[0], event["message"].splitlines()
            return Failure(f"rank {event['rank']} failed with {kind}", output=logs.quoted(lines))
        if event["event"] in _CAUSES:
            return Failure(_CAUSES[event["event"]].format(**event), refused=event["event"] == "refused")
    if missing := sorted(set(ranks) - {event["rank"] for event in heard}):
        output.seek(0)
        last_words = output.read().decode(errors="replace").strip().splitlines()[-1:]
        return Failure(f"ranks {missing} ended before they were done", output=logs.quoted(last_words))
    return None
