"""The digest in Numba. The statistics and the sketch read each row again while it is in the first-level cache."""

from collections.abc import Iterable
from typing import Any

import numba
import numpy as np
import torch

from accuracy_kit_kernels import numba_tools as tools
from accuracy_kit_kernels.digest import formats
from accuracy_kit_kernels.digest.formats import BFLOAT16, BYTE, FLOAT16, FLOAT32, FLOAT64, SIGNED
from accuracy_kit_kernels.digest.keys import BAND, COLUMNS, MAX_LANES, SKETCH, STATISTICS, keys, places, signs
from accuracy_kit_kernels.numba_tools import array_at, helper, kernel
from accuracy_kit_kernels.spans import Span
from accuracy_kit_kernels.splitmix import INCREMENT, MULTIPLIERS

# Tasks have a fixed size, so that the statistics do not depend on the thread count.
_TASK = 1 << 18
_STRETCH = 256  # elements between prefetches
_COLUMN_KEYS = keys(torch.arange(COLUMNS, device="cpu"))
_COLUMN_SIGNS = signs(torch.arange(COLUMNS, device="cpu")).numpy()
_COLUMN_PLACES = (
    places(torch.arange(COLUMNS, device="cpu")) - keys(torch.tensor(COLUMNS, device="cpu"))[1] // 2
).numpy()
"""Without the band's part, which is added later."""
_INCREMENT, _FIRST, _SECOND = np.uint64(INCREMENT), np.uint64(MULTIPLIERS[0]), np.uint64(MULTIPLIERS[1])

# The statistics only size a change, so their sums may be reordered into vectors.
_reordering = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc"})


def summarize(
    launches: Iterable[list[Span]], count: int, width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    lanes, numbers = np.zeros((count, MAX_LANES), np.uint64), np.zeros((count, width))
    for launch in launches:
        table = np.array([row for span in launch for row in _tasks(span)])
        task_lanes, task_numbers = np.zeros((len(table), MAX_LANES), np.uint64), np.zeros((len(table), width))
        elements = sum(span.data.numel() for span in launch)
        tools.in_parallel(_run, len(table), elements, table, _COLUMN_KEYS.data_ptr(), task_lanes, task_numbers)
        _collect(table, task_lanes, task_numbers, lanes, numbers)
    return torch.from_numpy(lanes.view(np.int64)), torch.from_numpy(numbers) if width else None


def _tasks(span: Span) -> list[tuple[int, ...]]:
    data, dtype = span.data, span.data.dtype
    values = formats.byte_values(dtype).data_ptr() if dtype.itemsize == 1 else 0
    shared = (*span[1:], data.data_ptr(), dtype.itemsize, *formats.number_format(dtype), values)
    count = data.numel()
    return [(*shared, start, min(start + _TASK, count)) for start in range(0, count, _TASK)]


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
def _run(first: int, last: int, table: np.ndarray, column_keys: int, lanes: np.ndarray, numbers: np.ndarray) -> None:
    by_column = np.zeros(COLUMNS)
    for task in range(first, last):
        _, base, run, pitch, address, size, form, number_size, values, position, stop = table[task]
        sums = array_at(np.int64(lanes.ctypes.data) + 8 * MAX_LANES * task, MAX_LANES, np.uint64)
        within = position % run
        index = base + position // run * pitch + within
        is_sketched, band = numbers.shape[1] > STATISTICS and size == number_size, index // BAND
        while position < stop:
            count = min(stop - position, run - within, COLUMNS - index % COLUMNS)
            start = address + position * size
            if size == 1:
                _add_row(array_at(start, count, np.uint8), 1, 0, index, column_keys, sums)
            elif size == 2:
                _add_row(array_at(start, count, np.uint16), 1, 0, index, column_keys, sums)
            elif size == 4:
                _add_row(array_at(start, count, np.uint32), 1, 0, index, column_keys, sums)
            else:
                for word in range(size // 4):
                    _add_row(array_at(start, count * size // 4, np.uint32), size // 4, word, index, column_keys, sums)
            if numbers.shape[1]:
                squares, largest, others = _measure(start, count * size // number_size, form, number_size, values)
                numbers[task, 0] += squares
                numbers[task, 1] = max(numbers[task, 1], largest)
                numbers[task, 2] += others
            if is_sketched:
                columns = array_at(np.int64(by_column.ctypes.data) + 8 * (index % COLUMNS), count, np.float64)
                sign = -1.0 if _row_keys(index // COLUMNS)[0] >> np.uint64(31) else 1.0
                _add_signed(columns, sign, start, form, size, values)
            position, index, within = position + count, index + count, within + count
            if within == run:
                index, within = index + pitch - run, 0
            if is_sketched and (position == stop or index // BAND != band):
                _move_to_sketch(by_column, band, numbers[task, STATISTICS:])
                band = index // BAND


@helper
def _row_keys(row: int) -> tuple[Any, Any]:
    state = np.uint64(COLUMNS + row + 1) * _INCREMENT
    state = (state ^ (state >> np.uint64(30))) * _FIRST
    state = (state ^ (state >> np.uint64(27))) * _SECOND
    state ^= state >> np.uint64(31)
    return np.uint64(np.uint32(state)) | np.uint64(1), (state >> np.uint64(32)) | np.uint64(1)


@helper
def _add_row(words: np.ndarray, step: int, word: int, first: int, column_keys: int, lanes: np.ndarray) -> None:
    count = len(words) // step
    low = tools.slice_at(column_keys, first % COLUMNS, count, np.uint64(0))
    high = tools.slice_at(column_keys, COLUMNS + first % COLUMNS, count, np.uint64(0))
    low_sum = high_sum = np.uint64(0)
    for start in range(0, count, _STRETCH):
        tools.prefetch_after(words, start * step, _STRETCH * step)
        for index in range(np.uint64(start), np.uint64(min(start + _STRETCH, count))):
            bits = np.uint32(words[index * np.uint64(step) + np.uint64(word)])
            mixed = np.uint64(np.uint32(bits ^ np.uint32(bits >> 16)))
            # The casts tell the compiler that a 32-bit multiply will do.
            low_sum += mixed * np.uint64(np.uint32(low[index]))
            high_sum += mixed * np.uint64(np.uint32(high[index]))
    row_keys = _row_keys(first // COLUMNS)
    lanes[2 * word] += low_sum * row_keys[0]
    lanes[2 * word + 1] += high_sum * row_keys[1]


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
def _add_signed(columns: np.ndarray, sign: float, start: int, form: int, size: int, values: int) -> None:
    count = len(columns)
    if form == FLOAT32:
        _add_narrow(columns, sign, array_at(start, count, np.float32), tools.as_stored)
    elif form == BFLOAT16:
        _add_narrow(columns, sign, array_at(start, count, np.uint16), tools.as_stored)
    elif form == FLOAT16:
        _add_narrow(columns, sign, array_at(start, count, np.uint16), _float16)
    else:
        for index in range(count):
            value = _number(start + index * size, form, size, values)
            columns[index] += sign * value if abs(value) < np.inf else 0.0


@_reordering
def _add_narrow(columns: np.ndarray, sign: float, data: np.ndarray, widen: Any) -> None:
    for index in range(len(data)):
        value = widen(data[index])
        columns[index] += sign * np.float64(tools.select(abs(value) < np.float32(np.inf), value, np.float32(0)))


@helper
def _float16(bits: Any) -> Any:
    magnitude = tools.float16_magnitude(bits)
    return tools.select(bits >= 0x8000, -magnitude, magnitude)


@helper
def _move_to_sketch(by_column: np.ndarray, band: int, sketch: np.ndarray) -> None:
    turn = np.int64(_row_keys(band)[1]) // 2
    for column in range(COLUMNS):
        sketch[(_COLUMN_PLACES[column] + turn) % SKETCH] += _COLUMN_SIGNS[column] * by_column[column]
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
