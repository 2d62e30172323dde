"""The exact product in Triton.

A large one runs on the INT8 tensor cores. Each factor is cut into three digits of 7 bits, and by Karatsuba's identity
six products of digits and of their pairwise sums give the whole. The others, and any that meet an infinity or a NaN,
run in FP64 and round their factors as they load them.
"""

import struct
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.grid.gpu import scale_of
from accuracy_kit_kernels.product import BITS, NARROWEST_IN_DIGITS, PIECE, Affine
from accuracy_kit_kernels.triton_tools import INFINITY, Value, launch, power_of_two, store_narrowed, widen

_BITS, _PLANES, _BASE, _PADDING = map(tl.constexpr, (BITS, 6, 128, 128))
# All six products over this depth add up within an int32.
_CHUNK = tl.constexpr(32768)
_SHALLOWEST_IN_DIGITS = 256
_LARGE_DIGIT_TILES = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 128, "num_warps": 8, "num_stages": 5}
_SMALL_DIGIT_TILES = {"ROWS": 64, "COLUMNS": 128, "DEPTH": 128, "num_warps": 4, "num_stages": 4}
_DEEP_WIDE_TILES = {"ROWS": 128, "COLUMNS": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 3}
_SHALLOW_WIDE_TILES = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 32, "num_warps": 4, "num_stages": 3}
# By whether the depth is contiguous.
_PEAK_TILES = {True: {"LINES": 16, "DEPTH": 128}, False: {"LINES": 32, "DEPTH": 64}}
_CUT_TILES = {True: {"LINES": 16, "DEPTH": 128}, False: {"LINES": 64, "DEPTH": 64}}
_PEAK_STRETCH = tl.constexpr(1024)


class _Factor(NamedTuple):
    """Lines that run along the depth: the left factor's rows, or the right one's columns."""

    data: torch.Tensor
    peaks: torch.Tensor
    """Each line's largest finite magnitude, as the bits of an FP32."""
    lines: int
    batch_stride: int
    line_stride: int
    depth_stride: int


@cache
def is_supported(device: torch.device) -> bool:
    """Tensor cores for INT8 and FP64, and a Triton that reaches both."""
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0) and version >= (3, 6)


@cache
def _has_room_for_large_tiles(device: torch.device) -> bool:
    properties = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin >= 160 * 1024  # type: ignore[attr-defined]


def product(left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype, affine: Affine) -> torch.Tensor:
    device, (*batch, rows, depth), columns = left.device, left.shape, right.shape[-1]
    count = batch[0] if batch else 1
    is_in_digits = depth > PIECE or (depth >= _SHALLOWEST_IN_DIGITS and min(rows, columns) > 2 * NARROWEST_IN_DIGITS)
    is_trimmed = depth >= _SHALLOWEST_IN_DIGITS and not is_in_digits
    sizes = [count * rows, count * columns, 2 * count * rows * is_trimmed, 1]
    notes = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
    of_rows, of_columns, ends, is_special = notes.split_with_sizes(sizes)
    reaches = ends if is_trimmed else None
    factors = (
        _Factor(left, of_rows, rows, left.stride(0) if batch else 0, left.stride(-2), left.stride(-1)),
        _Factor(right, of_columns, columns, right.stride(0) if batch else 0, right.stride(-1), right.stride(-2)),
    )
    for factor, wanted in zip(factors, (reaches, None), strict=True):
        tiles = _PEAK_TILES[factor.depth_stride == 1]
        programs = count * -(-factor.lines // tiles["LINES"]) * -(-depth // _PEAK_STRETCH.value)
        launch(_find_peaks, programs, device, *factor, depth, wanted, is_special, **tiles)

    out = torch.empty((*batch, rows, columns), dtype=dtype, device=device)
    bias = None if affine.bias is None else affine.bias.expand(count, rows, columns)
    numbers = struct.unpack("2q", struct.pack("2d", affine.alpha, affine.beta))
    result = (out, *numbers, bias, *((0, 0, 0) if bias is None else bias.stride()))
    if is_in_digits:
        is_large = count * rows * columns >= 2**22 and _has_room_for_large_tiles(device)
        tiles = _LARGE_DIGIT_TILES if is_large else _SMALL_DIGIT_TILES
        planes = [item for factor in factors for item in (_planes(factor, count, depth), factor.peaks, factor.lines)]
        programs = count * -(-rows // tiles["ROWS"]) * -(-columns // tiles["COLUMNS"])
        launch(_multiply_digits, programs, device, *planes, -(-depth // _PADDING.value), *result, **tiles)
    tiles = _DEEP_WIDE_TILES if is_trimmed else _SHALLOW_WIDE_TILES
    tasks = count * -(-rows // tiles["ROWS"]) * -(-columns // tiles["COLUMNS"])
    programs = min(tasks, 256) if is_in_digits else tasks  # with nothing to mend, each ends at once
    arguments = (*factors[0], *factors[1], depth, tasks, reaches, is_special, *result)
    launch(_multiply_wide, programs, device, *arguments, MENDS=is_in_digits, **tiles)
    return out


def _planes(factor: _Factor, count: int, depth: int) -> torch.Tensor:
    """For each line, chunk after chunk of its depth, the six planes one after another."""
    pitch, tiles = -(-depth // _PADDING.value) * _PADDING.value, _CUT_TILES[factor.depth_stride == 1]
    planes = torch.empty(count * factor.lines * _PLANES.value * pitch, dtype=torch.int8, device=factor.data.device)
    programs = count * -(-factor.lines // tiles["LINES"]) * (pitch // tiles["DEPTH"])
    launch(_cut_digits, programs, planes.device, *factor, depth, planes, **tiles)
    return planes


@triton.jit
def _place(tile: Value, rows: Value, columns: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """A tile's matrix, and its first row and column. Neighbours go down 8 tiles first, to share the cache."""
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    within = tile % (down * across)
    top = within // (8 * across) * 8
    height, within = tl.minimum(down - top, 8), within % (8 * across)
    return (tile // (down * across)).to(tl.int64), (top + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def _stretch(lines: Value, depth: Value, LINES: tl.constexpr, DEPTH: tl.constexpr) -> Value:
    """This program's matrix, its lines, and where along them it starts."""
    down, across = tl.cdiv(lines, LINES), tl.cdiv(depth, DEPTH)
    strip = tl.program_id(0) // across
    return (strip // down).to(tl.int64), strip % down * LINES + tl.arange(0, LINES), tl.program_id(0) % across * DEPTH


@triton.jit
def _load(data: Value, line: Value, lines: Value, line_stride: Value, at: Value, depth: Value, stride: Value) -> Value:
    pointers = data + line.to(tl.int64) * line_stride + at.to(tl.int64) * stride
    return widen(tl.load(pointers, (line < lines) & (at < depth), 0.0))


@triton.jit
def _scale(peaks: Value, matrix: Value, line: Value, lines: Value) -> Value:
    return scale_of(tl.load(peaks + matrix * lines + line, line < lines, 0).to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize_on_alignment=["peaks", "reaches", "is_special"])
def _find_peaks(
    data: Value,
    peaks: Value,
    lines: Value,
    batch_stride: Value,
    line_stride: Value,
    depth_stride: Value,
    depth: Value,
    reaches: Value,
    is_special: Value,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`reaches` gets how far each line's values that are not zero reach, from its start and from its end."""
    matrix, line, start = _stretch(lines, depth, LINES, _PEAK_STRETCH)
    data += matrix * batch_stride
    # With 1 added to its exponent, a magnitude is a positive integer if it is finite, and a negative one if not.
    largest = tl.full([LINES, DEPTH], 1 << 23, tl.int32)
    smallest, forward, backward = largest, largest * 0, largest * 0
    for first in range(start, tl.minimum(start + _PEAK_STRETCH, depth), DEPTH):
        at = first + tl.arange(0, DEPTH)
        values = _load(data, line[:, None], lines, line_stride, at[None, :], depth, depth_stride)
        raised = (values.to(tl.int32, bitcast=True) & 0x7FFFFFFF) + (1 << 23)
        largest, smallest = tl.maximum(largest, raised), tl.minimum(smallest, raised)
        if reaches is not None:
            forward = tl.where(raised > 1 << 23, first + DEPTH, forward)
            backward = tl.maximum(backward, tl.where(raised > 1 << 23, depth - first, 0))
    if reaches is not None:
        tl.atomic_max(reaches + 2 * (matrix * lines + line), tl.max(forward, 1), line < lines, sem="relaxed")
        tl.atomic_max(reaches + 2 * (matrix * lines + line) + 1, tl.max(backward, 1), line < lines, sem="relaxed")
    tl.atomic_max(peaks + matrix * lines + line, tl.max(largest, 1) - (1 << 23), line < lines, sem="relaxed")
    tl.store(is_special + line * 0, 1, tl.min(smallest, 1) < 0)


@triton.jit(do_not_specialize_on_alignment=["peaks"])
def _cut_digits(
    data: Value,
    peaks: Value,
    lines: Value,
    batch_stride: Value,
    line_stride: Value,
    depth_stride: Value,
    depth: Value,
    planes: Value,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    pitch = tl.cdiv(depth, _PADDING) * _PADDING
    matrix, line, start = _stretch(lines, pitch, LINES, DEPTH)
    at = start + tl.arange(0, DEPTH)[None, :]
    values = _load(data + matrix * batch_stride, line[:, None], lines, line_stride, at, depth, depth_stride)
    # FP32 cannot hold every factor that brings a line to the grid, but it holds each half of one.
    shift = _BITS - 1 + 1023 - (_scale(peaks, matrix, line, lines).to(tl.int64, bitcast=True) >> 52)
    shift = tl.minimum(shift, 200)[:, None]
    scaled = values * power_of_two(shift >> 1).to(tl.float32) * power_of_two(shift - (shift >> 1)).to(tl.float32)
    whole = (scaled + 1.5 * 2.0**23).to(tl.int32, bitcast=True) - 0x4B400000
    # The digits lie in [-64, 63]. The top one can be 64, but then the middle one is not positive, so all sums fit.
    upper = (whole + _BASE // 2) >> 7
    top = (upper + _BASE // 2) >> 7
    low, middle = whole - upper * _BASE, upper - top * _BASE
    chunk = start // _CHUNK * _CHUNK
    first = planes + (matrix * lines + line[:, None]) * (_PLANES * pitch) + (_PLANES - 1) * chunk + at
    digits = (low, middle, top, low + middle, low + top, middle + top)
    for plane in tl.static_range(_PLANES):
        tl.store(first + plane * tl.minimum(pitch - chunk, _CHUNK), digits[plane].to(tl.int8), line[:, None] < lines)


@triton.jit
def _weight(plane: Value) -> Value:
    """In the whole product. There is none after the last plane."""
    own = tl.where(plane == 0, 1 - _BASE - _BASE**2, _BASE**2 - _BASE - _BASE**3)
    own = tl.where(plane == 2, _BASE**4 - _BASE**2 - _BASE**3, own)
    return tl.where(plane < 3, own, tl.where(plane < _PLANES, 1 << 7 * tl.maximum(plane - 2, 0), 0))


@triton.jit(
    do_not_specialize=["rows", "steps", "alpha", "beta", "bias_batch", "bias_row"],
    do_not_specialize_on_alignment=["row_peaks", "column_peaks", "bias"],
)
def _multiply_digits(
    left: Value,
    row_peaks: Value,
    rows: Value,
    right: Value,
    column_peaks: Value,
    columns: Value,
    steps: Value,
    out: Value,
    alpha: tl.int64,
    beta: tl.int64,
    bias: Value,
    bias_batch: Value,
    bias_row: Value,
    bias_column: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    matrix, top, start = _place(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    row, column, at = top + tl.arange(0, ROWS), start + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    pitch = _PLANES * steps * _PADDING
    left += (matrix * rows + tl.minimum(row, rows - 1))[:, None] * pitch + at[None, :]
    right += (matrix * columns + tl.minimum(column, columns - 1))[None, :] * pitch + at[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.int64)
    for chunk in range(0, pitch, _PLANES * _CHUNK):
        length = tl.minimum(pitch - chunk, _PLANES * _CHUNK)
        sums, plane, end = tl.zeros([ROWS, COLUMNS], tl.int32), 0, chunk + length // _PLANES
        # Starting anew for each plane would stall the tensor cores. So the sums run on, and are weighted by parts.
        for offset in range(chunk, chunk + length, DEPTH):
            sums = tl.dot(tl.load(left + offset), tl.load(right + offset), sums, out_dtype=tl.int32)
            if offset + DEPTH == end:
                total += sums.to(tl.int64) * (_weight(plane) - _weight(plane + 1)).to(tl.int64)
                plane, end = plane + 1, end + length // _PLANES
    unit = _scale(row_peaks, matrix, row, rows) * 2.0 ** (2 - 2 * _BITS)
    exact = total.to(tl.float64) * unit[:, None] * _scale(column_peaks, matrix, column, columns)[None, :]
    strides = (bias_batch, bias_row, bias_column)
    _finish(exact, True, matrix, row[:, None], rows, column[None, :], columns, out, alpha, beta, bias, strides)


@triton.jit(
    do_not_specialize=["tiles", "alpha", "beta", "bias_batch", "bias_row"],
    do_not_specialize_on_alignment=["row_peaks", "column_peaks", "reaches", "is_special", "bias"],
)
def _multiply_wide(
    left: Value,
    row_peaks: Value,
    rows: Value,
    left_batch: Value,
    row_stride: Value,
    left_depth: Value,
    right: Value,
    column_peaks: Value,
    columns: Value,
    right_batch: Value,
    column_stride: Value,
    right_depth: Value,
    depth: Value,
    tiles: Value,
    reaches: Value,
    is_special: Value,
    out: Value,
    alpha: tl.int64,
    beta: tl.int64,
    bias: Value,
    bias_batch: Value,
    bias_row: Value,
    bias_column: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    MENDS: tl.constexpr,
) -> None:
    """If it only `MENDS`, it stores the results that are not finite.

    Otherwise, while all factors are finite, it skips the zeros and infinite biases that attention's masks make.
    """
    is_finite = tl.load(is_special) == 0
    if MENDS:
        tiles = tl.where(is_finite, 0, tiles)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        matrix, top, start = _place(tile, rows, columns, ROWS, COLUMNS)
        row, column = top + tl.arange(0, ROWS)[:, None], start + tl.arange(0, COLUMNS)[None, :]
        of_rows = _scale(row_peaks, matrix, row, rows) * (3.0 * 2.0 ** (52 - _BITS))
        of_columns = _scale(column_peaks, matrix, column, columns) * (3.0 * 2.0 ** (52 - _BITS))
        exact = tl.zeros([ROWS, COLUMNS], tl.float64)
        begin, end = 0, tl.cast(depth, tl.int32)
        if reaches is not None:
            forward = tl.max(tl.load(reaches + 2 * (matrix * rows + row), row < rows, 0))
            backward = tl.max(tl.load(reaches + 2 * (matrix * rows + row) + 1, row < rows, 0))
            begin = tl.where(is_finite, (depth - backward) // DEPTH * DEPTH, 0)
            end = tl.where(is_finite, tl.minimum(forward, depth), depth)
        elif bias is not None and not MENDS:
            biases = _load(bias + matrix * bias_batch, row, rows, bias_row, column, columns, bias_column)
            is_tame = tl.abs(alpha.to(tl.float64, bitcast=True)) < 2.0**100
            end = tl.where(is_finite & is_tame & (tl.min((biases == -INFINITY).to(tl.int32)) == 1), 0, end)
        for first in range(begin, end, DEPTH):
            at = first + tl.arange(0, DEPTH)
            a = _load(left + matrix * left_batch, row, rows, row_stride, at[None, :], depth, left_depth)
            b = _load(right + matrix * right_batch, column, columns, column_stride, at[:, None], depth, right_depth)
            exact = tl.dot(_snapped(a, of_rows), _snapped(b, of_columns), exact, out_dtype=tl.float64)
        is_wanted = ~(tl.abs(exact) < INFINITY) if MENDS else True
        strides = (bias_batch, bias_row, bias_column)
        _finish(exact, is_wanted, matrix, row, rows, column, columns, out, alpha, beta, bias, strides)


@triton.jit
def _snapped(values: Value, magic: Value) -> Value:
    """The move hides that these were narrower, for which Triton would choose a layout that FP64 products lack."""
    snapped = values.to(tl.float64) + magic - magic
    return tl.inline_asm_elementwise("mov.f64 $0, $1;", "=d,d", [snapped], tl.float64, is_pure=False, pack=1)


@triton.jit
def _finish(
    exact: Value,
    is_wanted: Value,
    matrix: Value,
    row: Value,
    rows: Value,
    column: Value,
    columns: Value,
    out: Value,
    alpha: Value,
    beta: Value,
    bias: Value,
    strides: Value,
) -> None:
    inside = (row < rows) & (column < columns) & is_wanted
    result = exact * alpha.to(tl.float64, bitcast=True)
    if bias is not None:
        biases = _load(bias + matrix * strides[0], row, rows, strides[1], column, columns, strides[2])
        result += biases.to(tl.float64) * beta.to(tl.float64, bitcast=True)
    result = tl.where(result == 0, 0.0, result)
    pointers = out + (matrix * rows + row) * columns + column
    if out.dtype.element_ty == tl.float64:
        tl.store(pointers, result, inside)
    else:
        store_narrowed(pointers, result, inside)
