"""The arithmetic of one block, in FP64 tensors.

1. Each product is exact. Its exponent is the sum of its factors', where a subnormal has its format's least.
2. The products and the running total are cut towards zero, 25 bits below the greatest exponent among them, or below
   2^-133 if that is greater. Zeros take no part.
3. They are added exactly, and the sum is cut towards zero to FP32. One of 2^128 or more becomes an infinity, and a
   zero is positive.

Infinities and NaNs go as in any sum of products.
"""

import torch

BLOCK, FRACTION_BITS, LEAST_TOP = 16, 25, -133
LEAST_EXPONENT = {torch.bfloat16: -126, torch.float16: -14, torch.float32: -126}
OF_ZERO = -2000


def _exponents(values: torch.Tensor) -> torch.Tensor:
    exponents = (values.double().view(torch.int64) >> 52 & 2047) - 1023
    return exponents.clamp(LEAST_EXPONENT[values.dtype], 128).masked_fill(values == 0, OF_ZERO)


def _power(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents + 1023 << 52).view(torch.float64)


def _to_float32(values: torch.Tensor) -> torch.Tensor:
    step = _power(((values.view(torch.int64) >> 52 & 2047) - 1023).clamp(-126, 200) - 23)
    return ((values / step).trunc() * step + 0.0).float()


def accumulate(left: torch.Tensor, right: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
    total = left.new_zeros(*left.shape[:2], right.shape[2], dtype=torch.float32) if start is None else start
    for rows, columns in zip(left[..., None].split(BLOCK, 2), right[:, None].split(BLOCK, 2), strict=True):
        top = (_exponents(rows) + _exponents(columns)).amax(2).maximum(_exponents(total)).clamp(min=LEAST_TOP)
        up = _power(FRACTION_BITS - top)
        steps = (rows.double() * columns.double() * up[:, :, None]).trunc().sum(2) + (total * up).trunc()
        total = _to_float32(steps / up)
    return total
