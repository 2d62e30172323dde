"""Against a record of an earlier release, leave out what that release did not read. The migration says what it is."""

import dataclasses
import json
import re
from collections.abc import Callable

import pyarrow as pa

from accuracy_kit.checkpoints import file_kinds
from accuracy_kit.checkpoints.source import Checkpoint
from accuracy_kit.compare.accounts import Sides, in_doubt
from accuracy_kit.compare.coverage import Coverage
from accuracy_kit.compare.earlier_formats import require_same_recording, unread_by, without_unread
from accuracy_kit.compare.pairing import Row
from accuracy_kit.records import digests, entry_names
from accuracy_kit.records.migrate import Unread
from accuracy_kit.records.schema import PLAIN, SCHEMA, Record

_LATER_SETTINGS = re.compile(
    r"[^:]*config\.json:(.*\.)?(_.*|(\w*_)?(path|dir|file|version)|is_local|local_files_only)"
    r"|([^:]*\.metadata:|mp_rank_[\d_]+\.)?args\..*|(rank\d+:)?engine:ds_(config\..*|version)"
    r"|([^:]*:)?__metadata__\..*|index:.*|[^:]*training_args\.bin:_.*"
)


def _is_later_setting(row: Row) -> bool:
    name = row["name"]
    is_empty = row["dtype"].removeprefix(PLAIN) in ("NoneType", "list", "dict")
    is_empty_setting = is_empty and file_kinds.is_settings(name.partition(":")[0])
    return is_empty_setting or bool(_LATER_SETTINGS.fullmatch(name))


_ENTRIES: dict[str, Callable[[Row], bool]] = {
    Unread.documents: lambda row: row["dtype"].startswith(PLAIN) and entry_names.is_whole_file(row["name"]),
    Unread.settings: lambda row: row["dtype"].startswith(PLAIN) and _is_later_setting(row),
    Unread.objects: lambda row: row["dtype"] == f"{PLAIN}str" or ".__arguments__." in row["name"],
}
_FILES: dict[str, Callable[[str], bool]] = {
    Unread.roots: lambda file: file.startswith(file_kinds.ABOVE),
    Unread.trainer_files: file_kinds.is_trainer_file,
    Unread.subfolders: lambda file: (
        "/" in file or not file.endswith(file_kinds.TORCH_SUFFIXES) or bool(file_kinds.MODEL_FILE.fullmatch(file))
    ),
}


def require_same_names(sides: Sides) -> None:
    def otherwise(new: Record, old: Record) -> str | None:
        is_renamed = "checkpoint" in old.kinds and Checkpoint.of(new).files.is_rearranged
        return "read this framework's checkpoints under other names" if is_renamed else None

    require_same_recording(sides, otherwise)


def unread_files(old: Record, new: Record) -> list[str]:
    """Those of `new` that the release which made `old` passed over, or would have."""
    tests = [_FILES[what] for what in unread_by(old, new) if what in _FILES]
    known = old.metadata.companions
    return [
        file
        for file, is_read in new.metadata.companions.items()
        if is_read and not known.get(file, not any(test(file) for test in tests))
    ]


def in_common(sides: Sides, coverage: Coverage, notes: list[str]) -> Sides:
    """The same for single entries. One that the old record has was read, and is judged."""
    for place in (0, 1):
        new, old = sides[place], sides[1 - place]
        if not (unread := unread_by(old, new)) or "checkpoint" in new.kinds ^ old.kinds:
            continue
        ours, theirs = _by_name(new), _by_name(old)
        lone = [row for name, row in ours.items() if name not in theirs and not old.metadata.is_run]
        names = [row["name"] for row in lone if any(_ENTRIES[what](row) for what in unread if what in _ENTRIES)]
        sides = _with_unpacked_set_aside(sides, place, ours, theirs, coverage)
        sides = without_unread(sides, place, names, names, coverage, notes)
        new = _with_text_as_in(sides[place], theirs)
        sides = (sides[0], new) if place else (new, sides[1])
    return sides


def _by_name(record: Record) -> dict[str, Row]:
    return {row["name"]: row for row in record.of_kind("checkpoint", columns=["name", "dtype"]).to_pylist()}


def _with_unpacked_set_aside(
    sides: Sides, place: int, ours: dict[str, Row], theirs: dict[str, Row], coverage: Coverage
) -> Sides:
    """The bytes of a pickle cannot be held against what it holds."""
    parts = [name for name in ours if entry_names.UNPACKED in name and name not in theirs]
    wholes = {name: whole for name in parts if (whole := name.partition(entry_names.UNPACKED)[0]) in theirs}
    if not wholes:
        return sides
    what = f"{sides[1 - place].path} has {min(wholes.values())} only as a pickle's bytes"
    names = [set(wholes), set(wholes.values())]
    return in_doubt(sides, names[::-1] if place else names, what, "Bless it again with this release", coverage)


def _with_text_as_in(new: Record, theirs: dict[str, Row]) -> Record:
    """Format 2 gave some text a dtype of its own, which is a part of the digest."""
    if not (names := {name for name, row in theirs.items() if row["dtype"] == f"{PLAIN}Text"}):
        return new
    rows, values = new.rows.to_pylist(), {**new.metadata.texts, **Checkpoint.of(new).plain}
    for row in (row for row in rows if row["name"] in names and row["name"] in values):
        value, dtype = values[row["name"]], theirs[row["name"]]["dtype"]
        content = ascii(value if isinstance(value, str) else json.dumps(value, default=repr))
        row.update(dtype=dtype, digest=digests.of_bytes((dtype + content).encode()), value=None)
    return dataclasses.replace(new, rows=pa.Table.from_pylist(rows, SCHEMA))
