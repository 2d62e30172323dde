"""Rounding onto grids on which FP64 or int64 adds exactly, and back to the usual floats."""

import math
from types import ModuleType
from typing import Any

import torch

from accuracy_kit_kernels import backends
from accuracy_kit_kernels.grid import reference
from accuracy_kit_kernels.grid.reference import FRACTION_BITS, LONGEST_LINE, PIECE, SUM_BITS, add_pieces

__all__ = ["FRACTION_BITS", "PIECE", "SUM_BITS", "accumulate", "add_pieces", "narrow", "scales", "snap", "total"]

_COMPILED = (torch.float32, torch.bfloat16)


def scales(values: torch.Tensor, dim: int, *, backend: str | None = None) -> torch.Tensor:
    """The power of two at or below the largest finite magnitude along `dim`, in FP64."""
    if _is_transposed(values):
        return scales(values.mT, _swapped(dim, values.ndim), backend=backend).mT
    return _module(values, dim, backend).scales(values.contiguous(), dim % values.ndim)


def snap(
    values: torch.Tensor, dim: int, bits: int, scale: torch.Tensor | None = None, *, backend: str | None = None
) -> torch.Tensor:
    """Round to multiples of `2 * scale / 2^bits`, in FP64. Infinities and NaN stay. The default is `scales`."""
    if _is_transposed(values):
        return snap(
            values.mT, _swapped(dim, values.ndim), bits, None if scale is None else scale.mT, backend=backend
        ).mT
    dim %= values.ndim
    if scale is not None:
        if not _fits(scale, values, torch.float64, (*values.shape[:dim], 1, *values.shape[dim + 1 :])):
            return reference.snap(values, dim, bits, scale.double())
        scale = scale.contiguous()
    return _module(values, dim, backend).snap(values.contiguous(), dim, bits, scale)


def total(values: torch.Tensor, dim: int, *, backend: str | None = None) -> torch.Tensor:
    """The exact sum along `dim` of the values snapped to SUM_BITS, in FP64. An empty or zero sum is +0."""
    return _module(values, dim, backend).total(values.contiguous(), dim % values.ndim)


def narrow(
    values: torch.Tensor, dtype: torch.dtype, bias: torch.Tensor | float | None = None, *, backend: str | None = None
) -> torch.Tensor:
    """Round to `dtype`, by way of FP32 if it is narrower still, and write the one canonical NaN.

    A `bias` is first added in FP64, along with +0, so that the sign of a zero is settled. It is a number,
    or a tensor (batch, columns) for values (batch, rows, columns). Only 0.0 and a tensor of `dtype` are fast.
    """
    is_tensor = isinstance(bias, torch.Tensor)
    if (
        values.dtype not in (torch.float64, torch.float32)
        or dtype not in _COMPILED
        or not values.is_contiguous()
        or not (values.ndim == 3 and _fits(bias, values, dtype, values.shape[::2]) if is_tensor else not bias)
    ):
        return reference.narrow(values, dtype, bias)
    bias = bias.contiguous() if isinstance(bias, torch.Tensor) else bias
    return backends.load(__name__, values.device, backend).narrow(values, dtype, bias)


def accumulate(sums: torch.Tensor, peaks: torch.Tensor, terms: torch.Tensor, *, backend: str | None = None) -> None:
    """Round each FP64 `terms[i, j]` to a multiple of 2^-FRACTION_BITS, and add it to the int64 `sums[i]`.

    `peaks[i]` rises to the largest magnitude seen, where NaN counts as infinite. A term that int64
    cannot hold adds nothing: the caller must check the peaks.
    """
    if (sums.dtype, peaks.dtype, terms.dtype) != (torch.int64, torch.float64, torch.float64) or not (
        sums.shape == (len(peaks), *terms.shape[2:])
        and len(terms) == len(peaks)
        and sums.is_contiguous()
        and peaks.is_contiguous()
    ):
        raise ValueError(f"cannot add {terms.dtype} {tuple(terms.shape)} to {sums.dtype} {tuple(sums.shape)}")
    if terms.numel():
        shape = (*terms.shape[:2], math.prod(terms.shape[2:]))
        backends.load(__name__, terms.device, backend).accumulate(sums, peaks, terms.contiguous().view(shape))


def _module(values: torch.Tensor, dim: int, backend: str | None) -> ModuleType:
    """Other dtypes and lengths are too rare to compile."""
    if values.dtype not in _COMPILED or not values.numel() or values.shape[dim] > LONGEST_LINE:
        return reference
    return backends.load(__name__, values.device, backend)


def _fits(operand: Any, values: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    """The compiled kernels read it through a bare pointer."""
    return (operand.dtype, operand.shape, operand.device) == (dtype, shape, values.device)


def _is_transposed(values: torch.Tensor) -> bool:
    return not values.is_contiguous() and values.ndim > 1 and values.mT.is_contiguous()


def _swapped(dim: int, ndim: int) -> int:
    return {ndim - 1: ndim - 2, ndim - 2: ndim - 1}.get(dim % ndim, dim)
