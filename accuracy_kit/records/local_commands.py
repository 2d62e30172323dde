"""Keep a run's whole commands in a file of its folder that is never shared, for replays to read."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accuracy_kit.errors import RecordError
from accuracy_kit.records import secrets, store
from accuracy_kit.records.schema import Record

FILE_NAME = "command.json"
_IGNORED = f"# These may hold secrets.\n/{FILE_NAME}\n/logs/\n/.gitignore\n"


def keep_out_of_git(run: Path) -> None:
    with (run / ".gitignore").open("a") as file:
        file.write(f"\n{_IGNORED}" if file.tell() else _IGNORED)


def write(run: Path, profile: Mapping[str, Any]) -> None:
    whole = _commands(profile)
    content = {"whole": whole, "shared": secrets.with_commands(whole, secrets.without_secrets)}
    with open(run / FILE_NAME, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        json.dump(content, file)


def read(run: Path, shared: Mapping[str, Any]) -> dict[str, Any]:
    """The commands of the profile `shared`. There are none if the file is missing, damaged or another run's."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        content = json.loads((run / FILE_NAME).read_bytes())
        if secrets.with_commands(content["shared"], secrets.without_secrets)["command"] == shared["command"]:
            return secrets.with_commands(_commands(content["whole"]), lambda words: list(map(str, words)))
    return {}


def whole_profile(record: Record) -> dict[str, Any]:
    """With all of its commands that is at hand. It is no more to be trusted than the record, and never to be shown."""
    profile = record.metadata.profile
    if "command" not in profile:
        return profile
    local = read(record.path.parent, profile) if record.path.name == store.FILE_NAME else {}
    return profile | (local or _as_stored(record))


def move_out_of(record: Record) -> None:
    """An earlier release's record has the only copy of its command, and loses it when it is written again."""
    run, stored = record.path.parent, _as_stored(record)
    has_more = stored.get("command") != record.metadata.profile.get("command")
    if has_more and record.path.name == store.FILE_NAME and not (run / FILE_NAME).exists():
        keep_out_of_git(run)
        write(run, stored)


def _as_stored(record: Record) -> dict[str, Any]:
    try:
        return _commands(store.Stream(record.path).stored_profile)
    except RecordError:  # it came out of a zip file, or out of parts
        return {}


def _commands(profile: Mapping[str, Any]) -> dict[str, Any]:
    return {key: profile[key] for key in ("command", "resume") if key in profile}
