"""Record the tiny trainings as `accuracy-kit run` does, but in forks of a loaded server, to save the start-up.

The trainings are imported only inside a fork, so that the recorder starts first, as it does for a user's script.
"""

import atexit
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from accuracy_kit.launch import command, protocol
from accuracy_kit.observing import guest
from accuracy_kit.records.schema import Record
from accuracy_kit.workflows.run import Request, prepare
from ranks import _context as fork_server
from ranks import on_ranks

SCRIPT = Path(__file__).with_name("train.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
EXPORTING = ("empty_export", "saves_")


class Run(NamedTuple):
    record: Record
    checksums: list[str]
    """Those of the final weights, one for each rank."""


def command_of(name, ranks, bug=False):
    launcher = TORCHRUN if ranks == 2 else []
    return [sys.executable, *launcher, str(SCRIPT), name, *(["--bug"] if bug else [])]


def export_of(name, folder):
    return folder / "export.pt" if name.startswith(EXPORTING) else None


def settings_of(name, ranks, bug, folder):
    """The profile that a user would write for a training."""
    words = command_of(name, ranks, bug)
    if export := export_of(name, folder):
        return {"command": [*words, "--save", str(export)], "checkpoint": str(export)}
    return {"command": words}


def recorded_run(name, ranks, bug, folder, **settings):
    """Only the start of the processes is replaced. The plan, the merge and the checkpoint are the launcher's own."""
    checksums = []

    def run_in_forks(profile, out, on_step):
        variables = {protocol.OUT_VARIABLE: str(out), protocol.PROFILE_VARIABLE: profile.model_dump_json()}
        checksums.extend(_in_forks(ranks, _train_recorded, name, bug, export_of(name, folder), variables))
        return command.complaint(out) or command.shortfall(profile, out)

    launch = prepare(Request(None, settings_of(name, ranks, bug, folder) | settings, out=folder / "run"))
    with mock.patch.object(command, "supervise_command", run_in_forks):
        return Run(launch.run(on_step=lambda *_: None), checksums)


def unrecorded_checksums(cases, ranks):
    """The checksums of each `(name, bug)` without the kit, all from one launch."""
    by_rank = _in_forks(ranks, _train_unrecorded, cases)
    return {case: [checksums[case] for checksums in by_rank] for case in cases}


def _in_forks(ranks, function, *arguments):
    if ranks > 1:
        return on_ranks(ranks, function, *arguments)
    # `on_ranks` would give it a process group, which a script on its own does not have.
    with ProcessPoolExecutor(1, fork_server()) as pool:
        return [pool.submit(function, *arguments).result()]


def _train(name, bug, export=None):
    from catalogue import run_training
    from tiny_parts import Options

    return run_training(name, Options(bug=bug, save=export))


def _train_recorded(name, bug, export, variables):
    os.environ.update(variables)
    guest.arrive()
    checksum = _train(name, bug, export)
    atexit._run_exitfuncs()  # they close the record, and a fork would skip them
    return checksum


def _train_unrecorded(cases):
    return {case: _train(*case) for case in cases}
