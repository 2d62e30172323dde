"""Describe which code made a run."""

import os
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from accuracy_kit import __version__
from accuracy_kit.errors import RevisionError
from accuracy_kit.launch import search_paths
from accuracy_kit.launch.git import LOCATING_VARIABLES, git
from accuracy_kit.launch.protocol import AUDIT_VARIABLE
from accuracy_kit.records import digests, secrets

SEARCH_PATHS = "search_paths"
FIRST_CHANGE = "first_change"
"""Of a baseline: the first row that differed from the one that it replaced."""
AUDITED = "audited"
# These differ between equal runs, so a comparison does not list them. A baseline keeps only the last two.
VOLATILE = ("created", "command", "profile_file", "hosts", SEARCH_PATHS, FIRST_CHANGE)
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
    commit = _ask_git("rev-parse", "HEAD")
    changes = _ask_git("diff", "--no-ext-diff", "--no-color", "--full-index", "HEAD") if commit else None
    return {
        "commit": commit,
        "dirty": None if commit is None else bool(changes),
        "uncommitted": digests.of_bytes(changes.encode()) if changes else None,
        "accuracy_kit": __version__,
        "command": shlex.join(secrets.without_secrets([Path(sys.argv[0]).name, *sys.argv[1:]])),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        SEARCH_PATHS: search_paths.remember(),
        **({AUDITED: True} if AUDIT_VARIABLE in os.environ else {}),
        **{name: os.environ[name] for name in VARIABLES if name in os.environ},
    }


def _ask_git(*arguments: str) -> str | None:
    """A run needs no repository, so any failure gives None."""
    # This is about the user's own repository, wherever their variables say that it is.
    located = {name: os.environ[name] for name in LOCATING_VARIABLES if name in os.environ}
    try:
        printed = git(Path(), *arguments, variables=located, timeout=30)
    except (OSError, RevisionError):
        return None
    # Stored records hold the digest of a diff in exactly this form.
    return os.fsencode(printed).decode(errors="replace").strip()
