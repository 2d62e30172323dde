"""Tell whether anything has touched a folder."""

import os
from pathlib import Path


def state_of(*folders):
    """Every entry's bytes, mode and times, apart from what the kit and git keep."""
    state = {}
    for parent, inner, files in (found for folder in folders for found in os.walk(folder)):
        inner[:] = set(inner) - {"runs", ".git", "__pycache__"}
        for path in (Path(parent, name) for name in (*inner, *files)):
            facts = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
            state[path] = (content, facts.st_mode, facts.st_mtime_ns, facts.st_ctime_ns)
    return state
