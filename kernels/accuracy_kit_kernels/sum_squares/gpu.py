"""The sum of squares in Triton.

Each program takes a chunk. Every lane keeps its sum in two FP64 numbers, which is exact while the
squares lie in a window of 90 bits. The window is guessed from a sample of the chunk. A chunk that
does not fit is read again, with sums that span the whole range.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.sum_squares import layout
from accuracy_kit_kernels.triton_tools import (
    FEW_REGISTERS,
    TYPES,
    Value,
    find_span,
    first_tasks,
    launch,
    power_of_two,
    upload,
    widen,
)

# For the sums to stay exact, no lane may add more than 128 squares, and no block be wider than 1024.
_BLOCK, _CHUNK_BYTES, _UNROLL, _WARPS = 1024, 1 << 17, 4, 8

_UPPER_BITS, _LOWER_BITS = tl.constexpr(44), tl.constexpr(46)
_HEADROOM = tl.constexpr(8)
_LEVELS, _TOP_PLACE, _LEVEL_BITS = map(tl.constexpr, (6, 233, 45))
_INFINITE = tl.constexpr(0x7F800000)
_SIZE, _DIGITS, _UNIT = map(tl.constexpr, (layout.SIZE, layout.DIGITS, layout.UNIT_EXPONENT))
_NANS, _INFINITIES, _ELEMENTS = map(tl.constexpr, (layout.NANS, layout.INFINITIES, layout.ELEMENTS))


def sum_squares(launches: layout.Launches, device: torch.device) -> torch.Tensor:
    total = torch.zeros(layout.SIZE, dtype=torch.int64, device=device)
    for dtype, tensors in launches:
        _launch(tensors, dtype, total, 0)
    launch(_carry, 1, device, total, num_warps=1)
    return total


def roots(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each one's norm. They are contiguous, and of one dtype."""
    device = tensors[0].device
    totals = torch.zeros(len(tensors), layout.SIZE, dtype=torch.int64, device=device)
    results = torch.empty(len(tensors), 2, dtype=torch.float32, device=device)
    _launch(tensors, tensors[0].dtype, totals, layout.SIZE)
    launch(_finish, len(tensors), device, totals, results, num_warps=1)
    return results[:, 1].contiguous()


def _launch(tensors: Sequence[torch.Tensor], dtype: torch.dtype, totals: torch.Tensor, stride: int) -> None:
    counts = list(map(torch.Tensor.numel, tensors))
    blocks = _CHUNK_BYTES // dtype.itemsize // _BLOCK
    starts, tasks = first_tasks(counts, _BLOCK * blocks)
    table = upload([starts, counts, list(map(torch.Tensor.data_ptr, tensors))], totals.device)
    options = {"DTYPE": TYPES[dtype], "BLOCK": _BLOCK, "BLOCKS": blocks, "UNROLL": _UNROLL, "num_warps": _WARPS}
    launch(_add_chunks, tasks, totals.device, table, len(tensors), totals, stride, **options, **FEW_REGISTERS)


def finish(accumulator: torch.Tensor) -> torch.Tensor:
    results = torch.empty(2, dtype=torch.float32, device=accumulator.device)
    launch(_finish, 1, accumulator.device, accumulator.contiguous(), results, num_warps=1)
    return results


@triton.jit(do_not_specialize=["spans", "stride"])
def _add_chunks(
    table: Value,
    spans: Value,
    total: Value,
    stride: Value,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    task = tl.program_id(0)
    span = find_span(table, spans, task)
    total += span * stride
    start = (task - tl.load(table + span)) * (BLOCK * BLOCKS)
    count = tl.minimum(tl.load(table + spans + span) - start, BLOCK * BLOCKS).to(tl.int32)
    address = tl.load(table + 2 * spans + span) + start * (DTYPE.primitive_bitwidth // 8)
    tl.atomic_add(total + _ELEMENTS, count.to(tl.int64), sem="relaxed")

    samples = _square_bits(tl.load(address.to(tl.pointer_type(DTYPE)) + tl.arange(0, 32) * count // 32))
    grid = _grid_below(tl.max(samples))
    fits = _fits(tl.min(samples - 1), grid)
    if fits:
        fits = _add_window(total, address, count, grid, DTYPE, BLOCK, UNROLL)
    if not fits:
        _add_any(total, address.to(tl.pointer_type(DTYPE)), count, BLOCK // 2, UNROLL * 2)


@triton.jit
def _fits(below_smallest: Value, grid: Value) -> Value:
    """Subtracting 1 from the squares' bits makes zero wrap around, so that it is never the smallest."""
    return _last_place(below_smallest) >= grid


@triton.jit
def _add_window(
    total: Value,
    address: Value,
    count: Value,
    grid: Value,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> Value:
    """Add the chunk if all its squares lie in the window, and tell whether they do."""
    lanes, magic = tl.arange(0, BLOCK), _magic(grid + _LOWER_BITS)
    lower = tl.zeros([BLOCK], tl.float64)
    upper, smallest = lower + magic, tl.full([BLOCK], 0x7FFFFFFF, tl.uint32)
    aligned = tl.multiple_of((address // 16 * 16).to(tl.pointer_type(DTYPE)), 16)
    whole = tl.where(address % 16 == 0, count // (BLOCK * UNROLL), 0) * (BLOCK * UNROLL)
    for offset in range(0, whole, BLOCK * UNROLL):
        for block in tl.static_range(UNROLL):
            upper, lower, smallest = _add(upper, lower, smallest, tl.load(aligned + offset + block * BLOCK + lanes))
    for offset in range(whole, count, BLOCK):
        values = tl.load(address.to(tl.pointer_type(DTYPE)) + offset + lanes, offset + lanes < count, 0.0)
        upper, lower, smallest = _add(upper, lower, smallest, values)
    # The sums only grow, so a square that was too large for the window shows in them.
    largest = tl.max((upper - magic).to(tl.uint64, bitcast=True)).to(tl.float64, bitcast=True)
    fits = (largest < magic * 0.25) & _fits(tl.min(smallest), grid)
    if fits:
        _flush(total, upper, grid + _LOWER_BITS)
        _add_shifted(total, tl.sum((lower * power_of_two(-_UNIT - grid)).to(tl.int64)), grid)
    return fits


@triton.jit
def _add(upper: Value, lower: Value, smallest: Value, values: Value) -> Value:
    bits = _square_bits(values)
    upper, rest = _split(upper, bits.to(tl.float32, bitcast=True).to(tl.float64))
    return upper, lower + rest, tl.minimum(smallest, bits - 1)


@triton.jit
def _split(sums: Value, terms: Value) -> Value:
    """The sums take what lies on their grid. The rest is handed on."""
    raised = sums + terms
    return raised, terms - (raised - sums)


@triton.jit
def _add_any(total: Value, data: Value, count: Value, BLOCK: tl.constexpr, UNROLL: tl.constexpr) -> None:
    """Six sums in each lane, 45 bits apart, and one for what they leave, span every finite square."""
    lanes, zeros, largest = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.uint32)
    sums, lowest = (), zeros
    for level in tl.static_range(_LEVELS):
        sums += (zeros + _magic(_TOP_PLACE - level * _LEVEL_BITS),)  # type: ignore[assignment]
    for offset in range(0, count, BLOCK * UNROLL):
        for block in tl.static_range(UNROLL):
            places = offset + block * BLOCK + lanes
            bits = _square_bits(tl.load(data + places, places < count, 0.0))
            largest = tl.maximum(largest, bits)
            rest = tl.where(bits < _INFINITE, bits, 0).to(tl.float32, bitcast=True).to(tl.float64)
            raised = ()
            for level in tl.static_range(_LEVELS):
                own, rest = _split(sums[level], rest)
                raised += (own,)  # type: ignore[assignment]
            sums, lowest = raised, lowest + rest
    for level in tl.static_range(_LEVELS):
        _flush(total, sums[level], _TOP_PLACE - level * _LEVEL_BITS)
    _add_shifted(total, tl.sum((lowest * 2.0**-_UNIT).to(tl.int64)), 0)
    if tl.max(largest) >= _INFINITE:
        _count_non_finite(total, data, count, BLOCK)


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
def _grid_below(bits: Value) -> Value:
    """The lowest place of a window that has room for this square."""
    return tl.maximum(_last_place(bits) + 24 + _HEADROOM - _UPPER_BITS - _LOWER_BITS, 0)


@triton.jit
def _magic(place: Value) -> Value:
    """Sums that start from this number round to that place."""
    return power_of_two(tl.zeros([], tl.int32) + place + _UNIT + 52) * 1.5


@triton.jit
def _flush(total: Value, sums: Value, place: Value) -> None:
    _add_shifted(total, tl.sum(sums.to(tl.int64, bitcast=True) - _magic(place).to(tl.int64, bitcast=True)), place)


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
    total, results = total + tl.program_id(0) * _SIZE, results + tl.program_id(0) * 2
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
