"""The keys that tie an element's bits to its place in the logical tensor."""

import torch

from accuracy_kit_kernels import splitmix

COLUMNS = 1024
MAX_LANES = 8


def lane_count(dtype: torch.dtype) -> int:
    """Two lanes for each 32-bit word of an element."""
    return 2 * max(dtype.itemsize // 4, 1)


def keys(numbers: torch.Tensor) -> torch.Tensor:
    """Two odd 32-bit keys for each number. Column c has the number c, and row r has COLUMNS + r."""
    bits = splitmix.outputs(0, numbers)
    return torch.stack([bits, bits >> 32]) & 0xFFFFFFFF | 1
