"""The grids in Triton."""

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.grid import reference
from accuracy_kit_kernels.grid.reference import lines, one_for_each_line
from accuracy_kit_kernels.triton_tools import INFINITY, Value, launch, store_narrowed, widen

_SUM_BITS, _FRACTION_BITS = tl.constexpr(reference.SUM_BITS), tl.constexpr(reference.FRACTION_BITS)
_EXPONENT = tl.constexpr(0x7FF << 52)


def scales(values: torch.Tensor, dim: int) -> torch.Tensor:
    scale = one_for_each_line(values, dim)
    _walk(values, dim, 0, (None, scale, None, None))
    return scale


def snap(values: torch.Tensor, dim: int, bits: int, scale: torch.Tensor | None) -> torch.Tensor:
    snapped = torch.empty_like(values, dtype=torch.float64)
    _walk(values, dim, bits, (scale, None, snapped, None))
    return snapped


def total(values: torch.Tensor, dim: int) -> torch.Tensor:
    sums = one_for_each_line(values, dim)
    _walk(values, dim, reference.SUM_BITS, (None, None, None, sums))
    return sums


def tile_for_rows(along: int) -> tuple[int, int]:
    """How many rows a program takes, and how much of each at a time. There are few choices, as each is compiled."""
    return (8, 64) if along <= 128 else (1, 512)


def _walk(values: torch.Tensor, dim: int, bits: int, tensors: tuple[torch.Tensor | None, ...]) -> None:
    before, along, after = lines(values, dim)
    rows, length, width = (*tile_for_rows(along), 1) if after == 1 else (1, 64, 32)
    warps = 4
    if after >= 256 and along <= 8:  # as for the heads that share a key
        length, width = 4, 256
    elif after > 1 and along >= 1024 and before * after < 2**14:  # as for a bias: wide strips would be too few
        length, width, warps = 1024, 8, 16
    programs = -(-before // rows) * -(-after // width)
    options = {"BITS": bits, "ROWS": rows, "LENGTH": length, "WIDTH": width, "num_warps": warps}
    launch(_walk_lines, programs, values.device, values, before, along, after, *tensors, **options)


def narrow(values: torch.Tensor, dtype: torch.dtype, bias: torch.Tensor | float | None) -> torch.Tensor:
    out = torch.empty_like(values, dtype=dtype)
    biases = (bias, *values.shape[1:]) if isinstance(bias, torch.Tensor) else (None, 1, 1)
    launch(_narrow, -(-out.numel() // 1024), values.device, values, out, out.numel(), *biases, ZERO=bias is not None)
    return out


def accumulate(sums: torch.Tensor, peaks: torch.Tensor, terms: torch.Tensor) -> None:
    copies, count, size = terms.shape
    launch(_accumulate, copies * -(-size // 1024), terms.device, sums, peaks.view(torch.int64), terms, count, size)


@triton.jit
def finite_magnitude(values: Value) -> Value:
    return tl.where(tl.abs(values) < INFINITY, tl.abs(values), 0.0)


@triton.jit
def scale_of(peak: Value) -> Value:
    return (peak.to(tl.float64).to(tl.int64, bitcast=True) & _EXPONENT).to(tl.float64, bitcast=True)


@triton.jit
def add_steps(steps: Value, specials: Value, values: Value, scale: Value) -> Value:
    """Add FP64 values as whole steps of the grid, and apart from those, what is not finite."""
    magic = scale * (3.0 * 2.0 ** (52 - _SUM_BITS))
    steps += (values + magic).to(tl.int64, bitcast=True) - magic.to(tl.int64, bitcast=True)
    return steps, specials + tl.where(tl.abs(values) < INFINITY, 0.0, values)


@triton.jit
def total_of(steps: Value, specials: Value, scale: Value) -> Value:
    exact = tl.sum(steps, 1, keep_dims=True).to(tl.float64) * (scale * 2.0 ** (1 - _SUM_BITS))
    return exact + tl.sum(specials, 1, keep_dims=True)


@triton.jit(do_not_specialize=["before"])
def _walk_lines(
    values: Value,
    before: Value,
    along: Value,
    after: Value,
    scale_in: Value,
    scale_out: Value,
    snapped: Value,
    sums: Value,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    strips = tl.cdiv(after, WIDTH)
    rows = (tl.program_id(0) // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    columns = tl.program_id(0) % strips * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    inside, line = (rows < before) & (columns < after), rows * after + columns
    places = tl.arange(0, LENGTH)[None, :, None].to(tl.int64)
    first = (rows * along + places) * after + columns

    if scale_in is not None:
        scale = tl.load(scale_in + line, inside, 0.0)
    else:
        peaks = tl.zeros([ROWS, LENGTH, WIDTH], tl.float32)
        for start in range(0, along, LENGTH):
            loaded = tl.load(values + first + tl.cast(start, tl.int64) * after, inside & (start + places < along), 0.0)
            peaks = tl.maximum(peaks, finite_magnitude(widen(loaded)))
        scale = scale_of(tl.max(peaks, 1, keep_dims=True))
    if scale_out is not None:
        tl.store(scale_out + line, scale, inside)
    else:
        steps, specials = tl.zeros([ROWS, LENGTH, WIDTH], tl.int64), tl.zeros([ROWS, LENGTH, WIDTH], tl.float64)
        magic = scale * (3.0 * 2.0 ** (52 - BITS))
        for start in range(0, along, LENGTH):
            offsets, present = first + tl.cast(start, tl.int64) * after, inside & (start + places < along)
            wide = widen(tl.load(values + offsets, present, 0.0)).to(tl.float64)
            if snapped is not None:
                tl.store(snapped + offsets, wide + magic - magic, present)
            else:
                steps, specials = add_steps(steps, specials, wide, scale)
        if sums is not None:
            tl.store(sums + line, total_of(steps, specials, scale), inside)


@triton.jit(do_not_specialize=["rows"])
def _narrow(
    values: Value, out: Value, count: Value, bias: Value, rows: Value, columns: Value, ZERO: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * 1024
    places = start + tl.arange(0, 1024)
    result = tl.load(values + places, places < count)
    if ZERO:
        result = tl.where(result == 0, 0.0, result)
    if bias is not None:
        # Divisions in 32 bits, from the start of this block's first row.
        local = (start % columns).to(tl.int32) + tl.arange(0, 1024)
        batch = (start // columns + local // columns) // rows
        result = result.to(tl.float64) + widen(tl.load(bias + batch * columns + local % columns, places < count))
    store_narrowed(out + places, result, places < count)


@triton.jit(do_not_specialize=["count"])
def _accumulate(sums: Value, peaks: Value, terms: Value, count: Value, size: Value) -> None:
    blocks = tl.cdiv(size, 1024)
    copy = (tl.program_id(0) // blocks).to(tl.int64)
    places = (tl.program_id(0) % blocks).to(tl.int64) * 1024 + tl.arange(0, 1024)
    total, largest = tl.load(sums + copy * size + places, places < size), tl.zeros([1024], tl.int64)
    for term in range(count):
        values = tl.load(terms + (copy * count + term) * size + places, places < size, 0.0)
        largest = tl.maximum(largest, values.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF)
        scaled = tl.abs(values) * 2.0**_FRACTION_BITS
        whole = tl.where(scaled < 2.0**52, scaled + 2.0**52 - 2.0**52, tl.where(scaled < 2.0**62, scaled, 0.0))
        total += tl.where(values < 0, -whole, whole).to(tl.int64)
    tl.store(sums + copy * size + places, total, places < size)
    # Magnitudes are ordered as their bits are, so an integer atomic serves.
    tl.atomic_max(peaks + copy, tl.minimum(tl.max(largest), _EXPONENT), sem="relaxed")
