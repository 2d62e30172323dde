"""Write and read Parquet records.

Each has a seal: a hash of its content, which tells a whole record from a cut or edited one. It depends on the
values alone, not on how Parquet or Arrow lay them out, and guards against accidents, not forgery.
"""

import dataclasses
import json
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from accuracy_kit.errors import RecordError
from accuracy_kit.records import limits, migrate
from accuracy_kit.records.atomic import replacing
from accuracy_kit.records.schema import FORMAT_VERSION, SCHEMA, SCHEMAS, Metadata, Record

FILE_NAME = "records.parquet"
_METADATA, _SEAL = b"accuracy_kit", b"accuracy_kit.seal"
_MAGIC = b"PAR1"
_ENCODING: dict[str, Any] = {
    "compression": "zstd",
    "use_dictionary": ["kind", "name", "dtype"],
    "use_byte_stream_split": ["norm", "max_abs"],
    "write_statistics": False,
}
_GROUP_ROWS = 1 << 18
# A row of tokens' losses can have megabytes, so a count of rows alone does not bound the memory.
_GROUP_BYTES = 1 << 27
_REMEDY = "Make the run again, or restore the file from its source."


def write(record: Record) -> None:
    with drafting(record.path, record.rows.schema) as draft:
        draft.add(record.rows)
        draft.seal(record.metadata)


@contextmanager
def drafting(path: Path, schema: pa.Schema = SCHEMA) -> Iterator["Draft"]:
    """The draft takes the place of `path` when the block ends well. It must have been sealed by then."""
    schema = schema.remove_metadata()
    with replacing(path) as file, pq.ParquetWriter(file, schema, **_ENCODING) as writer:
        yield Draft(file, writer, schema)


class Draft:
    """A record that is written as its rows come. Its metadata follows last, and may depend on those rows."""

    def __init__(self, file: BinaryIO, writer: pq.ParquetWriter, schema: pa.Schema) -> None:
        self._file, self._writer, self._schema, self._sealer = file, writer, schema, Sealer()
        self._pending = schema.empty_table()

    def add(self, rows: pa.Table) -> None:
        self._sealer.add(rows)
        self._pending = pa.concat_tables([self._pending, rows]) if len(self._pending) else rows
        while len(self._pending) >= _GROUP_ROWS or self._pending.nbytes >= _GROUP_BYTES:
            self._write_group()

    def scan(self, columns: Collection[str]) -> Iterator[pa.Table]:
        """Read the rows back. No more can be added then."""
        self._end_rows()
        return scan(Path(self._file.name), columns)

    def seal(self, metadata: Metadata) -> None:
        """Parquet keeps metadata in its footer, and pyarrow wants it at the start. So the footer is written anew."""
        self._end_rows()
        text = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(metadata)})
        schema = self._schema.with_metadata({_METADATA: text, _SEAL: self._sealer.seal(text)})
        without_rows, encoded = pa.BufferOutputStream(), pa.BufferOutputStream()
        pq.ParquetWriter(without_rows, schema, **_ENCODING).close()
        footer = pq.read_metadata(pa.BufferReader(without_rows.getvalue()))
        with _parquet(Path(self._file.name)) as file:
            drafted = file.metadata
        footer.append_row_groups(drafted)
        footer.write_metadata_file(encoded)
        # A footer is followed by its length in four bytes, and by the magic.
        self._file.seek(-(drafted.serialized_size + 4 + len(_MAGIC)), os.SEEK_END)
        self._file.write(encoded.getvalue()[len(_MAGIC) :])
        self._file.truncate()

    def _write_group(self) -> None:
        self._writer.write_table(self._pending.slice(0, _GROUP_ROWS), _GROUP_ROWS)
        self._pending = self._pending.slice(min(_GROUP_ROWS, len(self._pending)))

    def _end_rows(self) -> None:
        if len(self._pending):
            self._write_group()
        self._writer.close()
        self._file.flush()


def scan(path: Path, columns: Collection[str]) -> Iterator[pa.Table]:
    """Some columns of a file that is known to be whole. The seal covers all columns, so it is not checked."""
    wanted = pa.schema([field for field in SCHEMA if field.name in columns])
    with _parquet(path) as file:
        present = [name for name in wanted.names if name in file.schema_arrow.names]
        for group in range(file.num_row_groups):
            yield migrate.rows(file.read_row_group(group, present), wanted).cast(wanted)


def column_bytes(path: Path) -> Counter[str]:
    """How much of the file each column takes."""
    sizes = Counter[str]()
    with _parquet(path) as file:
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for column in map(group.column, range(group.num_columns)):
                sizes[column.path_in_schema.partition(".")[0]] += column.total_compressed_size
    return sizes


def read(path: Path, content: bytes | None = None) -> Record:
    """The record in the file `path`, or in `content` if that is given."""
    return Stream(path, content).whole()


class Stream:
    """A record that is not yet read. Nothing in it can be trusted until `tables` has ended."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path, self._content = path, content
        with _parquet(path, content) as file:
            stored, self.size = file.schema_arrow.metadata or {}, file.metadata.num_rows
        try:
            self._text, self._seal = stored[_METADATA].decode(), stored.get(_SEAL)
            fields = json.loads(self._text)
            version = fields.pop("format_version")
        except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
            raise RecordError(
                f"{path} lacks accuracy-kit's metadata, so it is not a record, or another tool rewrote it. {_REMEDY}"
            ) from None
        if type(version) is not int or version not in SCHEMAS:
            raise RecordError(
                f"{path} has format version {version!r}, and this accuracy-kit reads up to version {FORMAT_VERSION}. "
                "Upgrade accuracy-kit."
            )
        self._schema = SCHEMAS[version]
        if self.size > limits.ROWS:
            raise RecordError(f"{path} has {self.size:,} rows, and the limit is {limits.ROWS:,}. Record fewer steps.")
        try:
            self.metadata = Metadata.from_json(fields)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise self._broken_seal() from None
        self.stored_profile: dict[str, Any] = fields.get("profile", {})
        """An earlier release's may have words that `metadata` hides."""

    def whole(self) -> Record:
        return Record(pa.concat_tables([*self.tables()] or [SCHEMA.empty_table()]), self.metadata, self.path)

    def tables(self) -> Iterator[pa.Table]:
        sealer = Sealer()
        with _parquet(self.path, self._content) as file:
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group)
                try:
                    rows = rows.cast(self._schema)
                except (pa.ArrowException, ValueError):
                    raise RecordError(f"{self.path} does not have the columns of a record. {_REMEDY}") from None
                sealer.add(rows)
                yield migrate.rows(rows, SCHEMA)
        if self._seal != sealer.seal(self._text).encode():
            raise self._broken_seal()

    def _broken_seal(self) -> RecordError:
        return RecordError(f"{self.path} does not match its seal: it was cut or edited after it was written. {_REMEDY}")


@contextmanager
def _parquet(path: Path, content: bytes | None = None) -> Iterator[pq.ParquetFile]:
    try:
        # Arrow's own files only: its threads abort the process if they still hold a Python object at exit.
        with pa.OSFile(os.fsencode(path)) if content is None else _in_memory(content) as file:
            yield pq.ParquetFile(file)
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise RecordError(f"{path} is not a readable Parquet record: {cause}. {_REMEDY}") from None


def _in_memory(content: bytes) -> pa.BufferReader:
    copy = pa.BufferOutputStream()
    copy.write(content)
    return pa.BufferReader(copy.getvalue())


class Sealer:
    def __init__(self) -> None:
        self._hashers: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def add(self, rows: pa.Table) -> None:
        for name in rows.column_names:
            for chunk in rows[name].chunks:
                for stream, data in _streams(name, chunk):
                    if len(data):
                        self._hashers[stream].update(data)

    def seal(self, metadata: str) -> str:
        streams = "".join(f"{stream}={self._hashers[stream].hexdigest()}\n" for stream in sorted(self._hashers))
        return xxhash.xxh3_128_hexdigest(f"{streams}{metadata}".encode())


def _streams(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Buffer]]:
    yield f"{name}.present", pa.py_buffer(_presence(array))
    array = array.drop_null()
    if not len(array):
        return
    if pa.types.is_list(array.type):
        yield f"{name}.lengths", _bytes(pc.list_value_length(array))
        yield from _streams(f"{name}.items", array.flatten())
    elif pa.types.is_string(array.type):
        offsets = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)
        yield f"{name}.lengths", pa.py_buffer(np.diff(offsets))
        yield f"{name}.data", array.buffers()[2][int(offsets[0]) : int(offsets[-1])]
    else:
        yield f"{name}.data", _bytes(pc.cast(array, pa.uint8()) if pa.types.is_boolean(array.type) else array)


def _presence(array: pa.Array) -> np.ndarray:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count, np.uint8)
    return array.is_valid().to_numpy(zero_copy_only=False).view(np.uint8)


def _bytes(array: pa.Array) -> pa.Buffer:
    width = array.type.bit_width // 8  # pyarrow 15 has no `byte_width` for numbers
    return array.buffers()[1].slice(array.offset * width, len(array) * width)
