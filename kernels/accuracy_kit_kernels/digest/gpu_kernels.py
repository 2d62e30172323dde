"""The digest's Triton kernels.

Down whole rows, each column's sum of word times row key stays in a register, and meets its column
key once at the end. So does its sum for the sketch. Ragged ends, cuts through rows and wide
elements work out each element's keys.
"""

import triton
import triton.language as tl

from accuracy_kit_kernels.digest import keys
from accuracy_kit_kernels.digest.gpu_keys import factor, half, keys_of_columns, keys_of_row, packed_keys_of_row, turn
from accuracy_kit_kernels.digest.gpu_pairs import sums_of_pairs
from accuracy_kit_kernels.triton_tools import INFINITY, Value, find_span, widen

_COLUMNS, _LANES, _ROWS = map(tl.constexpr, (keys.COLUMNS, keys.MAX_LANES, keys.BAND // keys.COLUMNS))
_STATISTICS, _SKETCH, _BAND = map(tl.constexpr, (keys.STATISTICS, keys.SKETCH, keys.BAND))
_BLOCKS, _BLOCK = map(tl.constexpr, (keys.BLOCKS, keys.BLOCK))


@triton.jit(do_not_specialize=["spans"])
def add_chunks(
    table: Value,
    spans: Value,
    addresses: Value,
    key_table: Value,
    results: Value,
    scratch: Value,
    byte_values: Value,
    SIZE: tl.constexpr,
    WORD: tl.constexpr,
    NUMBER: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    IN_PAIRS: tl.constexpr,
) -> None:
    """A task reads up to a band. Its row of `scratch` has its rows' keys, and then its `WIDTH` numbers."""
    WORDS: tl.constexpr = (SIZE + 3) // 4
    NUMBERS: tl.constexpr = SIZE * 8 // NUMBER.primitive_bitwidth
    task, column_keys = tl.program_id(0), key_table.to(tl.pointer_type(tl.uint32))
    entry = table + find_span(table, spans, task)
    start = (task - tl.load(entry)) * _BAND
    length, base, run = tl.load(entry + spans), tl.load(entry + 4 * spans), tl.load(entry + 5 * spans)
    count = tl.minimum(length - start, _BAND).to(tl.int32)
    address = tl.load(addresses + tl.load(entry + 7 * spans)) + tl.load(entry + 2 * spans) + start * SIZE
    lanes, row = results + tl.load(entry + 3 * spans) * (_LANES + WIDTH), (base + start) // _COLUMNS
    squares, largest, others = tl.zeros([], tl.float64), tl.zeros([], tl.float64), tl.zeros([], tl.int32)
    row_keys, partial = None, None
    if WIDTH > 0:
        # With statistics, arithmetic is the limit and not memory. So no two threads work out the same row's keys.
        row_keys = scratch + task.to(tl.int64) * (_ROWS + WIDTH)
        tl.store(row_keys + tl.arange(0, _ROWS), packed_keys_of_row(row + tl.arange(0, _ROWS)))
        partial = (row_keys + _ROWS).to(tl.pointer_type(tl.float64))
        if WIDTH > _STATISTICS:
            tl.store(partial + _STATISTICS + tl.arange(0, _SKETCH), 0.0)
        tl.debug_barrier()

    rows = count * 0
    if WORDS == 1 and NUMBERS == 1:
        rows = tl.where((run >= length) & (base % _COLUMNS == 0), count // (UNROLL * _COLUMNS), 0) * UNROLL
        is_left = rows > 0
        if is_left & (address % 16 == 0):
            aligned = tl.multiple_of((address // 16 * 16).to(tl.pointer_type(tl.uint32 if IN_PAIRS else WORD)), 16)
            if IN_PAIRS:
                low, high, by_column, squares, largest = sums_of_pairs(
                    aligned, row, row_keys, column_keys, rows, NUMBER, WIDTH > _STATISTICS, UNROLL, STAGES
                )
            else:
                low, high, by_column, squares, largest, others = _sums_of_rows(
                    aligned, row, row_keys, column_keys, rows, byte_values, NUMBER, WIDTH, UNROLL, STAGES, HOPES=True
                )
            is_left = not squares < INFINITY
            if not is_left:
                _add_columns(lanes, partial, low, high, by_column, column_keys, row, WIDTH)
        if is_left:
            data = address.to(tl.pointer_type(WORD))
            low, high, by_column, squares, largest, others = _sums_of_rows(
                data, row, row_keys, column_keys, rows, byte_values, NUMBER, WIDTH, UNROLL=4, STAGES=1, HOPES=False
            )
            _add_columns(lanes, partial, low, high, by_column, column_keys, row, WIDTH)

    pitch = tl.load(entry + 6 * spans)
    for offset in range(rows * _COLUMNS, count, 512):
        places = offset + tl.arange(0, 512)
        position = start + places
        index = base + position // run * pitch + position % run
        row_low, row_high = keys_of_row(index // _COLUMNS)
        column_low, column_high = keys_of_columns(column_keys, index % _COLUMNS)
        for word in tl.static_range(WORDS):
            mixed = _mixed(tl.load(address.to(tl.pointer_type(WORD)) + places * WORDS + word, places < count, 0))
            _add_lanes(lanes + 2 * word, mixed * row_low * column_low, mixed * row_high * column_high)
        if WIDTH > 0:
            for part in tl.static_range(NUMBERS):
                numbers = tl.load(address.to(tl.pointer_type(NUMBER)) + places * NUMBERS + part, places < count, 0)
                value, other = _finite(numbers, byte_values)
                wide = tl.where(places < count, value, 0.0).to(tl.float64)
                squares += tl.sum(wide * wide)
                largest = tl.maximum(largest, tl.max(tl.abs(wide)))
                others += tl.sum(other)
                if WIDTH > _STATISTICS and NUMBERS == 1:
                    signed = _signed(wide, row_low, column_low) * factor(index // _COLUMNS)
                    _add_to_sketch(partial, signed, index % _COLUMNS, column_high, index // _BAND)

    if WIDTH > 0:
        tl.store(partial, squares)
        tl.store(partial + 1, largest)  # type: ignore[operator]
        tl.store(partial + 2, others.to(tl.float64))  # type: ignore[operator]


@triton.jit
def _sums_of_rows(
    data: Value,
    first_row: Value,
    row_keys: Value,
    column_keys: Value,
    rows: Value,
    byte_values: Value,
    NUMBER: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    HOPES: tl.constexpr,
) -> Value:
    """Each column's two sums for the lanes and its sum for the sketch, and then the statistics.

    If it `HOPES` that all values are finite and one is not, the sum of squares shows it.
    """
    columns = tl.arange(0, _COLUMNS)
    low, high = tl.zeros([_COLUMNS], tl.uint64), tl.zeros([_COLUMNS], tl.uint64)
    squares, by_column = tl.zeros([_COLUMNS], tl.float64), tl.zeros([_COLUMNS], tl.float64)
    largest, others = _finite(tl.zeros([_COLUMNS], NUMBER), None)
    sign_keys = tl.load(column_keys + columns)
    for start in tl.range(0, rows, UNROLL, num_stages=STAGES):
        for row in tl.static_range(UNROLL):
            words = tl.load(data + start * _COLUMNS + row * _COLUMNS + columns)
            if WIDTH > 0:
                halves = row_keys.to(tl.pointer_type(tl.uint32)) + 2 * (start + row)
                row_low, row_high = tl.load(halves).to(tl.uint64), tl.load(halves + 1).to(tl.uint64)
            else:
                row_low, row_high = keys_of_row(first_row + start + row)
            low += _mixed(words) * row_low
            high += _mixed(words) * row_high
            if WIDTH > 0:
                if HOPES:
                    value = _value(words.to(NUMBER, bitcast=True), byte_values)
                else:
                    value, other = _finite(words.to(NUMBER, bitcast=True), byte_values)
                    others += other
                if WIDTH > _STATISTICS:
                    value = _signed(value, row_low, sign_keys)
                    by_column = tl.fma(value.to(tl.float64), factor(first_row.to(tl.int32) + start + row), by_column)
                squares = tl.fma(value.to(tl.float64), value.to(tl.float64), squares)
                largest = tl.maximum(largest, tl.abs(value))
    total = tl.sum(squares) if WIDTH > 0 else tl.zeros([], tl.float64)
    return low, high, by_column, total, tl.max(largest).to(tl.float64), tl.sum(others)


@triton.jit
def _add_columns(
    lanes: Value,
    partial: Value,
    low: Value,
    high: Value,
    by_column: Value,
    column_keys: Value,
    row: Value,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, _COLUMNS)
    column_low, column_high = keys_of_columns(column_keys, columns)
    _add_lanes(lanes, low * column_low, high * column_high)
    if WIDTH > _STATISTICS:
        for block in tl.static_range(_BLOCKS):
            # Eight neighbours go to a block's eight sums, turned by some places. So each sum can fetch its own.
            sources = columns // _BLOCK * _BLOCK + ((columns - turn(columns, row // _ROWS, block)) & (_BLOCK - 1))
            terms = tl.gather(half(by_column, column_high, block), sources, 0)
            sums = tl.sum(terms.reshape(_COLUMNS // _BLOCK, _BLOCK), 0)
            tl.store(partial + _STATISTICS + _BLOCK * block + tl.arange(0, _BLOCK), sums)
        tl.debug_barrier()  # a ragged end adds to them


@triton.jit
def _add_to_sketch(partial: Value, signed: Value, columns: Value, column_keys: Value, bands: Value) -> None:
    """The atomics' order shows only in FP64's last bits, and a sketch is kept in FP32."""
    own = columns.to(tl.int32)
    for block in tl.static_range(_BLOCKS):
        places = _STATISTICS + _BLOCK * block + ((own + turn(own, bands, block)) & (_BLOCK - 1))
        tl.atomic_add(partial + places, half(signed, column_keys, block), signed != 0, sem="relaxed")


@triton.jit
def _signed(value: Value, row_key: Value, column_key: Value) -> Value:
    sign = (row_key.to(tl.uint32) * column_key.to(tl.uint32)) >> 31
    BITS: tl.constexpr = tl.uint64 if value.dtype == tl.float64 else tl.uint32
    return (value.to(BITS, bitcast=True) ^ (sign.to(BITS) << (BITS.primitive_bitwidth - 1))).to(
        value.dtype, bitcast=True
    )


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


@triton.jit(do_not_specialize=["spans", "owners"])
def collect(
    table: Value,
    spans: Value,
    owners: Value,
    scratch: Value,
    results: Value,
    WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
    TASKS: tl.constexpr,
) -> None:
    """Add up some of the numbers of one tensor's tasks in a fixed order, where float atomics would have none."""
    PARTS: tl.constexpr = (WIDTH + PLACES - 1) // PLACES
    entry = table + 8 * spans + tl.program_id(0) // PARTS
    places = tl.program_id(0) % PARTS * PLACES + tl.arange(0, PLACES)
    partials, last = (scratch + _ROWS).to(tl.pointer_type(tl.float64)), tl.load(entry + owners + 1)
    sums, largest = tl.zeros([TASKS, PLACES], tl.float64), tl.zeros([TASKS, PLACES], tl.float64)
    for first in range(tl.load(entry + owners), last, TASKS):
        tasks = first + tl.arange(0, TASKS)[:, None]
        found = tl.load(partials + (_ROWS + WIDTH) * tasks + places, (tasks < last) & (places < WIDTH), 0.0)
        sums, largest = sums + found, tl.maximum(largest, found)
    numbers = (results + (_LANES + WIDTH) * tl.load(entry) + _LANES).to(tl.pointer_type(tl.float64)) + places
    before = tl.load(numbers, places < WIDTH)
    after = tl.where(places == 1, tl.maximum(before, tl.max(largest, 0)), before + tl.sum(sums, 0))
    tl.debug_barrier()
    tl.store(numbers, after, places < WIDTH)
