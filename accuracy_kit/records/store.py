"""Write and read sealed Parquet records."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from accuracy_kit import limits
from accuracy_kit.errors import RecordError
from accuracy_kit.records.atomic import replacing
from accuracy_kit.records.schema import FORMAT_VERSION, SCHEMA, Metadata, Record
from accuracy_kit.records.seal import Sealer, seal

FILE_NAME = "records.parquet"
_METADATA, _SEAL = b"accuracy_kit", b"accuracy_kit.seal"
_STATISTICS = ["norm", "max_abs"]
_GROUP_ROWS = 1 << 18
_REMEDY = "Make the run again, or restore the file from its source."


def write(record: Record) -> None:
    metadata = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(record.metadata)})
    rows = record.rows.replace_schema_metadata({_METADATA: metadata, _SEAL: seal(record.rows, metadata)})
    with replacing(record.path) as file:
        pq.write_table(
            rows,
            file,
            row_group_size=_GROUP_ROWS,
            compression="zstd",
            use_dictionary=["kind", "name", "dtype"],
            use_byte_stream_split=_STATISTICS,
            write_statistics=False,
        )


def read(path: Path, content: bytes | None = None) -> Record:
    """The record in the file `path`, or in `content` if that is given."""
    return Stream(path, content).whole()


class Stream:
    """A record that is not yet read. Nothing in it can be trusted until `tables` has ended."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path, self._content = path, content
        with self._opened() as file:
            stored, self.size = file.schema_arrow.metadata or {}, file.metadata.num_rows
        try:
            self._text, self._seal = stored[_METADATA].decode(), stored.get(_SEAL)
            fields = json.loads(self._text)
            version = fields.pop("format_version")
        except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
            raise RecordError(
                f"{path} lacks accuracy-kit's metadata, so it is not a record, or another tool rewrote it. {_REMEDY}"
            ) from None
        if version != FORMAT_VERSION:
            raise RecordError(
                f"{path} has format version {version!r}, and this accuracy-kit reads version {FORMAT_VERSION}. "
                "Upgrade accuracy-kit."
            )
        if self.size > limits.ROWS:
            raise RecordError(f"{path} has {self.size:,} rows, and the limit is {limits.ROWS:,}. Record fewer steps.")
        known = {field.name for field in dataclasses.fields(Metadata)}
        if "name" not in fields:
            raise self._broken_seal()
        self.metadata = Metadata(**{key: value for key, value in fields.items() if key in known})

    def whole(self) -> Record:
        return Record(pa.concat_tables([*self.tables()] or [SCHEMA.empty_table()]), self.metadata, self.path)

    def tables(self) -> Iterator[pa.Table]:
        sealer = Sealer()
        with self._opened() as file:
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group)
                try:
                    rows = rows.cast(SCHEMA)
                except (pa.ArrowException, ValueError):
                    raise RecordError(f"{self.path} does not have the columns of a record. {_REMEDY}") from None
                sealer.add(rows)
                yield rows
        if self._seal != sealer.seal(self._text).encode():
            raise self._broken_seal()

    def _broken_seal(self) -> RecordError:
        return RecordError(f"{self.path} does not match its seal: it was cut or edited after it was written. {_REMEDY}")

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            # Arrow's own files only: its threads abort the process if they still hold a Python object at exit.
            with pa.OSFile(os.fsencode(self.path)) if self._content is None else _in_memory(self._content) as file:
                yield pq.ParquetFile(file)
        except (pa.ArrowException, OSError, ValueError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise RecordError(f"{self.path} is not a readable Parquet record: {cause}. {_REMEDY}") from None


def _in_memory(content: bytes) -> pa.BufferReader:
    copy = pa.BufferOutputStream()
    copy.write(content)
    return pa.BufferReader(copy.getvalue())
