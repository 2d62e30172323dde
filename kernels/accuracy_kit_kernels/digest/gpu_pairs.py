"""The digest's loop over rows of BF16 or FP16, two numbers to a word, in the PTX of Hopper and later.

At two bytes an element the count of instructions is the limit, and this takes a quarter off it. Every sum is still
exact or in FP64.
"""

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.digest import keys
from accuracy_kit_kernels.digest.gpu_keys import factor
from accuracy_kit_kernels.triton_tools import Value, widen

_PAIRS = tl.constexpr(keys.COLUMNS // 2)
_WIDEN = "{.reg .b16 a, b; mov.b32 {a, b}, $3; cvt.f64.T $0, a; cvt.f64.T $1, b; max.xorsign.abs.Tx2 $2, $3, $4;}"
_WIDEN_BF16, _WIDEN_FP16 = tl.constexpr(_WIDEN.replace("T", "bf16")), tl.constexpr(_WIDEN.replace("T", "f16"))
_NEGATE = tl.constexpr("{.reg .b32 s; prmt.b32 s, $2, $3, 0x7632; and.b32 s, s, 0x80008000; xor.b32 $0, $1, s;}")
# The assembler keeps this as one instruction, where it would split `mad.wide` in two.
_MULTIPLY_ADD = tl.constexpr(
    "{.reg .b32 a, b; mov.b64 {a, b}, $3; mad.lo.cc.u32 a, $1, $2, a; madc.hi.u32 b, $1, $2, b; mov.b64 $0, {a, b};}"
)


def can_read(dtype: torch.dtype, device: torch.device) -> bool:
    is_half = dtype in (torch.bfloat16, torch.float16)
    return is_half and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def sums_of_pairs(
    data: Value,
    first_row: Value,
    row_keys: Value,
    column_keys: Value,
    rows: Value,
    NUMBER: tl.constexpr,
    SKETCHES: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
) -> Value:
    """Each column's two sums for the lanes and its sum for the sketch, the sum of squares and the largest magnitude."""
    WIDEN: tl.constexpr = _WIDEN_BF16 if tl.bfloat16 == NUMBER else _WIDEN_FP16
    pairs = tl.arange(0, _PAIRS)
    low, high = tl.zeros([_PAIRS], tl.uint64), tl.zeros([_PAIRS], tl.uint64)
    odd_low, odd_high = low, high
    squares, largest = tl.zeros([_PAIRS], tl.float64), tl.zeros([_PAIRS], tl.uint32)
    even_sums, odd_sums = squares, squares
    even_keys, odd_keys = tl.load(column_keys + tl.arange(0, 2 * _PAIRS)).reshape(_PAIRS, 2).split()
    for start in tl.range(0, rows, UNROLL, num_stages=STAGES):
        for row in tl.static_range(UNROLL):
            words, packed = tl.load(data + start * _PAIRS + row * _PAIRS + pairs), tl.load(row_keys + start + row)
            row_low, row_high = packed.to(tl.uint32), (packed >> 32).to(tl.uint32)
            low, high = _add_product(low, words, row_low), _add_product(high, words, row_high)
            odd_low = _add_product(odd_low, words >> 16, row_low)
            odd_high = _add_product(odd_high, words >> 16, row_high)
            if SKETCHES:
                signs = words, row_low * even_keys, row_low * odd_keys
                words = tl.inline_asm_elementwise(_NEGATE, "=r,r,r,r", signs, tl.uint32, is_pure=True, pack=1)
            even, odd, largest = tl.inline_asm_elementwise(
                WIDEN, "=d,=d,=r,r,r", (words, largest), (tl.float64, tl.float64, tl.uint32), is_pure=True, pack=1
            )
            squares = tl.fma(odd, odd, tl.fma(even, even, squares))
            if SKETCHES:
                size = factor(first_row.to(tl.int32) + start + row)
                even_sums, odd_sums = tl.fma(even, size, even_sums), tl.fma(odd, size, odd_sums)
    # The whole words were summed, so the odd columns' share is taken off here.
    lows, highs = tl.interleave(low - (odd_low << 16), odd_low), tl.interleave(high - (odd_high << 16), odd_high)
    top = tl.max(tl.maximum(largest & 0x7FFF, largest >> 16 & 0x7FFF)).to(tl.uint16).to(NUMBER, bitcast=True)
    return lows, highs, tl.interleave(even_sums, odd_sums), tl.sum(squares), widen(top).to(tl.float64)


@triton.jit
def _add_product(total: Value, word: Value, key: Value) -> Value:
    return tl.inline_asm_elementwise(_MULTIPLY_ADD, "=l,r,r,l", (word, key, total), tl.uint64, is_pure=True, pack=1)
