"""Leave out and rewrite names as the user asks, and recognise those that a wrapper changed."""

import dataclasses
import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.compare.pairing import Row
from accuracy_kit.errors import IncomparableError
from accuracy_kit.records.schema import Record

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_WAYS_TO_MATCH = ("unwrapped", "unwrapped"), ("endings", "name"), ("name", "endings"), ("content", "content")


def is_ignored(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in globs)


def without(record: Record, globs: Sequence[str]) -> Record:
    """A glob that matches a file of a checkpoint's folder stands for all its entries."""
    if not globs:
        return record
    names = pc.unique(record.rows["name"]).to_pylist()
    files = tuple(f"{file}:" for file in record.metadata.companions if is_ignored(file, globs))
    ignored = pa.array([name for name in names if name.startswith(files) or is_ignored(name, globs)], pa.string())
    return dataclasses.replace(record, rows=record.rows.filter(~pc.field("name").isin(ignored)))


def ignore_flag(name: str, ending: str = "") -> str:
    """Return the flag that leaves a name out, as it is typed in a shell. `ending` is a glob."""
    return f"--ignore {shlex.quote(glob.escape(name) + ending)}"


def renamed(record: Record, rules: Sequence[tuple[str, str]]) -> tuple[Record, int]:
    """Return the record under its new names, and how many of them changed."""
    if not rules:
        return record, 0
    old = pc.unique(record.rows["name"])
    new, sources = old.to_pylist(), dict[str, str]()
    for pattern, replacement in rules:
        try:
            new = [re.sub(pattern, replacement, name) for name in new]
        except (re.error, IndexError) as error:
            raise IncomparableError(
                f"--rename {pattern}={replacement} is not valid: {error}. Give a regular expression."
            ) from None
    for before, after in zip(old.to_pylist(), new, strict=True):
        if sources.setdefault(after, before) != before:
            raise IncomparableError(
                f"--rename turns both {sources[after]} and {before} of {record.path} into {after}. Narrow the pattern."
            )
    column = pa.array(new, pa.string()).take(pc.index_in(record.rows["name"], old))
    rows = record.rows.set_column(2, record.rows.field("name"), column)
    changed = {before: after for after, before in sources.items() if after != before}
    return record.renamed(rows, changed), len(changed)


def likely_pairs(ours: dict[int, Row], theirs: dict[int, Row]) -> Iterator[tuple[int, int]]:
    """Among rows that one side lacks, find those that are one tensor under two names. A match must be the only one."""
    ours, theirs = dict(ours), dict(theirs)
    for our_way, their_way in _WAYS_TO_MATCH:
        found = defaultdict(list)
        for index, row in theirs.items():
            for key in _keys(row, their_way):
                found[key].append(index)
        for index, row in list(ours.items()):
            matches = [match for key in _keys(row, our_way) for match in found.get(key, ())[:2]]
            if len(matches) == 1 and matches[0] in theirs:
                del ours[index], theirs[matches[0]]
                yield index, matches[0]


def _keys(row: Row, way: str) -> set[str]:
    if way == "content":
        return {row["digest"]} if row["max_abs"] else set()
    if way == "endings":
        parts = row["name"].split(".")
        return {".".join(parts[start:]) for start in range(1, min(len(parts), 5))}
    return {_WRAPPERS.sub("", row["name"]) if way == "unwrapped" else row["name"]}


def rule_for(ours: str, theirs: str) -> str | None:
    """Return the --rename that removes a prefix or wrapper which only one of the names has."""
    short, long = sorted((ours, theirs), key=len)
    if long.endswith(f".{short}"):
        return f"^{re.escape(long.removesuffix(short))}="
    wrapper = _WRAPPERS.search(long)
    return f"{re.escape(wrapper[0])}=" if wrapper else None
