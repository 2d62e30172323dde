"""Write and read Parquet records.

Each has a seal: a hash of its content, which tells a whole record from a cut or edited one. It depends on the
values alone, not on how Parquet or Arrow lay them out, and guards against accidents, not forgery.
"""

import dataclasses
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from accuracy_kit.errors import RecordError
from accuracy_kit.records import limits
from accuracy_kit.records.atomic import replacing
from accuracy_kit.records.schema import FORMAT_VERSION, SCHEMA, SCHEMAS, Metadata, Record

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


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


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
        except (KeyError, TypeError):
            raise self._broken_seal() from None

    def whole(self) -> Record:
        return Record(pa.concat_tables([*self.tables()] or [SCHEMA.empty_table()]), self.metadata, self.path)

    def tables(self) -> Iterator[pa.Table]:
        sealer = Sealer()
        with self._opened() as file:
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group)
                try:
                    rows = rows.cast(self._schema)
                except (pa.ArrowException, ValueError):
                    raise RecordError(f"{self.path} does not have the columns of a record. {_REMEDY}") from None
                sealer.add(rows)
                for added in list(SCHEMA)[len(self._schema) :]:
                    rows = rows.append_column(added, pa.nulls(len(rows), added.type))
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


def seal(rows: pa.Table, metadata: str) -> str:
    sealer = Sealer()
    sealer.add(rows)
    return sealer.seal(metadata)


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
    return array.buffers()[1].slice(array.offset * width, len(array) * width) if len(array) else pa.py_buffer(b"")
