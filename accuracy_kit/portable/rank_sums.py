"""Reduce the ranks' values, which lie along the first dimension, to a result that depends on those values alone.

A sum or mean of FP32, BF16 or FP16 is the exact one, rounded once. FP64 adds most elements' terms without error, and
the few whose magnitudes lie too far apart are added as long integers.
"""

import functools
import math
from collections.abc import Callable

import torch

from accuracy_kit_kernels.grid import narrow

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXPONENT = 0x7FF << 52
_LIMB_BITS = 40
_LIMB_UNITS = [math.ldexp(1.0, exponent) for exponent in range(-149, 128, _LIMB_BITS)]
"""What a step of each limb is worth. Together the limbs span FP32."""
_SLAB = 1 << 24
"""How many terms are widened to FP64 at a time."""


def total(terms: torch.Tensor, divisor: int = 1) -> torch.Tensor:
    """A sum of zero is +0. FP64 has nothing wider to be exact in, and is added in the order of the ranks."""
    slabs = terms.split(max(_SLAB // len(terms), 1), dim=1)
    return torch.cat([_total(slab, divisor) for slab in slabs])


def mean(terms: torch.Tensor) -> torch.Tensor:
    return total(terms, len(terms))


def product(terms: torch.Tensor) -> torch.Tensor:
    """Multiply in FP64, in the order of the ranks."""
    return _rounded(functools.reduce(torch.mul, terms.double()), terms.dtype)


def extreme(choose: Callable[..., torch.Tensor], terms: torch.Tensor) -> torch.Tensor:
    """A NaN on any rank wins, and -0 is below +0."""
    keys = _in_order(terms.view(_INTEGERS[terms.itemsize]))
    chosen = _in_order(choose(keys, 0)).view(terms.dtype)
    return narrow(chosen.masked_fill(terms.isnan().any(0), math.nan), terms.dtype)


def _in_order(bits: torch.Tensor) -> torch.Tensor:
    """Turn the bits of floats into integers that sort as the floats do, or back."""
    return bits.where(bits >= 0, bits ^ torch.iinfo(bits.dtype).max)


def _total(terms: torch.Tensor, divisor: int) -> torch.Tensor:
    sums = functools.reduce(torch.add, terms) if terms.dtype == torch.float64 else _exact_sums(terms)
    # CUDA would divide by a Python number through its reciprocal.
    return _rounded((sums + 0.0) / sums.new_full((), divisor), terms.dtype)


def _exact_sums(terms: torch.Tensor) -> torch.Tensor:
    """Where FP64 cannot hold a sum, it is rounded to odd. Dividing it and rounding again then adds no error."""
    sums = terms.sum(0, dtype=torch.float64)
    magnitudes = terms.abs()
    peaks = magnitudes.amax(0).double()
    least = magnitudes.masked_fill_(terms == 0, math.inf).amin(0).double()
    # All terms are multiples of the least one's last place, and FP64 counts up to 2^53 of those.
    reach = torch.finfo(terms.dtype).eps * 2.0 ** (52 - len(terms).bit_length())
    far_apart = ((peaks > least * reach) & peaks.isfinite()).nonzero().flatten()
    if len(far_apart):
        sums[far_apart] = _long_sums(terms[:, far_apart].double())
    return sums


def _long_sums(rest: torch.Tensor) -> torch.Tensor:
    limbs: list[torch.Tensor] = []
    for unit in reversed(_LIMB_UNITS):
        steps = (rest * (1 / unit)).trunc_()
        rest = rest - steps * unit
        limbs.insert(0, steps.long().sum(0))
    signs = torch.where(_carried(limbs)[-1] < 0, -1, 1)
    magnitudes = rest.new_zeros(rest.shape[1])
    for limb, unit in zip(_carried([limb * signs for limb in limbs]), _LIMB_UNITS, strict=True):
        magnitudes = _add_to_odd(limb.double() * unit, magnitudes)
    return magnitudes * signs


def _carried(limbs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Leave all limbs but the highest in [0, 2^_LIMB_BITS)."""
    lower, current = [], limbs[0]
    for higher in limbs[1:]:
        lower.append(current & (2**_LIMB_BITS - 1))
        current = higher + (current >> _LIMB_BITS)
    return [*lower, current]


def _add_to_odd(high: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
    """Of the two neighbours of an inexact sum, take the one whose last bit is set. Neither term is negative."""
    nearest = high + low
    error = low - (nearest - high)
    below = nearest.view(torch.int64) - (error < 0).long()
    return (below | (error != 0).long()).view(torch.float64)


def _rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.itemsize < 4:
        # A cast would round twice, by way of FP32. Adding a constant whose last place is the dtype's rounds once.
        limits = torch.finfo(dtype)
        scales = (values.view(torch.int64) & _EXPONENT).view(torch.float64).clamp_(limits.tiny, 2.0**128)
        magic = scales * (limits.eps * 1.5 * 2.0**52)
        values = (values + magic - magic).copysign(values)
    return narrow(values, dtype)
