"""A run that has just been written, and is too large to load without need."""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.records import store
from accuracy_kit.records.schema import SCHEMA, Record

ROWS = 1 << 18
_BYTES = 1 << 27


def is_large(stream: store.Stream) -> bool:
    """By its rows or, since a row of tokens' losses can have megabytes, by its file."""
    return stream.size > ROWS or stream.path.stat().st_size > _BYTES


def opened(path: Path) -> Record:
    """A small record is read at once. A large one's rows stay in the file until `rows` is asked for."""
    stream = store.Stream(path)
    if not is_large(stream):
        return stream.whole()
    record = _LargeRecord(SCHEMA.empty_table(), stream.metadata, path)
    del vars(record)["rows"]  # which uncovers the property
    vars(record)["stream"] = stream
    return record


def path_if_unread(record: Record) -> Path | None:
    """The file that holds just this record, if its rows are only there."""
    return record.path if isinstance(record, _LargeRecord) and record.is_unread else None


class _LargeRecord(Record):
    """Once it holds its rows, as a copy by `dataclasses.replace` does, it is like any other record."""

    stream: store.Stream

    @cached_property
    def rows(self) -> pa.Table:
        return self.stream.whole().rows

    @property
    def is_unread(self) -> bool:
        return "rows" not in vars(self)

    @property
    def size(self) -> int:
        return self.stream.size if self.is_unread else super().size

    def scan(self, columns: Collection[str]) -> Iterator[pa.Table]:
        return store.scan(self.path, columns) if self.is_unread else super().scan(columns)

    def of_kind(self, *kinds: str, columns: Collection[str] = SCHEMA.names) -> pa.Table:
        parts = (Record(rows, self.metadata, self.path) for rows in self.scan({"kind", *columns}))
        return pa.concat_tables([part.of_kind(*kinds, columns=columns) for part in parts])

    def windows(self) -> Iterator[Record]:
        if not self.is_unread:
            yield self
            return
        pending = SCHEMA.empty_table()
        for rows in self.stream.tables():
            pending = pa.concat_tables([pending, rows])
            # More rows of the last step may follow.
            whole = pc.index(pending["step"], pending["step"][-1]).as_py()
            yield Record(pending.slice(0, whole), self.metadata, self.path)
            pending = pending.slice(whole)
        yield Record(pending, self.metadata, self.path)
