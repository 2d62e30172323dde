"""Products of BF16 or FP16 matrices as Hopper's tensor cores work them out, on any device.

The depth is taken in blocks of 16, from its start. reference.py says what happens in each.
"""

import importlib
import os
from functools import cache
from types import ModuleType

import torch

from accuracy_kit_kernels import backends
from accuracy_kit_kernels.product import Affine

__all__ = ["DTYPES", "VARIABLE", "accumulate", "is_native", "product"]

DTYPES = (torch.bfloat16, torch.float16)
VARIABLE = "ACCURACY_KIT_TENSOR_CORES"
"""If it is "emulated", a GPU's own are not used."""


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device's own tensor cores are used. That is decided by their results, and never by its name."""
    if device.type != "cuda" or backends.resolve(device) != "triton":
        return False
    if (choice := os.environ.get(VARIABLE, "")) not in ("", "emulated"):
        raise backends.BackendError(f'{VARIABLE} is {choice!r}. Set it to "emulated", or unset it.')
    return not choice and _module("probe").agrees(device, dtype)


@cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def accumulate(left: torch.Tensor, right: torch.Tensor, start: torch.Tensor | None = None) -> torch.Tensor:
    """`start + left @ right` in FP32, for matrices or stacks of them. The running total begins as `start`."""
    if left.ndim == 2:
        return accumulate(left[None], right[None], None if start is None else start[None])[0]
    if not (left.numel() and right.numel()):
        empty = left.new_zeros(*left.shape[:2], right.shape[2], dtype=torch.float32)
        return empty if start is None else start.clone()
    if is_native(left.device, left.dtype):
        return _module("native").product(left, right, torch.float32, Affine(), start)
    return backends.load(__name__, left.device).accumulate(left, right, start)


def product(left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype, affine: Affine) -> torch.Tensor:
    """`left @ right * alpha + bias * beta`. Each operation is rounded to FP32, and the end to `dtype`."""
    alpha, bias, beta = affine
    if left.numel() and right.numel() and is_native(left.device, left.dtype) and alpha == beta == 1:
        if left.ndim == 2 and (result := _module("library").product(left, right, dtype, bias)) is not None:
            return result
        return _module("native").product(left, right, dtype, affine)
    total = accumulate(left, right)
    total = total if alpha == 1 else total.mul_(alpha)
    return (total if bias is None else total.add_(bias.float() * beta)).to(dtype)
