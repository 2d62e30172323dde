"""The specification of the sum of squares, in Python integers."""

import math

import torch

from accuracy_kit_kernels.sum_squares.layout import DIGIT_BITS, DIGITS, INFINITIES, NANS, UNIT_EXPONENT, Launches

_CHUNK = 1 << 19


def sum_squares(launches: Launches, device: torch.device) -> torch.Tensor:
    total = nans = infinities = elements = 0
    for tensor in (tensor for _, tensors in launches for tensor in tensors):
        for chunk in tensor.detach().reshape(-1).split(_CHUNK):
            squares = chunk.float() * chunk.float()
            nans += int(squares.isnan().sum())
            infinities += int(squares.isinf().sum())
            elements += len(squares)
            total += _units(squares[squares.isfinite()])
    digits = [(total >> (DIGIT_BITS * place)) % (1 << DIGIT_BITS) for place in range(DIGITS)]
    return torch.tensor([*digits, nans, infinities, elements], device=device)


def _units(squares: torch.Tensor) -> int:
    bits = squares.view(torch.int32).long()
    shifts = ((bits >> 23) - 1).clamp(min=0)
    significands = bits - (shifts << 23)
    bins = bits.new_zeros(254).index_add_(0, shifts, significands)
    return sum(count << shift for shift, count in enumerate(bins.tolist()))


def finish(accumulator: torch.Tensor) -> torch.Tensor:
    """The rounded sum and its root."""
    counts = accumulator.tolist()
    total = sum(digit << (DIGIT_BITS * place) for place, digit in enumerate(counts[:DIGITS]))
    dropped = max(total.bit_length() - 24, 0)
    kept, rest = divmod(total, 1 << dropped)
    if 2 * rest + kept % 2 > 1 << dropped:
        kept += 1
    value = math.ldexp(kept, dropped + UNIT_EXPONENT)
    if counts[NANS]:
        value = math.nan
    elif counts[INFINITIES] or value >= 2.0**128:
        value = math.inf
    # FP64 has more than twice FP32's digits, so rounding its root again is still correct.
    return torch.tensor([value, math.sqrt(value)], dtype=torch.float32).to(accumulator.device)
