"""Start child processes that do not outlive us.

As a program, this is the guardian: it ends a child and its descendants if we are killed before we can.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from accuracy_kit.launch.protocol import NODE_VARIABLE, OUT_VARIABLE
from accuracy_kit.profile import files

_GRACE = 3.0  # seconds between SIGTERM and SIGKILL
_POLL = 0.02


def module_command(module: str) -> list[str]:
    """Return the command that runs one of our modules in a new process."""
    # -P keeps the working folder from hiding installed modules, unless that is where we came from ourselves.
    flags = [] if str(files.PACKAGE.parent) == sys.path[0] else ["-P"]
    return [sys.executable, *flags, "-m", module]


def run_child(command: Sequence[str], folder: Path, variables: Mapping[str, str | None]) -> tuple[int, str]:
    """Return a command's status, and its standard output or else its errors. A variable that is None is unset."""
    wanted = {**os.environ, **variables}
    environment = {name: value for name, value in wanted.items() if value is not None}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            process_group=0,
        )
        with guarding(child):
            child.wait()
        said = output if output.tell() else errors
        said.seek(0)
        return child.returncode, said.read().decode(errors="replace")


@contextlib.contextmanager
def guarding(child: subprocess.Popen[bytes], run: Path | None = None, node: int = 0) -> Iterator[None]:
    """End the process group that `child` leads when the block ends, or when this process dies.

    Launchers such as torchrun start their workers in other groups. Those are found by the `run` that they record into,
    and by their `node`, since several launchers of one run may share a machine.
    """
    folder = str(run.resolve()) if run else None
    command = [*module_command(__name__), str(child.pid)]
    if folder:
        command += [folder, str(node)]
    # A child without a run may be one of our own launchers, which has a child to end first.
    grace = _GRACE if run else 3 * _GRACE
    guardian = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    with guardian:
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal.SIGTERM)
                child.wait(grace)
            _kill(child.pid, folder, str(node))
            child.wait()
            guardian.kill()


def _kill(group: int, run: str | None, node: str) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    if run is None:
        return
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            variables = process.environ()
            if variables.get(OUT_VARIABLE) == run and variables.get(NODE_VARIABLE, "0") == node:
                process.kill()


def _be_guardian(group: int, run: str | None = None, node: str = "0") -> None:
    sys.stdin.buffer.read()  # the launcher holds this open for as long as it lives
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGTERM)
        for _ in range(int(_GRACE / _POLL)):
            time.sleep(_POLL)
            os.killpg(group, 0)  # this raises once the group is gone
    _kill(group, run, node)


if __name__ == "__main__":
    _be_guardian(int(sys.argv[1]), *sys.argv[2:])
