"""Rounding that gives the same bits on every device."""

import math

import torch

_NAN_BITS = {
    torch.bfloat16: (torch.int16, 0x7FC0),
    torch.float16: (torch.int16, 0x7E00),
    torch.float32: (torch.int32, 0x7FC00000),
    torch.float64: (torch.int64, 0x7FF8 << 48),
}


def narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to `dtype`, by way of FP32 if it is narrower still, and write the one canonical NaN."""
    if dtype == torch.float32:
        return values.float().nan_to_num(math.nan, math.inf, -math.inf)
    result = (values if dtype == torch.float64 else values.float()).to(dtype)
    integers, nan = _NAN_BITS[dtype]
    return result.view(integers).masked_fill(values.isnan(), nan).view(dtype)
