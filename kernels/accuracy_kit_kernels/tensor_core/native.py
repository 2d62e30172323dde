"""The product on a GPU's own tensor cores. No tile splits the depth, so the tiles change no bit."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from accuracy_kit_kernels.product import Affine
from accuracy_kit_kernels.triton_tools import Value, launch


class Tile(NamedTuple):
    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int


LARGE, MEDIUM, SMALL, FLAT = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(64, 64, 64, 4, 4),
    Tile(16, 32, 128, 2, 4),
)
_ENOUGH_TILES = 120


def _tile_for(batch: int, rows: int, columns: int) -> Tile:
    for tile in (LARGE, MEDIUM):
        fills = rows >= tile.ROWS and columns >= tile.COLUMNS
        if fills and batch * -(-rows // tile.ROWS) * -(-columns // tile.COLUMNS) >= _ENOUGH_TILES:
            return tile
    return SMALL if rows > 32 else FLAT


def product(
    left: torch.Tensor,
    right: torch.Tensor,
    dtype: torch.dtype,
    affine: Affine,
    start: torch.Tensor | None = None,
    tile: Tile | None = None,
) -> torch.Tensor:
    """Of the affine map it takes only the bias."""
    (rows, depth), columns, batch = left.shape[-2:], right.shape[-1], len(left) if left.ndim == 3 else 1
    result = left.new_empty(*left.shape[:-1], columns, dtype=dtype)
    bias = None if affine.bias is None else affine.bias.to(left.device).expand(result.shape)
    tile, flat = tile or _tile_for(batch, rows, columns), (0,) * (3 - left.ndim)
    strides = (*flat, *left.stride(), *flat, *right.stride(), *((0, 0, 0) if bias is None else (*flat, *bias.stride())))
    tensors = left, right, bias, None if start is None else start.contiguous(), result
    tiles = batch * -(-rows // tile.ROWS) * -(-columns // tile.COLUMNS)
    launch(_product, tiles, left.device, *tensors, rows, columns, depth, *strides, **tile._asdict())
    return result


@triton.jit
def _product(
    left: Value,
    right: Value,
    bias: Value,
    start: Value,
    result: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    left_matrix: Value,
    left_row: Value,
    left_step: Value,
    right_matrix: Value,
    right_step: Value,
    right_column: Value,
    bias_matrix: Value,
    bias_row: Value,
    bias_column: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    matrix, tile = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    # Eight rows of tiles at a time share their factors in the cache.
    first = tile // (8 * across) * 8
    height = tl.minimum(down - first, 8)
    row = ((first + tile % (8 * across) % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tile % (8 * across) // height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    step = tl.arange(0, DEPTH).to(tl.int64)
    ours = left + matrix * left_matrix + row * left_row + step[None, :] * left_step
    theirs = right + matrix * right_matrix + step[:, None] * right_step + column * right_column
    places, is_inside = (matrix * rows + row) * columns + column, (row < rows) & (column < columns)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if start is not None:
        total = tl.load(start + places, is_inside, 0.0)
    for done in range(0, depth, DEPTH):
        some = tl.load(ours, (row < rows) & (step[None, :] < depth - done), 0.0)
        others = tl.load(theirs, (step[:, None] < depth - done) & (column < columns), 0.0)
        total = tl.dot(some, others, total)
        ours += tl.cast(left_step, tl.int64) * DEPTH
        theirs += tl.cast(right_step, tl.int64) * DEPTH
    if bias is not None:
        added = tl.load(bias + matrix * bias_matrix + row * bias_row + column * bias_column, is_inside, 0.0)
        total -= -added.to(tl.float32)  # Triton would make an addition the product's starting total
    tl.store(result + places, total.to(result.dtype.element_ty), is_inside)
