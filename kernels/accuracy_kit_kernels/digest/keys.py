"""The keys that tie an element's bits to its place in the logical tensor."""

import torch

from accuracy_kit_kernels import splitmix

COLUMNS = 1024
MAX_LANES = 8
STATISTICS, SKETCH = 3, 32
BAND = 128 * COLUMNS
"""Within this many elements a column keeps its place in the sketch, so that a kernel can sum by column first."""


def lane_count(dtype: torch.dtype) -> int:
    """Two lanes for each 32-bit word of an element."""
    return 2 * max(dtype.itemsize // 4, 1)


def keys(numbers: torch.Tensor) -> torch.Tensor:
    """Two odd 32-bit keys for each number. Column c has the number c, and row r has COLUMNS + r."""
    bits = splitmix.outputs(0, numbers)
    return torch.stack([bits, bits >> 32]) & 0xFFFFFFFF | 1


def signs(numbers: torch.Tensor) -> torch.Tensor:
    """1 or -1 for each number. An element's sign in the sketch is its column's times its row's."""
    return 1.0 - 2 * (keys(numbers)[0] >> 31).double()


def places(indices: torch.Tensor) -> torch.Tensor:
    """The sketch's sum for each logical index. Each 32 neighbours take turns, from a start of their own."""
    groups, bands = indices % COLUMNS // SKETCH, COLUMNS + indices // BAND
    return (indices + keys(groups)[1] // 2 + keys(bands)[1] // 2) % SKETCH
