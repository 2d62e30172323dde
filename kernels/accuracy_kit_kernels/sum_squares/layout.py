"""The accumulator: the sum in units of 2^-149, as base-2^32 digits, and then three counts.

FP32 squares are below 2^277 units, so ten digits hold 2^40 of them. Each digit has an int64 to
itself, which leaves room to add 2^31 accumulators without carrying.
"""

from collections.abc import Iterable, Sequence

import torch

Launches = Iterable[tuple[torch.dtype, Sequence[torch.Tensor]]]
"""What a back end is given: groups of contiguous tensors of one dtype."""

DIGIT_BITS = 32
DIGITS = 10
NANS = DIGITS
INFINITIES = DIGITS + 1
ELEMENTS = DIGITS + 2
SIZE = DIGITS + 3
UNIT_EXPONENT = -149
