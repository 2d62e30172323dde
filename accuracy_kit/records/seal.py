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
    width = array.type.byte_width
    return array.buffers()[1].slice(array.offset * width, len(array) * width) if len(array) else pa.py_buffer(b"")
