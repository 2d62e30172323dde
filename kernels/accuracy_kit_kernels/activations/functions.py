"""Elementary functions in FP64, from separate multiplies and adds, good to 1e-11 over FP32's range."""

import math

import torch

LN2 = float.fromhex("0x1.62e42fefa39efp-1")
LOG2E = float.fromhex("0x1.71547652b82fep+0")
ROUNDER = 1.5 * 2**52
EXP_LIMIT = 200.0
EXP_SERIES = tuple(1 / math.factorial(power) for power in range(10))
ATANH_SERIES = tuple(2 / (2 * power + 1) for power in range(7))
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def exp(x: torch.Tensor) -> torch.Tensor:
    """Beyond ±200, far outside FP32, the result is 0 or infinity."""
    shifted = x * LOG2E + ROUNDER
    remainder = x - (shifted - ROUNDER) * LN2
    power = ((shifted.view(torch.int64) + 1023) << 52).view(torch.float64)
    result = _polynomial(EXP_SERIES, remainder) * power
    return result.masked_fill_(x < -EXP_LIMIT, 0.0).masked_fill_(x > EXP_LIMIT, math.inf)


def log(x: torch.Tensor) -> torch.Tensor:
    bits = x.view(torch.int64)
    exponent = (bits - SQRT_HALF_BITS) >> 52
    fraction = (bits - (exponent << 52)).view(torch.float64)
    ratio = (fraction - 1.0) / (fraction + 1.0)
    result = _polynomial(ATANH_SERIES, ratio * ratio) * ratio + exponent.double() * LN2
    result.masked_fill_(x == 0, -math.inf).masked_fill_(x == math.inf, math.inf)
    return result.masked_fill_(~(x >= 0), math.nan)


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    return (exp(-x) + 1.0).reciprocal_()


def _polynomial(coefficients: tuple[float, ...], x: torch.Tensor) -> torch.Tensor:
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result.add_(coefficient).mul_(x)
    return result.add_(coefficients[0])
