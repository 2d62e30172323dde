"""Work out from the numbers of one metric, as they are written, what they were rounded to."""

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from accuracy_kit.logs.traits import FP32

_FP64_DIGITS, _BEYOND_FP32_DIGITS, _FP32_DIGITS, _ROUND_NUMBER_DIGITS = 16, 10, 8, 2


def single(written: str | float) -> np.float32:
    with np.errstate(over="ignore"):
        return np.float32(written)


def is_fp32(written: str) -> bool:
    return not math.isfinite(float(written)) or float(single(written)) == float(written)


def places(written: str) -> int:
    return -int(Decimal(written).as_tuple().exponent) if math.isfinite(float(written)) else 0


def as_meant(written: str) -> float:
    """Return the FP32 value that prints like this, if there is one."""
    value = float(single(written))
    half_a_place = Decimal(1).scaleb(-places(written)) / 2
    if math.isfinite(value) and abs(Decimal(value) - Decimal(written)) <= half_a_place:
        return value
    return float(written)


def evident_format(texts: Sequence[str], may_be_round: bool = True) -> str | None:
    """Return a format such as .4f or .3E, FP32 for numbers that name FP32 values, or None for exact ones.

    Many writers drop trailing zeros, so the longest numbers decide for all.
    """
    numbers = [written for written in texts if math.isfinite(float(written)) and float(written)]
    digits = [len(Decimal(written).as_tuple().digits) for written in numbers]
    decimals = list(map(places, numbers))
    most = max(digits, default=0)
    if most >= _BEYOND_FP32_DIGITS and all(as_meant(written) == float(single(written)) for written in numbers):
        return FP32
    is_padded = any(places(written) > 1 and Decimal(written).as_tuple().digits[-1] == 0 for written in numbers)
    # A rate of 0.001 is that number. Taking it for a rounded one would let 0.0014 pass.
    if most >= _FP64_DIGITS or not numbers or (may_be_round and most <= _ROUND_NUMBER_DIGITS and not is_padded):
        return None
    if most >= _FP32_DIGITS and not is_padded and all(float(str(single(text))) == float(text) for text in numbers):
        return FP32
    # Of fixed decimals and fixed digits, the one that needs fewer dropped zeros is the likelier.
    if most * len(digits) - sum(digits) < max(decimals) * len(decimals) - sum(decimals):
        return f".{most - 1}E"
    return f".{max(*decimals, 0)}f"
