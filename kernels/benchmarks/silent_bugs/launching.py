"""Runs a command for a case, with the case's pinned packages, a time limit and a log."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import FileLock

from catalogue import BenchmarkError, Case

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accuracy-kit-benchmarks"
# An old transformers would migrate the user's cache of models.
APART_FROM_THE_HUB = {"HF_HOME": str(CACHE / "huggingface"), "HF_HUB_OFFLINE": "1"}


class Score(NamedTuple):
    faulty: str
    correct: str
    detail: str


def installed(packages: Sequence[str]) -> list[str]:
    """The entries of PYTHONPATH that give these packages."""
    if not packages:
        return []
    folder = CACHE / sys.implementation.cache_tag / "+".join(packages)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
                pip = [
                    sys.executable,
                    "-m",
                    "pip",
                    "install",
                    "--no-deps",
                    "--no-compile",
                    "--target",
                    f"{partial}/new",
                ]
                done = subprocess.run([*pip, *packages], capture_output=True, text=True)
                if done.returncode:
                    raise BenchmarkError(f"pip could not install {' '.join(packages)}:\n{done.stderr}")
                os.rename(f"{partial}/new", folder)
    return [str(folder)]


class Launcher(NamedTuple):
    case: Case
    folder: Path
    seconds: float

    def python_path(self, packages: Sequence[str] = ()) -> str:
        paths = [*installed(self.case.packages), *installed(packages), os.environ.get("PYTHONPATH")]
        return os.pathsep.join(filter(None, paths))

    def run(self, name: str, command: Sequence[str], packages: Sequence[str] = ()) -> int | None:
        """The exit status, or None once the time is up. The output is left in NAME.out and NAME.err."""
        variables = os.environ | APART_FROM_THE_HUB | {"PYTHONPATH": self.python_path(packages)}
        with (self.folder / f"{name}.out").open("w") as out, (self.folder / f"{name}.err").open("w") as err:
            process = psutil.Popen(
                command, cwd=self.folder, env=variables, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )
        try:
            return int(process.wait(self.seconds))
        except psutil.TimeoutExpired:
            for member in [*process.children(recursive=True), process]:  # torchrun's ranks leave its process group
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
            return None

    def failure(self, name: str, status: int | None) -> str:
        return f"{name} ran out of time" if status is None else f"{name} exited {status}"
