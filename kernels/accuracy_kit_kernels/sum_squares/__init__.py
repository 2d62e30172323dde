"""The exact sum of RN32(x * x), held in integers so that partial sums add in any order."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

import torch

from accuracy_kit_kernels import backends, spans, subnormals
from accuracy_kit_kernels.sum_squares.layout import ELEMENTS, SIZE

__all__ = ["DTYPES", "ELEMENTS", "SIZE", "root", "roots", "rounded", "sum_squares"]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def sum_squares(tensors: Sequence[torch.Tensor], *, backend: str | None = None) -> torch.Tensor:
    """The int64 accumulator of tensors on one device. Accumulators add with `+` or an all-reduce."""
    # `map` and sets, because with hundreds of tensors Python's time for each is what counts.
    devices, dtypes = set(map(attrgetter("device"), tensors)), set(map(attrgetter("dtype"), tensors))
    if wrong := dtypes.difference(DTYPES):
        raise TypeError(f"the sum of squares takes float32, bfloat16 or float16, not {wrong.pop()}")
    if len(devices) > 1:
        raise ValueError(f"the tensors are on {sorted(map(str, devices))}; make one call per device")
    device = devices.pop() if devices else torch.device("cpu")
    by_dtype = {
        dtype: tensors if len(dtypes) == 1 else [tensor for tensor in tensors if tensor.dtype == dtype]
        for dtype in dtypes
    }
    launches = ((dtype, plain) for dtype, alike in by_dtype.items() for plain in _contiguous(alike))
    return subnormals.kept(backends.load(__name__, device, backend).sum_squares, launches, device)


def rounded(accumulator: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """The sum, rounded once to FP32. NaN wins over infinity."""
    return backends.load(__name__, accumulator.device, backend).finish(accumulator)[0]


def root(accumulator: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """The correctly rounded FP32 square root of `rounded(accumulator)`."""
    return backends.load(__name__, accumulator.device, backend).finish(accumulator)[1]


def roots(tensors: Sequence[torch.Tensor], *, backend: str | None = None) -> torch.Tensor:
    """`root(sum_squares([tensor]))` for each of some tensors on one device. A GPU takes them all in one launch."""
    device, dtype = tensors[0].device, tensors[0].dtype
    are_alike = all(item.is_contiguous() and item.dtype == dtype and item.device == device for item in tensors)
    if are_alike and dtype in DTYPES and backends.resolve(device, backend) == "triton":
        return backends.load(__name__, device, backend).roots(tensors)
    return torch.stack([root(sum_squares([tensor], backend=backend), backend=backend) for tensor in tensors])


def _contiguous(tensors: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    if all(map(torch.Tensor.is_contiguous, tensors)):
        yield tensors
        return
    pieces = (span for tensor in tensors for span in spans.whole(_in_memory_order(tensor), 0))
    yield from ([span.data for span in launch] for launch in spans.launches(pieces))


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The sum ignores order, so a transposed tensor needs no copy."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
