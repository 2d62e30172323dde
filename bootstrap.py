#!/usr/bin/env python3
"""Run a command in ./.venv, which is first made from the pinned versions if need be.

python3 bootstrap.py accuracy-kit run smoke --check
"""

import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PINS = ROOT / "requirements.txt"
STAMP = ENVIRONMENT / "bootstrap.stamp"


def set_up() -> None:
    python = ENVIRONMENT / "bin" / "python"
    wanted = hashlib.sha256(PINS.read_bytes() + (ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if python.exists() and STAMP.exists() and STAMP.read_text() == wanted:
        return
    print(f"Setting up {ENVIRONMENT}. This happens once, and takes a few minutes.", file=sys.stderr)
    for command in (
        [sys.executable, "-m", "venv", ENVIRONMENT],
        [python, "-m", "pip", "install", "--quiet", "--requirement", PINS, "--editable", ROOT],
    ):
        if subprocess.run(list(map(str, command)), stdout=sys.stderr, check=False).returncode:
            fail(f"`{' '.join(map(str, command))}` failed. Fix the cause above, and run this again.")
    STAMP.write_text(wanted)


def fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def main(command: list) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this runs before anything checks the version
        fail(f"this is Python {sys.version.split()[0]}, and accuracy-kit needs 3.11 or newer. Use such a python3.")
    with PINS.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two installs at once would break the environment
        set_up()
    if command:
        os.environ["PATH"] = f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
        try:
            os.execvp(command[0], command)
        except OSError as error:
            fail(f"cannot run {command[0]}: {error.strerror}. Try accuracy-kit or pytest.")


if __name__ == "__main__":
    main(sys.argv[1:])
