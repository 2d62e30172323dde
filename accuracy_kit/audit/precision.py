"""Compute again, wider or with the same random numbers, and measure how far two results are apart."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map


def is_float(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point()


def widened(item: Any, dtype: torch.dtype) -> Any:
    """A float tensor, or a float dtype, that is at least so wide. Anything else stays."""
    if isinstance(item, torch.dtype):
        return dtype if item.is_floating_point and item.itemsize < dtype.itemsize else item
    if isinstance(item, torch.Tensor) and item.is_complex() and dtype == torch.float64:
        return item.to(torch.complex128)
    return item.to(widened(item.dtype, dtype)) if is_float(item) else item


class Widening(TorchDispatchMode):
    """Within it no operator narrows, whatever casts the code asks for."""

    def __init__(self, dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not func.is_view and not func._schema.is_mutable:
            args, kwargs = tree_map(lambda item: widened(item, self._dtype), (args, kwargs))
        result = func(*args, **kwargs)
        is_made = not any(isinstance(item, torch.Tensor) for item in args)
        return widened(result, self._dtype) if is_made else result


def rounding_of(dtypes: Iterable[torch.dtype]) -> float:
    """The spacing of the narrowest float among them, at 1."""
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)


def size_of(tensor: torch.Tensor | None) -> float:
    """The norm of its finite elements."""
    if tensor is None:
        return 0.0
    return float(torch.linalg.vector_norm(_plain(tensor).nan_to_num(0, 0, 0), dtype=torch.float64))


def gap(one: torch.Tensor | None, other: torch.Tensor | None) -> float:
    """The norm of the difference. None stands for zeros, and equal infinities or NaNs do not differ."""
    if one is None or other is None:
        return size_of(other if one is None else one)
    one, other = _plain(one), _plain(other).to(one.device)
    difference = (one - other).masked_fill_((one == other) | (one.isnan() & other.isnan()), 0)
    size = float(torch.linalg.vector_norm(difference, dtype=torch.float64))
    return math.inf if math.isnan(size) else size


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor if tensor.dtype == torch.float64 else tensor.float()
