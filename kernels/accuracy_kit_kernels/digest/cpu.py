"""The digest in Numba. The statistics and the sketch read each row again while it is in the first-level cache."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from accuracy_kit_kernels import numba_tools as tools
from accuracy_kit_kernels.digest import formats
from accuracy_kit_kernels.digest.formats import BFLOAT16, BYTE, FLOAT16, FLOAT32, FLOAT64, SIGNED
from accuracy_kit_kernels.digest.keys import (
    BAND,
    BLOCK,
    BLOCKS,
    COLUMNS,
    GOLDEN,
    MAX_LANES,
    STATISTICS,
    halves,
    keys,
    places,
)
from accuracy_kit_kernels.numba_tools import array_at, helper, kernel
from accuracy_kit_kernels.spans import Span
from accuracy_kit_kernels.splitmix import INCREMENT, MULTIPLIERS

# Tasks have a fixed size, so that the statistics do not depend on the thread count.
_TASK = 1 << 18
_LINE = 64  # bytes in a cache line
_AHEAD = 4096  # bytes to prefetch ahead, since the processor's own prefetching stops at page ends
_THIRD = 11  # bits in a third of a key


def _in_thirds(whole: torch.Tensor) -> torch.Tensor:
    """Each row of keys as three rows of digits from -1024 to 1024, the lowest first."""
    half, digits = 1 << _THIRD - 1, []
    for _ in range(3):
        digits.append((whole + half) % (2 * half) - half)
        whole = (whole - digits[-1]) >> _THIRD
    return torch.stack(digits, dim=1).short()


_KEYS = keys(torch.arange(COLUMNS, device="cpu"))
_COLUMN_KEYS, _KEY_THIRDS = _KEYS.to(torch.uint32), _in_thirds(_KEYS)
_KEY_TABLES = (_COLUMN_KEYS.data_ptr(), _KEY_THIRDS.data_ptr())
_KEYS_BEFORE = np.pad(_KEYS.numpy().cumsum(axis=1), ((0, 0), (1, 0))).astype(np.uint64)
"""For each column, the sum of the keys of those before it."""
_COLUMN_HALVES = halves(torch.arange(COLUMNS, device="cpu")).T.contiguous().numpy()
_COLUMN_PLACES = (
    places(torch.arange(COLUMNS, device="cpu"), torch.tensor(0, device="cpu")).T.byte().contiguous().numpy()
)
"""Without the band's part, which is added later."""
_OWNER, _ADDRESS = 0, 4  # among a span's fields
_INCREMENT, _FIRST, _SECOND = np.uint64(INCREMENT), np.uint64(MULTIPLIERS[0]), np.uint64(MULTIPLIERS[1])

# The statistics only size a change, so their sums may be reordered into vectors.
_reordering = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc"})


def summarize(
    launches: Iterable[list[Span]], count: int, width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    lanes, numbers = np.zeros((count, MAX_LANES), np.uint64), np.zeros((count, width))
    for launch in launches:
        if launch:
            _add(_columns(launch), lanes, numbers)
    return torch.from_numpy(lanes.view(np.int64)), torch.from_numpy(numbers) if width else None


def prepare(
    spans: list[Span], owners: Sequence[torch.Tensor], width: int, device: torch.device
) -> Callable[[Sequence[torch.Tensor]], torch.Tensor]:
    """For spans that are views of their owners. Only their places within those are kept, and no address."""
    columns = _columns(spans)
    columns[_ADDRESS] -= _addresses(owners)[columns[_OWNER]]
    return partial(_read, columns, width)


def _read(relative: np.ndarray, width: int, owners: Sequence[torch.Tensor]) -> torch.Tensor:
    columns = relative.copy()
    columns[_ADDRESS] += _addresses(owners)[columns[_OWNER]]
    lanes, numbers = np.zeros((len(owners), MAX_LANES), np.uint64), np.zeros((len(owners), width))
    _add(columns, lanes, numbers)
    return torch.from_numpy(np.concatenate([lanes.view(np.int64), numbers.view(np.int64)], 1))


def _addresses(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    return np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, len(tensors))


def _add(columns: np.ndarray, lanes: np.ndarray, numbers: np.ndarray) -> None:
    table, task_lanes, task_numbers, elements = _tasks(columns, numbers.shape[1])
    tools.in_parallel(_run, len(table), elements, table, _KEY_TABLES, task_lanes, task_numbers)
    _collect(table, task_lanes, task_numbers, lanes, numbers)


def _columns(launch: list[Span]) -> np.ndarray:
    """A column for each span, ending in its count. With small tensors Python's time for each counts."""
    data, *positions = zip(*launch, strict=True)
    forms = zip(*map(_form, map(attrgetter("dtype"), data)), strict=True)
    addresses, counts = tuple(map(torch.Tensor.data_ptr, data)), tuple(map(torch.Tensor.numel, data))
    return np.array([*positions, addresses, *forms, counts], np.int64)


@cache
def _form(dtype: torch.dtype) -> tuple[int, ...]:
    values = formats.byte_values(dtype).data_ptr() if dtype.itemsize == 1 else 0
    return dtype.itemsize, *formats.number_format(dtype), values


@kernel
def _tasks(columns: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """A row for each task, ending in its start and stop; zeros for the tasks' results; and the count of elements."""
    shared, tasks, elements = len(columns) - 1, 0, 0
    for count in columns[shared]:
        tasks, elements = tasks + (count + _TASK - 1) // _TASK, elements + count
    table, task = np.empty((tasks, shared + 2), np.int64), 0
    for span, count in enumerate(columns[shared]):
        for start in range(0, count, _TASK):
            for field in range(shared):
                table[task, field] = columns[field, span]
            table[task, shared], table[task, shared + 1] = start, min(start + _TASK, count)
            task += 1
    return table, np.zeros((tasks, MAX_LANES), np.uint64), np.zeros((tasks, width)), elements


@kernel
def _collect(
    table: np.ndarray, task_lanes: np.ndarray, task_numbers: np.ndarray, lanes: np.ndarray, numbers: np.ndarray
) -> None:
    for task in range(len(table)):
        owner = table[task, 0]
        for lane in range(MAX_LANES):
            lanes[owner, lane] += task_lanes[task, lane]
        for place in range(numbers.shape[1]):
            before, added = numbers[owner, place], task_numbers[task, place]
            numbers[owner, place] = max(before, added) if place == 1 else before + added


@kernel
def _run(first: int, last: int, table: np.ndarray, key_tables: Any, lanes: np.ndarray, numbers: np.ndarray) -> None:
    by_column, used = np.zeros(COLUMNS), 0
    for task in range(first, last):
        _, base, run, pitch, address, size, form, number_size, values, position, stop = table[task]
        sums = array_at(np.int64(lanes.ctypes.data) + 8 * MAX_LANES * task, MAX_LANES, np.uint64)
        within = position % run
        index = base + position // run * pitch + within
        is_sketched, band = numbers.shape[1] > STATISTICS and size == number_size, index // BAND
        while position < stop:
            count = min(stop - position, run - within, COLUMNS - index % COLUMNS)
            start = address + position * size
            _add_row(start, count, size, index, key_tables, sums)
            if numbers.shape[1]:
                squares, largest, others = _measure(start, count * size // number_size, form, number_size, values)
                numbers[task, 0] += squares
                numbers[task, 1] = max(numbers[task, 1], largest)
                numbers[task, 2] += others
            if is_sketched:
                columns = array_at(np.int64(by_column.ctypes.data) + 8 * (index % COLUMNS), count, np.float64)
                column_keys = array_at(key_tables[0] + 4 * (index % COLUMNS), count, np.uint32)
                _add_signed(columns, column_keys, index // COLUMNS, start, form, size, values)
                used = max(used, index % COLUMNS + count)
            position, index, within = position + count, index + count, within + count
            if within == run:
                index, within = index + pitch - run, 0
            if is_sketched and (position == stop or index // BAND != band):
                _move_to_sketch(by_column, used, band, numbers[task, STATISTICS:])
                band, used = index // BAND, 0


@helper
def _row_keys(row: int) -> tuple[Any, Any]:
    state = np.uint64(COLUMNS + row + 1) * _INCREMENT
    state = (state ^ (state >> np.uint64(30))) * _FIRST
    state = (state ^ (state >> np.uint64(27))) * _SECOND
    state ^= state >> np.uint64(31)
    return np.uint64(np.uint32(state)) | np.uint64(1), (state >> np.uint64(32)) | np.uint64(1)


@helper
def _add_row(start: int, count: int, size: int, first: int, key_tables: Any, lanes: np.ndarray) -> None:
    """Add elements that lie within one row: whole cache lines of the usual sizes in vectors, and then the rest."""
    column, row_keys = first % COLUMNS, _row_keys(first // COLUMNS)
    lines = count * size // _LINE if size == 2 or size == 4 else 0
    done = lines * _LINE // size
    if lines:
        if size == 4:
            low, high = _lines_of_32_bits(start, key_tables[0] + 4 * column, lines)
        else:
            low, high = _lines_of_16_bits(start, key_tables[1] + 2 * column, lines)
            low += (_KEYS_BEFORE[0, column + done] - _KEYS_BEFORE[0, column]) << np.uint64(15)
            high += (_KEYS_BEFORE[1, column + done] - _KEYS_BEFORE[1, column]) << np.uint64(15)
        lanes[0] += low * row_keys[0]
        lanes[1] += high * row_keys[1]
    start, count, column_keys = start + done * size, count - done, key_tables[0] + 4 * (column + done)
    for word in range(max(size // 4, 1) if count else 0):
        if size == 1:
            low, high = _words(array_at(start, count, np.uint8), 1, 0, column_keys)
        elif size == 2:
            low, high = _words(array_at(start, count, np.uint16), 1, 0, column_keys)
        else:
            low, high = _words(array_at(start, count * size // 4, np.uint32), size // 4, word, column_keys)
        lanes[2 * word] += low * row_keys[0]
        lanes[2 * word + 1] += high * row_keys[1]


@helper
def _words(words: np.ndarray, step: int, word: int, column_keys: int) -> tuple[Any, Any]:
    """The sums of one word of each element times its column's two keys."""
    count = len(words) // step
    low, high = array_at(column_keys, count, np.uint32), array_at(column_keys + 4 * COLUMNS, count, np.uint32)
    low_sum = high_sum = np.uint64(0)
    for index in range(np.uint64(count)):
        bits = np.uint32(words[index * np.uint64(step) + np.uint64(word)])
        # The casts tell the compiler that a 32-bit multiply will do.
        mixed = np.uint64(np.uint32(bits ^ np.uint32(bits >> 16)))
        low_sum += mixed * np.uint64(low[index])
        high_sum += mixed * np.uint64(high[index])
    return low_sum, high_sum


# These two give the sums of `_words`. They are written in LLVM's vectors, which fit any processor, because the
# compiler does not vectorize a loop that prefetches.

_TWO_SUMS = numba.types.UniTuple(numba.uint64, 2)(numba.int64, numba.int64, numba.int64)


def _vector(bits: int, count: int, value: int = 0) -> Any:
    return ir.Constant(ir.VectorType(ir.IntType(bits), count), [value] * count)


def _line(builder: Any, arguments: Any, number: Any) -> tuple[Any, Any]:
    """The addresses of a cache line of elements and of its keys."""
    offset = builder.mul(number, number.type(_LINE))
    address = builder.add(arguments[0], offset)
    tools.emit_prefetch(builder, builder.add(address, address.type(_AHEAD)))
    return address, builder.add(arguments[1], offset)


@intrinsic
def _lines_of_32_bits(context: Any, start: Any, column_keys: Any, lines: Any) -> Any:
    """Neighbours are read as the halves of a 64-bit number, so that no word has to be widened."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, pairs = _vector(32, 16).type, _vector(64, 8).type

        def halves(vector: Any) -> tuple[Any, Any]:
            paired = builder.bitcast(vector, pairs)
            return builder.and_(paired, _vector(64, 8, 0xFFFFFFFF)), builder.lshr(paired, _vector(64, 8, 32))

        sums = [cgutils.alloca_once_value(builder, _vector(64, 8)) for _ in range(2)]
        with cgutils.for_range(builder, arguments[2]) as loop:
            address, keys_address = _line(builder, arguments, loop.index)
            bits = tools.emit_load(builder, address, 0, words)
            mixed = halves(builder.xor(bits, builder.lshr(bits, _vector(32, 16, 16))))
            for lane, total in enumerate(sums):
                own = halves(tools.emit_load(builder, keys_address, 4 * COLUMNS * lane, words))
                builder.store(builder.add(builder.load(total), builder.add(*map(builder.mul, mixed, own))), total)
        results = [tools.emit_sum(builder, builder.load(total)) for total in sums]
        return context.make_tuple(builder, signature.return_type, results)

    return _TWO_SUMS, generate


@intrinsic
def _lines_of_16_bits(context: Any, start: Any, key_thirds: Any, lines: Any) -> Any:
    """Each word counts as 2^15 less than it is, since the quickest multiply is that of signed 16-bit numbers.

    Within a row a 32-bit sum takes 64 products of at most 2^25. It could overflow only if all 64 digits were 1024 in
    magnitude, and the keys have no such run.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, products, wide = _vector(16, 32).type, _vector(32, 32).type, _vector(64, 16).type
        neighbours = [ir.Constant(_vector(32, 16).type, list(range(first, 32, 2))) for first in (0, 1)]
        sums = [cgutils.alloca_once_value(builder, _vector(32, 16)) for _ in range(6)]
        with cgutils.for_range(builder, arguments[2]) as loop:
            address, keys_address = _line(builder, arguments, loop.index)
            signed = builder.xor(tools.emit_load(builder, address, 0, words), _vector(16, 32, -(1 << 15)))
            for row, total in enumerate(sums):
                digits = tools.emit_load(builder, keys_address, 2 * COLUMNS * row, words)
                product = builder.mul(builder.sext(signed, products), builder.sext(digits, products))
                paired = builder.add(*(builder.shuffle_vector(product, product, places) for places in neighbours))
                builder.store(builder.add(builder.load(total), paired), total)
        results = []
        for thirds in (sums[:3], sums[3:]):
            whole = _vector(64, 16)
            for total in reversed(thirds):
                shifted = builder.shl(whole, _vector(64, 16, _THIRD))
                whole = builder.add(shifted, builder.sext(builder.load(total), wide))
            results.append(tools.emit_sum(builder, whole))
        return context.make_tuple(builder, signature.return_type, results)

    return _TWO_SUMS, generate


@helper
def _measure(start: int, count: int, form: int, size: int, values: int) -> tuple[float, float, int]:
    if form == FLOAT32:
        return _measure_narrow(array_at(start, count, np.float32), tools.as_stored)
    if form == BFLOAT16:
        return _measure_narrow(array_at(start, count, np.uint16), tools.as_stored)
    if form == FLOAT16:
        return _measure_narrow(array_at(start, count, np.uint16), tools.float16_magnitude)
    squares, largest, others = 0.0, 0.0, 0
    for index in range(count):
        magnitude = abs(_number(start + index * size, form, size, values))
        if magnitude < np.inf:
            squares, largest = squares + magnitude * magnitude, max(largest, magnitude)
        else:
            others += 1
    return squares, largest, others


@_reordering
def _measure_narrow(data: np.ndarray, widen: Any) -> tuple[float, float, Any]:
    squares, largest, others = 0.0, np.uint32(0), np.uint32(0)
    for index in range(len(data)):
        bits = np.uint32(tools.float32_bits(widen(data[index])) & 0x7FFFFFFF)
        finite = bits < np.uint32(0x7F800000)
        bits = bits if finite else np.uint32(0)
        others = np.uint32(others + np.uint32(not finite))
        largest = max(largest, bits)
        value = np.float64(tools.float32_from_bits(bits))
        squares += value * value
    return squares, np.float64(tools.float32_from_bits(largest)), np.int64(others)


@helper
def _add_signed(
    columns: np.ndarray, column_keys: np.ndarray, row: int, start: int, form: int, size: int, values: int
) -> None:
    count, key = len(columns), np.uint32(_row_keys(row)[0])
    factor = 1.0 + np.int32(row * GOLDEN) * 2.0**-33
    if form == FLOAT32:
        _add_narrow(columns, column_keys, key, factor, array_at(start, count, np.float32), tools.as_stored)
    elif form == BFLOAT16:
        _add_narrow(columns, column_keys, key, factor, array_at(start, count, np.uint16), tools.as_stored)
    elif form == FLOAT16:
        _add_narrow(columns, column_keys, key, factor, array_at(start, count, np.uint16), _float16)
    else:
        for index in range(count):
            value = _number(start + index * size, form, size, values)
            signed = -factor if np.uint32(key * column_keys[index]) >> 31 else factor
            columns[index] += signed * value if abs(value) < np.inf else 0.0


@_reordering
def _add_narrow(
    columns: np.ndarray, column_keys: np.ndarray, key: Any, factor: float, data: np.ndarray, widen: Any
) -> None:
    for index in range(len(data)):
        value = widen(data[index])
        bits = tools.float32_bits(tools.select(abs(value) < np.float32(np.inf), value, np.float32(0)))
        sign = np.uint32(np.uint32(key * column_keys[index]) & np.uint32(0x80000000))
        columns[index] += factor * np.float64(tools.float32_from_bits(np.uint32(bits ^ sign)))


@helper
def _float16(bits: Any) -> Any:
    magnitude = tools.float16_magnitude(bits)
    return tools.select(bits >= 0x8000, -magnitude, magnitude)


@helper
def _move_to_sketch(by_column: np.ndarray, used: int, band: int, sketch: np.ndarray) -> None:
    """The columns from `used` on are zero, as most are for a bias."""
    turns = np.int64(_row_keys(band)[1]) >> 1
    for column in range(used):
        for block in range(BLOCKS):
            place = BLOCK * block + (_COLUMN_PLACES[column, block] + (turns >> 3 * block)) % BLOCK
            sketch[place] += _COLUMN_HALVES[column, block] * by_column[column]
        by_column[column] = 0.0


@helper
def _number(address: int, form: int, size: int, values: int) -> Any:
    if form == BYTE:
        return array_at(values, 256, np.float64)[array_at(address, 1, np.uint8)[0]]
    if form == FLOAT64:
        return array_at(address, 1, np.float64)[0]
    if size == 2:
        bits = np.uint64(array_at(address, 1, np.uint16)[0])
    elif size == 4:
        bits = np.uint64(array_at(address, 1, np.uint32)[0])
    else:
        bits = array_at(address, 1, np.uint64)[0]
    unused = 64 - 8 * size
    return np.float64(np.int64(bits) << unused >> unused) if form == SIGNED else np.float64(bits)
