"""Run the user's own command, with a tap on its first model."""

import shutil
import subprocess
import time
from pathlib import Path

from accuracy_kit.errors import TrainingError
from accuracy_kit.launch import command, folders, protocol
from accuracy_kit.launch.processes import guarding
from accuracy_kit.profile.settings import CommandProfile
from accuracy_kit.records import parts, taps

_POLL = 0.05


def tap_command(words: list[str], out: Path | None) -> taps.Tap:
    """A training is stopped at its first optimizer step. Any other command runs to its end."""
    profile = CommandProfile(command=words)
    out = folders.claim(out, "tap")
    try:
        process = command.start(profile, out, 0, {protocol.TAP_VARIABLE: "1"})
    except TrainingError:
        for made in list(out.iterdir()):
            shutil.rmtree(made)
        raise
    with guarding(process, out):
        status = _status(process, out)
    shutil.rmtree(out / parts.FOLDER)
    if status:
        (out / taps.LIST).unlink(missing_ok=True)
        raise TrainingError(command.quoting(f"the command {command.ending(status)}", profile, out, 0).message)
    if not (out / taps.LIST).exists():
        problem = "the command ended without a finished pass through a torch.nn.Module that has parameters"
        raise TrainingError(command.quoting(problem, profile, out, 0).message)
    return taps.read(out)


def _status(process: subprocess.Popen[bytes], out: Path) -> int:
    while True:
        status = process.poll()
        if protocol.stopped_path(out, 0).exists():
            return 0
        if status is not None:
            return status
        time.sleep(_POLL)
