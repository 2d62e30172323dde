"""Run the user's own command, with a tap on its first model."""

import math
import shutil
import time
from pathlib import Path

from accuracy_kit.errors import TrainingError
from accuracy_kit.launch import command, folders, protocol
from accuracy_kit.launch.processes import Child
from accuracy_kit.parity import taps
from accuracy_kit.profile.settings import CommandProfile
from accuracy_kit.records import parts

_POLL = 0.05
_PATIENCE = 60
"""Seconds for the other ranks to reach their step. One that has no optimizer never does."""


def tap_command(words: list[str], out: Path | None) -> taps.Tap:
    """A training is stopped at its first optimizer step. Any other command runs to its end."""
    profile = CommandProfile(command=words)
    out = folders.claim(out, "tap")
    try:
        with command.running(profile, out, {protocol.TAP_VARIABLE: "1"}) as child:
            status = _status(child, out)
    except command.UnstartedError:
        folders.empty(out)
        raise
    shutil.rmtree(out / parts.FOLDER)
    if status:
        (out / taps.LIST).unlink(missing_ok=True)
        problem = f"the command {command.ending(status)}"
    elif not (out / taps.LIST).exists():
        problem = "the command ended without a finished pass through a torch.nn.Module that has parameters"
    else:
        return taps.read(out)
    failure = command.quoting(problem, profile, out, 0)
    raise TrainingError(failure.message, output=failure.output)


def _status(child: Child, out: Path) -> int:
    ranks, deadline = 0, math.inf
    while True:
        status = child.poll()
        if not ranks and protocol.stopped_path(out, 0).exists():
            ranks = taps.read_rank(out).contents.ranks if (out / taps.LIST).exists() else 1
            deadline = time.monotonic() + _PATIENCE
        if protocol.all_stopped(out, ranks) or time.monotonic() > deadline:
            return 0
        if status is not None:
            if child.notices:  # it never reached a step, so the tap may lack what the notice cut off
                child.count_as_interrupted()
            return status
        time.sleep(_POLL)
