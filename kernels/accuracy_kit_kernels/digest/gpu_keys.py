"""`keys.py` in Triton."""

import triton
import triton.language as tl

from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.digest import keys
from accuracy_kit_kernels.triton_tools import Value

_COLUMNS, _BLOCK, _GOLDEN = map(tl.constexpr, (keys.COLUMNS, keys.BLOCK, keys.GOLDEN))
_INCREMENT, _FIRST, _SECOND = map(tl.constexpr, (splitmix.INCREMENT, *splitmix.MULTIPLIERS))


@triton.jit
def packed_keys_of_row(row: Value) -> Value:
    state = (_COLUMNS + row + 1).to(tl.uint64) * _INCREMENT
    state = (state ^ (state >> 30)) * _FIRST
    state = (state ^ (state >> 27)) * _SECOND
    return ((state ^ (state >> 31)) | 0x100000001).to(tl.int64, bitcast=True)


@triton.jit
def keys_of_row(row: Value) -> Value:
    packed = packed_keys_of_row(row)
    return packed.to(tl.uint32).to(tl.uint64), (packed >> 32).to(tl.uint32).to(tl.uint64)


@triton.jit
def keys_of_columns(table: Value, columns: Value) -> Value:
    return tl.load(table + columns).to(tl.uint64), tl.load(table + _COLUMNS + columns).to(tl.uint64)


@triton.jit
def factor(row: Value) -> Value:
    turned = (row.to(tl.uint32) * _GOLDEN).to(tl.int32).to(tl.float64)
    return tl.fma(turned, tl.full([], 2.0**-33, tl.float64), tl.full([], 1.0, tl.float64))  # exact


@triton.jit
def turn(columns: Value, bands: Value, block: tl.constexpr) -> Value:
    """How far a column's sum in a block of the sketch is from its own number."""
    return (columns // _BLOCK * 73 << 3 >> 3 * block) + ((keys_of_row(bands)[1] >> 1).to(tl.int32) >> 3 * block)


@triton.jit
def half(values: Value, column_keys: Value, block: tl.constexpr) -> Value:
    return values * tl.where((column_keys.to(tl.uint32) >> (31 - block)) & 1 == 0, 0.5, -0.5)
