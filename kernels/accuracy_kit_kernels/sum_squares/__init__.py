"""The exact sum of RN32(x * x), held in integers so that partial sums add in any order."""

from collections.abc import Sequence

import torch

from accuracy_kit_kernels import backends, spans
from accuracy_kit_kernels.sum_squares.layout import ELEMENTS, SIZE

__all__ = ["DTYPES", "ELEMENTS", "SIZE", "root", "rounded", "sum_squares"]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def sum_squares(tensors: Sequence[torch.Tensor], *, backend: str | None = None) -> torch.Tensor:
    """The int64 accumulator of tensors on one device. Accumulators add with `+` or an all-reduce."""
    device = tensors[0].device if tensors else torch.device("cpu")
    for tensor in tensors:
        if tensor.dtype not in DTYPES:
            raise TypeError(f"the sum of squares takes float32, bfloat16 or float16, not {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"the tensors are on {device} and {tensor.device}; make one call per device")
    pieces = (span for tensor in tensors for span in spans.whole(_in_memory_order(tensor), 0))
    return backends.load(__name__, device, backend).sum_squares(spans.launches(pieces), device)


def rounded(accumulator: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """The sum, rounded once to FP32. NaN wins over infinity."""
    return backends.load(__name__, accumulator.device, backend).finish(accumulator)[0]


def root(accumulator: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """The correctly rounded FP32 square root of `rounded(accumulator)`."""
    return backends.load(__name__, accumulator.device, backend).finish(accumulator)[1]


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The sum ignores order, so a transposed tensor needs no copy."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
