"""Start child processes that do not outlive us. As a program, this ends them if we are killed."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from accuracy_kit.launch.protocol import OUT_VARIABLE
from accuracy_kit.profile import files


def module_command(module: str) -> list[str]:
    # -P keeps the working folder from hiding installed modules, unless that is where we came from ourselves.
    flags = [] if str(files.PACKAGE.parent) == sys.path[0] else ["-P"]
    return [sys.executable, *flags, "-m", module]


_GRACE, _POLL = 3.0, 0.02


def run_child(command: Sequence[str], folder: Path, variables: Mapping[str, str | None]) -> tuple[int, str]:
    """Its status, and its standard output or else its errors. A variable that is None is unset."""
    environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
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
def guarding(child: subprocess.Popen[bytes], run: Path | None = None) -> Iterator[None]:
    """The child leads a process group. Launchers start their workers in others, so those are found by `run`."""
    command = [*module_command(__name__), str(child.pid), *([str(run.resolve())] if run else [])]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as guardian:
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal.SIGTERM)
                child.wait(_GRACE if run else 3 * _GRACE)  # one of our own launchers has a child to end first
            _kill(child.pid, str(run.resolve()) if run else None)
            child.wait()
            guardian.kill()


def _kill(group: int, run: str | None) -> None:
    import psutil

    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    for process in psutil.process_iter() if run else ():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(OUT_VARIABLE) == run:
                process.kill()


def _watch(group: int, run: str | None = None) -> None:
    sys.stdin.buffer.read()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGTERM)
        for _ in range(int(_GRACE / _POLL)):
            time.sleep(_POLL)
            os.killpg(group, 0)
    _kill(group, run)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), *sys.argv[2:])
