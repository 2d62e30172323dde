"""Which code made a run."""

import os
import shlex
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from accuracy_kit import __version__
from accuracy_kit.records import digests

# These differ between equal runs, so a baseline leaves them out and a comparison does not list them.
VOLATILE = ("created", "command", "profile_file")
# Known to change the bits of torch's kernels. Those that are set are recorded, and `explain` sets them again.
VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)


def describe() -> dict[str, Any]:
    commit = _git("rev-parse", "HEAD")
    changes = _git("diff", "--no-ext-diff", "--no-color", "--full-index", "HEAD") if commit else None
    return {
        "commit": commit,
        "dirty": None if commit is None else bool(changes),
        "uncommitted": digests.of_bytes(changes.encode()) if changes else None,
        "accuracy_kit": __version__,
        "command": shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]]),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        **{name: os.environ[name] for name in VARIABLES if name in os.environ},
    }


def _git(*arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        return (
            subprocess.run(command, capture_output=True, check=True, timeout=30).stdout.decode(errors="replace").strip()
        )
    except (OSError, subprocess.SubprocessError):
        return None
