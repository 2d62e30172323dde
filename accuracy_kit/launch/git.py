"""Run git, untouched by the user's hooks and language, and without taking locks in their repository."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from accuracy_kit.errors import RevisionError

# Under a git hook or `git bisect run`, these would lead git back to the user's index.
LOCATING_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
)
_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "user.name=accuracy-kit", "user.email=", "gc.auto=0")


def git(
    folder: Path,
    *arguments: object,
    check: bool = True,
    stdin: str = "",
    variables: Mapping[str, str] = {},
    timeout: float | None = None,
) -> str:
    """Return what git prints. Without `check`, a failure raises nothing, and git's errors follow its output."""
    environment = {name: value for name, value in os.environ.items() if name not in LOCATING_VARIABLES}
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    try:
        result = subprocess.run(
            ["git", "--no-optional-locks", *settings, *map(str, arguments)],
            cwd=folder,
            env=environment | {"LC_ALL": "C", **variables},
            input=os.fsencode(stdin),
            capture_output=True,
            timeout=timeout,
            check=False,
        )
    except FileNotFoundError:
        raise RevisionError("git is not installed, and other revisions need it. Install git.") from None
    except subprocess.TimeoutExpired:
        raise RevisionError(f"git {arguments[0]} did not end within {timeout} seconds.") from None
    if check and result.returncode:
        raise RevisionError(f"git {arguments[0]} failed: {os.fsdecode(result.stderr).strip()}")
    printed = result.stdout if check else result.stdout + result.stderr
    return os.fsdecode(printed).rstrip("\n")
