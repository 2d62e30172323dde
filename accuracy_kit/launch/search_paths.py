"""Remember which interpreter and libraries a run was made with, so that a replay finds the same ones.

Paths are private, and to follow one is to run code. So a record holds only their digest, and the paths stay in the
user's own state folder: a record from elsewhere cannot name any.
"""

import contextlib
import hashlib
import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_DIGITS = 32


class SearchPaths(NamedTuple):
    interpreter: str
    variables: dict[str, str | None]


def remember() -> str:
    """Return the key to this process's. Where nothing can be written, replays take those of the caller's shell."""
    content = json.dumps(SearchPaths(sys.executable, {name: os.environ.get(name) for name in _VARIABLES})).encode()
    key = _key_of(content)
    with contextlib.suppress(OSError):
        if not recall(key):
            (place := state_file("paths", key)).parent.mkdir(parents=True, exist_ok=True)
            with open(place, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(content)
    return key


def recall(key: object) -> SearchPaths | None:
    """None unless this user made the run here, and its interpreter is still there."""
    if isinstance(key, str) and re.fullmatch(f"[0-9a-f]{{{_DIGITS}}}", key):
        with contextlib.suppress(OSError):
            if _key_of(content := state_file("paths", key).read_bytes()) == key:
                found = SearchPaths(*json.loads(content))
                return found if os.path.isfile(found.interpreter) else None
    return None


def _key_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]


def state_file(*names: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "accuracy-kit", *names)
