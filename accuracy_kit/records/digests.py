"""Turn lanes and exact values into the hex digests of the record."""

from collections.abc import Sequence

import xxhash


def of_lanes(dtype: str, shape: Sequence[int], lanes: Sequence[int]) -> str:
    return of_bytes(header(dtype, shape) + b"".join((lane % 2**64).to_bytes(8, "little") for lane in lanes))


def header(dtype: str, shape: Sequence[int]) -> bytes:
    """What is hashed before the lanes."""
    return f"{dtype}[{','.join(map(str, shape))}]".encode()


def of_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)
