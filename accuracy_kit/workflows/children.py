"""Run a child process that does not outlive us."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from accuracy_kit.workflows.guardian import guarding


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
