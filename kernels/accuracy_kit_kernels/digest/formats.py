"""How the statistics read each dtype."""

from functools import cache

import torch

FLOAT32, BFLOAT16, FLOAT16, FLOAT64, BYTE, SIGNED, UNSIGNED = range(7)

_FLOATS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float64: FLOAT64}


@cache
def number_format(dtype: torch.dtype) -> tuple[int, int]:
    """The format and byte size of the dtype's numbers. A complex element is two numbers."""
    real = dtype.to_real()
    if real.itemsize == 1:
        return BYTE, 1
    if real in _FLOATS:
        return _FLOATS[real], real.itemsize
    return SIGNED if str(real).startswith("torch.int") else UNSIGNED, real.itemsize


@cache
def byte_values(dtype: torch.dtype) -> torch.Tensor:
    """The FP64 value of each bit pattern of a one-byte dtype. Packed dtypes count as plain bytes."""
    patterns = torch.arange(256, dtype=torch.uint8, device="cpu")
    if dtype == torch.int8 or str(dtype).startswith("torch.float8"):
        return patterns.view(dtype).double()
    return patterns.double()
