"""The sum of squares in Triton.

Each program takes a chunk. Every lane keeps its sum in two FP64 numbers, which is exact while the
squares lie in a window of 90 bits. The window is guessed from a sample of the chunk. A chunk that
does not fit is read again, one window after another from its largest square down.
"""

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.sum_squares import layout
from accuracy_kit_kernels.triton_tools import (
    INFINITY,
    TYPES,
    Value,
    find_span,
    first_tasks,
    launch,
    power_of_two,
    relaunch,
    upload,
    widen,
)

# For the sums to stay exact, no lane may add more than 128 squares, and no block be wider than 1024.
_BLOCK, _BLOCKS, _UNROLL, _WARPS, _REGISTERS = 1024, 64, 4, 8, 64

_UPPER_BITS, _LOWER_BITS = tl.constexpr(44), tl.constexpr(46)
_HEADROOM = tl.constexpr(8)
_INFINITE = tl.constexpr(0x7F800000)
_DIGITS, _UNIT = tl.constexpr(layout.DIGITS), tl.constexpr(layout.UNIT_EXPONENT)
_NANS, _INFINITIES, _ELEMENTS = map(tl.constexpr, (layout.NANS, layout.INFINITIES, layout.ELEMENTS))


def sum_squares(launches: layout.Launches, device: torch.device) -> torch.Tensor:
    total = torch.zeros(layout.SIZE, dtype=torch.int64, device=device)
    for dtype, tensors in launches:
        counts = list(map(torch.Tensor.numel, tensors))
        starts, tasks = first_tasks(counts, _BLOCK * _BLOCKS)
        table = upload([starts, counts, list(map(torch.Tensor.data_ptr, tensors))], device)
        options = {"DTYPE": TYPES[dtype], "BLOCK": _BLOCK, "BLOCKS": _BLOCKS, "UNROLL": _UNROLL, "num_warps": _WARPS}
        relaunch(_add_chunks, tasks, device, table, len(tensors), total, maxnreg=_REGISTERS, **options)
    relaunch(_carry, 1, device, total, num_warps=1)
    return total


def finish(accumulator: torch.Tensor) -> torch.Tensor:
    results = torch.empty(2, dtype=torch.float32, device=accumulator.device)
    launch(_finish, 1, accumulator.device, accumulator.contiguous(), results, num_warps=1)
    return results


@triton.jit(do_not_specialize=["spans"])
def _add_chunks(
    table: Value,
    spans: Value,
    total: Value,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    task = tl.program_id(0)
    span = find_span(table, spans, task)
    start = (task - tl.load(table + span)) * (BLOCK * BLOCKS)
    count = tl.minimum(tl.load(table + spans + span) - start, BLOCK * BLOCKS).to(tl.int32)
    address = tl.load(table + 2 * spans + span) + start * (DTYPE.primitive_bitwidth // 8)
    tl.atomic_add(total + _ELEMENTS, count.to(tl.int64), sem="relaxed")

    samples = tl.load(address.to(tl.pointer_type(DTYPE)) + tl.arange(0, 32) * count // 32)
    grid = _grid_below(tl.max(_square_bits(samples)), _HEADROOM)
    upper, lower, smallest = _read(address, count, grid, None, DTYPE, BLOCK, UNROLL)
    # The sums only grow, so a square that was too large for the window shows in them.
    largest = tl.max((upper - _magic(grid)).to(tl.uint64, bitcast=True)).to(tl.float64, bitcast=True)
    if (largest < _magic(grid) * 0.25) & (_last_place(tl.min(smallest)) >= grid):
        _flush(total, upper, lower, grid)
    else:
        if not (largest < INFINITY):
            _count_non_finite(total, address.to(tl.pointer_type(DTYPE)), count, BLOCK)
        bound = (largest * 2.0 + power_of_two(grid + _LOWER_BITS + _UNIT)).to(tl.float32)
        top = tl.minimum(bound.to(tl.uint32, bitcast=True), _INFINITE - 1)
        while top > 0:
            window = _grid_below(top, 0)
            window_upper, window_lower, below = _read(address, count, window, top, DTYPE, BLOCK, UNROLL)
            _flush(total, window_upper, window_lower, window)
            top = tl.max(below)


@triton.jit
def _read(
    address: Value,
    count: Value,
    grid: Value,
    top: Value,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> Value:
    """Each lane's two sums, and a witness.

    With no `top`, all squares are added, and the witness is just below the smallest that is not zero.
    Otherwise only those in the window are, and the witness is the largest below it.
    """
    lanes = tl.arange(0, BLOCK)
    lower = tl.zeros([BLOCK], tl.float64)
    upper = lower + _magic(grid)
    witness = tl.full([BLOCK], 0x7FFFFFFF if top is None else 0, tl.uint32)
    aligned = tl.multiple_of((address // 16 * 16).to(tl.pointer_type(DTYPE)), 16)
    whole = tl.where(address % 16 == 0, count // (BLOCK * UNROLL), 0) * (BLOCK * UNROLL)
    for offset in range(0, whole, BLOCK * UNROLL):
        for block in tl.static_range(UNROLL):
            values = tl.load(aligned + offset + block * BLOCK + lanes)
            upper, lower, witness = _add(upper, lower, witness, values, grid, top)
    for offset in range(whole, count, BLOCK):
        values = tl.load(address.to(tl.pointer_type(DTYPE)) + offset + lanes, offset + lanes < count, 0.0)
        upper, lower, witness = _add(upper, lower, witness, values, grid, top)
    return upper, lower, witness


@triton.jit
def _add(upper: Value, lower: Value, witness: Value, values: Value, grid: Value, top: Value) -> Value:
    bits = _square_bits(values)
    if top is None:
        witness = tl.minimum(witness, bits - 1)  # zero wraps around, and so drops out
    else:
        is_below = bits < tl.where(grid > 0, (grid + 1) << 23, 0).to(tl.uint32)
        witness = tl.maximum(witness, tl.where(is_below, bits, 0))
        bits = tl.where(is_below | (bits > top), 0, bits)
    square = bits.to(tl.float32, bitcast=True).to(tl.float64)
    raised = upper + square
    return raised, lower + (square - (raised - upper)), witness


@triton.jit
def _count_non_finite(total: Value, data: Value, count: Value, BLOCK: tl.constexpr) -> None:
    lanes = tl.arange(0, BLOCK)
    nans, infinities = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for offset in range(0, count, BLOCK):
        bits = _square_bits(tl.load(data + offset + lanes, offset + lanes < count, 0.0))
        nans += (bits > _INFINITE).to(tl.int32)
        infinities += (bits == _INFINITE).to(tl.int32)
    tl.atomic_add(total + _NANS, tl.sum(nans).to(tl.int64), sem="relaxed")
    tl.atomic_add(total + _INFINITIES, tl.sum(infinities).to(tl.int64), sem="relaxed")


@triton.jit
def _square_bits(values: Value) -> Value:
    wide = widen(values)
    return (wide * wide).to(tl.uint32, bitcast=True)


@triton.jit
def _last_place(bits: Value) -> Value:
    """The place of a square's last bit, counted from the accumulator's unit."""
    return tl.maximum((bits >> 23).to(tl.int32) - 1, 0)


@triton.jit
def _grid_below(bits: Value, headroom: Value) -> Value:
    """The lowest place of a window that has room for this square."""
    return tl.maximum(_last_place(bits) + 24 + headroom - _UPPER_BITS - _LOWER_BITS, 0)


@triton.jit
def _magic(grid: Value) -> Value:
    """Sums that start from this number round to the upper part's grid."""
    return power_of_two(grid + _LOWER_BITS + _UNIT + 52) * 1.5


@triton.jit
def _flush(total: Value, upper: Value, lower: Value, grid: Value) -> None:
    steps = upper.to(tl.int64, bitcast=True) - _magic(grid).to(tl.int64, bitcast=True)
    _add_shifted(total, tl.sum(steps), grid + _LOWER_BITS)
    _add_shifted(total, tl.sum((lower * power_of_two(-_UNIT - grid)).to(tl.int64)), grid)


@triton.jit
def _add_shifted(total: Value, value: Value, shift: Value) -> None:
    digits = total + (shift >> 5)
    low, high = (value & 0xFFFFFFFF) << (shift & 31), (value >> 32) << (shift & 31)
    tl.atomic_add(digits, low & 0xFFFFFFFF, sem="relaxed")
    tl.atomic_add(digits + 1, (low >> 32) + (high & 0xFFFFFFFF), sem="relaxed")
    tl.atomic_add(digits + 2, high >> 32, sem="relaxed")


@triton.jit
def _carry(total: Value) -> None:
    carried = tl.zeros([], tl.int64)
    for place in tl.static_range(_DIGITS):
        digit = tl.load(total + place) + carried
        tl.store(total + place, digit & 0xFFFFFFFF)
        carried = digit >> 32


@triton.jit
def _finish(total: Value, results: Value) -> None:
    carried = tl.zeros([], tl.int64)
    before, sticky, leading, exponent = carried, carried, carried, carried
    for place in tl.static_range(_DIGITS):
        digit = tl.load(total + place) + carried
        carried = digit >> 32
        digit = digit & 0xFFFFFFFF
        # The two leading digits, with a last bit that says whether anything follows them.
        leading = tl.where(digit != 0, (digit << 32) | before | sticky, leading)
        exponent = tl.where(digit != 0, 32 * (place - 1) + _UNIT, exponent)
        sticky = sticky | (before != 0).to(tl.int64)
        before = digit
    value = (leading.to(tl.uint64, bitcast=True).to(tl.float32).to(tl.float64) * power_of_two(exponent)).to(tl.float32)
    value = tl.where(tl.load(total + _INFINITIES) > 0, float("inf"), value)
    is_nan, nan = tl.load(total + _NANS) > 0, tl.full([], 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)
    tl.store(results, tl.where(is_nan, nan, value))
    tl.store(results + 1, tl.where(is_nan, nan, tl.sqrt(value.to(tl.float64)).to(tl.float32)))
