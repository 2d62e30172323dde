"""The keys that tie an element's bits to its place in the logical tensor."""

import torch

from accuracy_kit_kernels import splitmix

COLUMNS = 1024
MAX_LANES = 8
STATISTICS, SKETCH = 3, 32
BAND = 128 * COLUMNS
"""Within this many elements a column keeps its places in the sketch, so that a kernel can sum by column first."""
BLOCKS, BLOCK = 4, 8
"""A sketch has this many blocks of this many sums, and half of each element goes into one sum of each block."""
GOLDEN = 0x9E3779B9


def lane_count(dtype: torch.dtype) -> int:
    """Two lanes for each 32-bit word of an element."""
    return 2 * max(dtype.itemsize // 4, 1)


def keys(numbers: torch.Tensor) -> torch.Tensor:
    """Two odd 32-bit keys for each number. Column c has the number c, and row r has COLUMNS + r."""
    bits = splitmix.outputs(0, numbers)
    return torch.stack([bits, bits >> 32]) & 0xFFFFFFFF | 1


def factors(indices: torch.Tensor) -> torch.Tensor:
    """What each element is multiplied by before it is added to the others of its column.

    The sign is the element's own, so no pattern cancels as a whole. The size is its row's, and no two rows of a band
    have the same, so no pair of elements cancels either.
    """
    rows = indices // COLUMNS
    is_negative = keys(COLUMNS + rows)[0] * keys(indices % COLUMNS)[0] >> 31 & 1
    return (1 + (rows * GOLDEN << 32 >> 32).double() * 2.0**-33) * (1 - 2 * is_negative)


def halves(columns: torch.Tensor) -> torch.Tensor:
    """For each block, each column's factor."""
    return torch.stack([0.5 - (keys(columns)[1] >> 31 - block & 1).double() for block in range(BLOCKS)])


def places(columns: torch.Tensor, band_keys: torch.Tensor) -> torch.Tensor:
    """For each block, each column's sum. No two columns of a band have the same in all four."""
    code, turns = columns // BLOCK * 73 << 3, band_keys >> 1
    return torch.stack([BLOCK * at + (columns + (code >> 3 * at) + (turns >> 3 * at)) % BLOCK for at in range(BLOCKS)])
