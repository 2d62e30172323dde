"""Softmax and SiLU with their backwards, worked out in FP64 and rounded once."""

from types import ModuleType

import torch

from accuracy_kit_kernels import backends
from accuracy_kit_kernels.activations import reference
from accuracy_kit_kernels.grid.reference import LONGEST_LINE

_COMPILED = (torch.float32, torch.bfloat16)


def softmax(x: torch.Tensor, log: bool, *, backend: str | None = None) -> torch.Tensor:
    """Along the last dimension, or its logarithm."""
    return _module(backend, x).softmax(x.contiguous(), log)


def softmax_backward(
    gradient: torch.Tensor, output: torch.Tensor, log: bool, *, backend: str | None = None
) -> torch.Tensor:
    return _module(backend, gradient, output).softmax_backward(gradient.contiguous(), output.contiguous(), log)


def silu(x: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    return _module(backend, x).silu(x.contiguous(), None)


def silu_backward(gradient: torch.Tensor, x: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    return _module(backend, x, gradient).silu(x.contiguous(), gradient.contiguous())


def _module(backend: str | None, x: torch.Tensor, other: torch.Tensor | None = None) -> ModuleType:
    """Other dtypes and shapes are too rare to compile."""
    alike = other is None or (other.dtype, other.shape, other.device) == (x.dtype, x.shape, x.device)
    if x.dtype in _COMPILED and alike and x.ndim and x.numel() and x.shape[-1] <= LONGEST_LINE:
        return backends.load(__name__, x.device, backend)
    return reference
