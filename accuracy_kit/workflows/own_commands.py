"""Remember which commands this user has run in which folder, so that repeating one needs no consent."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from accuracy_kit.launch.search_paths import state_file
from accuracy_kit.records import local_commands
from accuracy_kit.records.schema import Record, flattened

CODE_KEYS = ("command", "requires", "components.")


def remember(run: Record) -> None:
    """Where nothing can be written, the only loss is that `calibrate` asks."""
    if "command" in run.metadata.profile:
        with contextlib.suppress(OSError):
            _mark_of(run).parent.mkdir(parents=True, exist_ok=True)
            _mark_of(run).touch()


def is_own(run: Record) -> bool:
    return os.path.isfile(_mark_of(run))


def _mark_of(run: Record) -> Path:
    """It is kept away from the project, which may come from anywhere too."""
    settings = flattened(local_commands.whole_profile(run))
    code = {key: value for key, value in settings.items() if key.startswith(CODE_KEYS)}
    return state_file(hashlib.sha256(json.dumps([os.getcwd(), code], sort_keys=True).encode()).hexdigest())
