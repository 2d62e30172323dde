"""The digest in Triton.

Down whole rows, each column's sum of word times row key stays in a register, and meets its column
key once at the end. So does its sum for the sketch. Ragged ends, cuts through rows and wide
elements work out each element's keys.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.digest import formats, keys
from accuracy_kit_kernels.spans import Span
from accuracy_kit_kernels.triton_tools import (
    FEW_REGISTERS,
    INFINITY,
    TYPES,
    Value,
    beside_capture,
    find_span,
    first_tasks,
    launch,
    upload,
    widen,
)

_ROWS = keys.BAND // keys.COLUMNS
_FOR_LANES, _FOR_STATISTICS = {"UNROLL": 4, "num_warps": 4}, {"UNROLL": 8, "num_warps": 8, **FEW_REGISTERS}
_FOR_SKETCH = _FOR_STATISTICS | {"UNROLL": 4}  # the keys of its signs take registers

_COLUMNS, _LANES = tl.constexpr(keys.COLUMNS), tl.constexpr(keys.MAX_LANES)
_STATISTICS, _SKETCH, _BAND = map(tl.constexpr, (keys.STATISTICS, keys.SKETCH, keys.BAND))
_BLOCKS, _BLOCK, _GOLDEN = map(tl.constexpr, (keys.BLOCKS, keys.BLOCK, keys.GOLDEN))
_INCREMENT, _FIRST, _SECOND = map(tl.constexpr, (splitmix.INCREMENT, *splitmix.MULTIPLIERS))
_UNSIGNED = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64}
_SIGNED = {2: tl.int16, 4: tl.int32, 8: tl.int64}
_byte_values: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}


def summarize(
    launches: Iterable[list[Span]], count: int, width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    lanes = torch.zeros(count, keys.MAX_LANES, dtype=torch.int64, device=device)
    numbers = torch.zeros(count, width, dtype=torch.float64, device=device) if width else None
    for spans in launches:
        by_dtype = defaultdict(list)
        for span in spans:
            by_dtype[span.data.dtype].append(span)
        for dtype, alike in by_dtype.items():
            _launch(alike, dtype, lanes, numbers)
    return lanes, numbers


def _launch(spans: list[Span], dtype: torch.dtype, results: torch.Tensor, numbers: torch.Tensor | None) -> None:
    device, size = results.device, dtype.itemsize
    width = 0 if numbers is None else numbers.shape[1]
    is_sketched = width > keys.STATISTICS
    columns = list(zip(*_entries(spans, size, is_sketched), strict=True))
    starts, tasks = first_tasks(columns[0], _ROWS * keys.COLUMNS)
    table = upload([starts, *columns], device)
    form, number_size = formats.number_format(dtype)
    number = TYPES.get(dtype.to_real()) or (_SIGNED if form == formats.SIGNED else _UNSIGNED)[number_size]
    if form == formats.BYTE and (dtype, device) not in _byte_values:
        _byte_values[dtype, device] = beside_capture(formats.byte_values(dtype), device)
    partials = None if numbers is None else (numbers.new_zeros if is_sketched else numbers.new_empty)(tasks, width)
    launch(
        _add_chunks,
        tasks,
        device,
        *(table, len(starts), results, partials, _byte_values.get((dtype, device))),
        SIZE=size,
        WORD=_UNSIGNED[min(size, 4)],
        NUMBER=number,
        ROWS=_ROWS,
        WIDTH=width,
        **(_FOR_SKETCH if is_sketched else _FOR_STATISTICS if width else _FOR_LANES),
    )
    if numbers is not None:
        ends = dict(zip(columns[2], [*starts[1:], tasks], strict=True))  # an owner's spans are neighbours
        ranges = upload([ends, [0, *ends.values()]], device)
        launch(_collect, len(ends), device, ranges, len(ends), partials, numbers, WIDTH=width)


def _entries(spans: list[Span], size: int, is_sketched: bool) -> Iterator[tuple[int, ...]]:
    """A span's head is cut off, so that the rest starts a row and, for the sketch, no task crosses a band."""
    units = (keys.COLUMNS, keys.BAND) if is_sketched else (keys.COLUMNS,)
    for data, owner, base, run, pitch in spans:
        address, count = data.data_ptr(), data.numel()
        for unit in units if base and count <= run else ():
            if 0 < (head := -base % unit) < count:
                yield head, address, owner, base, run, pitch
                address, count, base = address + head * size, count - head, base + head
        yield count, address, owner, base, run, pitch


@triton.jit(do_not_specialize=["spans"])
def _add_chunks(
    table: Value,
    spans: Value,
    results: Value,
    partials: Value,
    byte_values: Value,
    SIZE: tl.constexpr,
    WORD: tl.constexpr,
    NUMBER: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = (SIZE + 3) // 4
    NUMBERS: tl.constexpr = SIZE * 8 // NUMBER.primitive_bitwidth
    task = tl.program_id(0)
    entry = table + find_span(table, spans, task)
    start = (task - tl.load(entry)) * (ROWS * _COLUMNS)
    length, base, run = tl.load(entry + spans), tl.load(entry + 4 * spans), tl.load(entry + 5 * spans)
    count = tl.minimum(length - start, ROWS * _COLUMNS).to(tl.int32)
    address = tl.load(entry + 2 * spans) + start * SIZE
    lanes = results + tl.load(entry + 3 * spans) * _LANES
    squares, largest, others = tl.zeros([], tl.float64), tl.zeros([], tl.float64), tl.zeros([], tl.int32)

    done = count * 0
    if WORDS == 1 and NUMBERS == 1:
        done = tl.where((run >= length) & (base % _COLUMNS == 0), count // (UNROLL * _COLUMNS), 0) * (UNROLL * _COLUMNS)
        row = (base + start) // _COLUMNS
        is_left = done > 0
        if is_left & (address % 16 == 0):
            aligned = tl.multiple_of((address // 16 * 16).to(tl.pointer_type(WORD)), 16)
            squares, largest, others = _add_rows(
                aligned, row, done, lanes, partials, byte_values, NUMBER, UNROLL, WIDTH, HOPES=True
            )
            is_left = not squares < INFINITY
        if is_left:
            data = address.to(tl.pointer_type(WORD))
            squares, largest, others = _add_rows(
                data, row, done, lanes, partials, byte_values, NUMBER, UNROLL, WIDTH, HOPES=False
            )

    pitch = tl.load(entry + 6 * spans)
    for offset in range(done, count, 512):
        places = offset + tl.arange(0, 512)
        position = start + places
        index = base + position // run * pitch + position % run
        row_low, row_high = _keys(_COLUMNS + index // _COLUMNS)
        column_low, column_high = _keys(index % _COLUMNS)
        for word in tl.static_range(WORDS):
            mixed = _mixed(tl.load(address.to(tl.pointer_type(WORD)) + places * WORDS + word, places < count, 0))
            _add_lanes(lanes + 2 * word, mixed * row_low * column_low, mixed * row_high * column_high)
        if partials is not None:
            for part in tl.static_range(NUMBERS):
                numbers = tl.load(address.to(tl.pointer_type(NUMBER)) + places * NUMBERS + part, places < count, 0)
                value, other = _finite(numbers, byte_values)
                wide = tl.where(places < count, value, 0.0).to(tl.float64)
                squares += tl.sum(wide * wide)
                largest = tl.maximum(largest, tl.max(tl.abs(wide)))
                others += tl.sum(other)
                if WIDTH > _STATISTICS and NUMBERS == 1:
                    signed = _signed(wide, row_low, column_low) * _factor(index // _COLUMNS)
                    _add_to_sketch(partials + WIDTH * task, signed, index % _COLUMNS, index // _BAND, SUMS_FIRST=False)

    if partials is not None:
        tl.store(partials + WIDTH * task, squares)
        tl.store(partials + WIDTH * task + 1, largest)
        tl.store(partials + WIDTH * task + 2, others.to(tl.float64))


@triton.jit
def _add_rows(
    data: Value,
    first_row: Value,
    count: Value,
    lanes: Value,
    partials: Value,
    byte_values: Value,
    NUMBER: tl.constexpr,
    UNROLL: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPES: tl.constexpr,
) -> Value:
    """If it `HOPES` that all values are finite and one is not, nothing is added, and the sum of squares shows it."""
    columns = tl.arange(0, _COLUMNS)
    low, high = tl.zeros([_COLUMNS], tl.uint64), tl.zeros([_COLUMNS], tl.uint64)
    squares, by_column = tl.zeros([_COLUMNS], tl.float64), tl.zeros([_COLUMNS], tl.float64)
    largest, others = _finite(tl.zeros([_COLUMNS], NUMBER), None)
    sign_keys = _keys(columns)[0].to(tl.uint32)
    for rows in range(0, count // _COLUMNS, UNROLL):
        for row in tl.static_range(UNROLL):
            words = tl.load(data + (rows + row) * _COLUMNS + columns)
            row_low, row_high = _keys(_COLUMNS + first_row + rows + row)
            low += _mixed(words) * row_low
            high += _mixed(words) * row_high
            if partials is not None:
                if HOPES:
                    value = _value(words.to(NUMBER, bitcast=True), byte_values)
                else:
                    value, other = _finite(words.to(NUMBER, bitcast=True), byte_values)
                    others += other
                if WIDTH > _STATISTICS:
                    value = _signed(value, row_low, sign_keys)
                squares = tl.fma(value.to(tl.float64), value.to(tl.float64), squares)
                largest = tl.maximum(largest, tl.abs(value))
                if WIDTH > _STATISTICS:
                    by_column = tl.fma(value.to(tl.float64), _factor(first_row + rows + row), by_column)
    total = tl.sum(squares) if WIDTH > 0 else tl.zeros([], tl.float64)
    if total < INFINITY:
        column_low, column_high = _keys(columns)
        _add_lanes(lanes, low * column_low, high * column_high)
        if WIDTH > _STATISTICS:
            own = partials + WIDTH * tl.program_id(0)
            _add_to_sketch(own, by_column, columns, first_row * _COLUMNS // _BAND, SUMS_FIRST=True)
    return total, tl.max(largest).to(tl.float64), tl.sum(others)


@triton.jit
def _signed(value: Value, row_key: Value, column_key: Value) -> Value:
    sign = (row_key.to(tl.uint32) * column_key.to(tl.uint32)) >> 31
    BITS: tl.constexpr = tl.uint64 if value.dtype == tl.float64 else tl.uint32
    return (value.to(BITS, bitcast=True) ^ (sign.to(BITS) << (BITS.primitive_bitwidth - 1))).to(
        value.dtype, bitcast=True
    )


@triton.jit
def _factor(row: Value) -> Value:
    return 1.0 + (row.to(tl.int64) * _GOLDEN).to(tl.int32).to(tl.float64) * 2.0**-33


@triton.jit
def _add_to_sketch(partial: Value, signed: Value, columns: Value, bands: Value, SUMS_FIRST: tl.constexpr) -> None:
    """Summing first pays once for a band, and not in a loop.

    The atomics' order shows only in FP64's last bits, and a sketch is kept in FP32.
    """
    own, signs = columns.to(tl.int32), _keys(columns)[1].to(tl.uint32)
    code, turns = own // _BLOCK * 73 << 3, (_keys(_COLUMNS + bands)[1] >> 1).to(tl.int32)
    for block in tl.static_range(_BLOCKS):
        places = (own + (code >> 3 * block) + (turns >> 3 * block)) & (_BLOCK - 1)
        term = signed * tl.where((signs >> (31 - block)) & 1 == 0, 0.5, -0.5)
        first = partial + _STATISTICS + _BLOCK * block
        if SUMS_FIRST:
            sums = tl.sum(tl.where(places[:, None] == tl.arange(0, _BLOCK)[None, :], term[:, None], 0.0), 0)
            tl.atomic_add(first + tl.arange(0, _BLOCK), sums, sem="relaxed")
        else:
            tl.atomic_add(first + places, term, signed != 0, sem="relaxed")


@triton.jit
def _keys(number: Value) -> Value:
    state = (number + 1).to(tl.uint64) * _INCREMENT
    state = (state ^ (state >> 30)) * _FIRST
    state = (state ^ (state >> 27)) * _SECOND
    state = state ^ (state >> 31)
    return (state.to(tl.uint32) | 1).to(tl.uint64), ((state >> 32).to(tl.uint32) | 1).to(tl.uint64)


@triton.jit
def _mixed(words: Value) -> Value:
    wide = words.to(tl.uint32)
    return (wide ^ (wide >> 16)).to(tl.uint64)


@triton.jit
def _add_lanes(lanes: Value, low: Value, high: Value) -> None:
    tl.atomic_add(lanes, tl.sum(low).to(tl.int64, bitcast=True), sem="relaxed")
    tl.atomic_add(lanes + 1, tl.sum(high).to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit
def _value(numbers: Value, byte_values: Value) -> Value:
    if byte_values is not None:
        values = tl.load(byte_values + numbers.to(tl.int32))
    elif numbers.dtype.is_floating() and numbers.dtype != tl.float64:
        values = widen(numbers)
    else:
        values = numbers.to(tl.float64)
    return values


@triton.jit
def _finite(numbers: Value, byte_values: Value) -> Value:
    """The value, or 0 where it is not finite, and a count of 1 there."""
    values = _value(numbers, byte_values)
    finite = tl.abs(values) < INFINITY
    return tl.where(finite, values, 0.0), tl.where(finite, 0, 1)


@triton.jit(do_not_specialize=["owners"])
def _collect(ranges: Value, owners: Value, partials: Value, results: Value, WIDTH: tl.constexpr) -> None:
    """Add up one tensor's tasks in a fixed order, where float atomics would have none."""
    entry = ranges + tl.program_id(0)
    last = tl.load(entry + owners + 1)
    squares, largest, others = tl.zeros([256], tl.float64), tl.zeros([256], tl.float64), tl.zeros([256], tl.float64)
    for first in range(tl.load(entry + owners), last, 256):
        tasks = first + tl.arange(0, 256)
        squares += tl.load(partials + WIDTH * tasks, tasks < last, 0.0)
        largest = tl.maximum(largest, tl.load(partials + WIDTH * tasks + 1, tasks < last, 0.0))
        others += tl.load(partials + WIDTH * tasks + 2, tasks < last, 0.0)
    numbers = results + WIDTH * tl.load(entry)
    before = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    tl.debug_barrier()
    tl.store(numbers, before[0] + tl.sum(squares))
    tl.store(numbers + 1, tl.maximum(before[1], tl.max(largest)))
    tl.store(numbers + 2, before[2] + tl.sum(others))
    if WIDTH > _STATISTICS:
        places = _STATISTICS + tl.arange(0, _SKETCH)
        sums = tl.zeros([32, _SKETCH], tl.float64)
        for first in range(tl.load(entry + owners), last, 32):
            rows = first + tl.arange(0, 32)[:, None]
            sums += tl.load(partials + WIDTH * rows + places[None, :], rows < last, 0.0)
        sketch = tl.load(numbers + places) + tl.sum(sums, 0)
        tl.debug_barrier()
        tl.store(numbers + places, sketch)
