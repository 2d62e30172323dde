"""A run that is too large to load without need."""

import dataclasses
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.errors import RecordError
from accuracy_kit.records import store
from accuracy_kit.records.schema import SCHEMA, Record

ROWS = 1 << 18
_BYTES = 1 << 27
"""A row of tokens' losses can have megabytes."""


def opened(path: Path, is_trusted: bool = False) -> Record:
    """A large run's rows stay in the file until `rows` is asked for. One that was just written `is_trusted`."""
    stream = store.Stream(path)
    if not stream.metadata.is_run or (stream.size <= ROWS and path.stat().st_size <= _BYTES):
        return stream.whole()
    steps = np.zeros(0)
    for rows in () if is_trusted else stream.tables():  # which checks the seal
        if (np.diff(steps := np.append(steps[-1:], rows["step"])) < 0).any():
            raise RecordError(f"the steps of {path} are out of order. Make the run again.")
    record = _LargeRecord(SCHEMA.empty_table(), stream.metadata, path)
    del vars(record)["rows"]  # which uncovers the property
    vars(record)["stream"] = stream
    return record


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

    def whole(self) -> Record:
        return dataclasses.replace(self)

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
        for rows in store.scan(self.path, SCHEMA.names):
            pending = pa.concat_tables([pending, rows])
            # More rows of the last step may follow.
            if whole := pc.index(pending["step"], pending["step"][-1]).as_py():
                yield Record(pending.slice(0, whole), self.metadata, self.path)
            pending = pending.slice(whole)
        yield Record(pending, self.metadata, self.path)
