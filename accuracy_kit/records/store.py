"""Write and read sealed Parquet records."""

import dataclasses
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from accuracy_kit.errors import RecordError
from accuracy_kit.records.atomic import replacing
from accuracy_kit.records.schema import FORMAT_VERSION, SCHEMA, Metadata, Record
from accuracy_kit.records.seal import seal

FILE_NAME = "records.parquet"
_METADATA, _SEAL = b"accuracy_kit", b"accuracy_kit.seal"
_STATISTICS = ["norm", "max_abs"]
_REMEDY = "Make the run again, or restore the file from its source."


def write(record: Record) -> None:
    metadata = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(record.metadata)})
    rows = record.rows.replace_schema_metadata({_METADATA: metadata, _SEAL: seal(record.rows, metadata)})
    with replacing(record.path) as file:
        pq.write_table(
            rows,
            file,
            compression="zstd",
            use_dictionary=["kind", "name", "dtype"],
            use_byte_stream_split=_STATISTICS,
            write_statistics=False,
        )


def _in_memory(content: bytes) -> pa.BufferReader:
    copy = pa.BufferOutputStream()
    copy.write(content)
    return pa.BufferReader(copy.getvalue())


def read(path: Path, content: bytes | None = None) -> Record:
    """The record in the file `path`, or in `content` if that is given."""
    try:
        # Arrow's own files only: its threads abort the process if they still hold a Python object at exit.
        with pa.OSFile(os.fsencode(path)) if content is None else _in_memory(content) as file:
            rows = pq.ParquetFile(file).read()
    except (pa.ArrowException, OSError, ValueError) as error:
        raise RecordError(f"{path} is not a readable Parquet record: {error} {_REMEDY}") from None
    stored = rows.schema.metadata or {}
    try:
        metadata = stored[_METADATA].decode()
        fields = json.loads(metadata)
        version = fields.pop("format_version")
    except (KeyError, ValueError, TypeError, AttributeError):
        raise RecordError(
            f"{path} lacks accuracy-kit's metadata, so it is not a record, or another tool rewrote it. {_REMEDY}"
        ) from None
    if version != FORMAT_VERSION:
        raise RecordError(
            f"{path} has format version {version!r}, and this accuracy-kit reads version {FORMAT_VERSION}. "
            "Upgrade accuracy-kit."
        )
    try:
        rows = rows.cast(SCHEMA)
    except (pa.ArrowException, ValueError):
        raise RecordError(f"{path} does not have the columns of a record. {_REMEDY}") from None
    if stored.get(_SEAL) != seal(rows, metadata).encode():
        raise RecordError(f"{path} does not match its seal: it was cut or edited after it was written. {_REMEDY}")
    known = {field.name for field in dataclasses.fields(Metadata)}
    return Record(rows, Metadata(**{key: value for key, value in fields.items() if key in known}), path)
