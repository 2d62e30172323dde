"""A hash of a record's content, which tells a whole record from a cut or edited one.

It depends on the values alone, not on how Parquet or Arrow lay them out. It guards against
accidents, not forgery.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash


def seal(rows: pa.Table, metadata: str) -> str:
    hashers: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    for name in rows.column_names:
        for chunk in rows[name].chunks:
            for stream, data in _streams(name, chunk):
                if len(data):
                    hashers[stream].update(data)
    streams = "".join(f"{stream}={hashers[stream].hexdigest()}\n" for stream in sorted(hashers))
    return xxhash.xxh3_128_hexdigest(f"{streams}{metadata}".encode())


def _streams(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Buffer]]:
    yield f"{name}.present", _bytes(pc.cast(array.is_valid(), pa.uint8()))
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


def _bytes(array: pa.Array) -> pa.Buffer:
    width = array.type.byte_width
    return array.buffers()[1].slice(array.offset * width, len(array) * width) if len(array) else pa.py_buffer(b"")
