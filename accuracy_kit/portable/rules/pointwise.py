"""Functions of one element, worked out in FP64 and rounded."""

import torch

from accuracy_kit.portable.rules.registry import aten, in_place, result_dtype, rule
from accuracy_kit_kernels import activations
from accuracy_kit_kernels.activations import functions
from accuracy_kit_kernels.grid import narrow


@rule(aten.exp.default)
def exp(x: torch.Tensor) -> torch.Tensor:
    return narrow(functions.exp(x.double()), result_dtype("exp", x.dtype))


@rule(aten.log.default)
def log(x: torch.Tensor) -> torch.Tensor:
    return narrow(functions.log(x.double()), result_dtype("log", x.dtype))


@rule(aten.sqrt.default)
def sqrt(x: torch.Tensor) -> torch.Tensor:
    # No root of an FP32 value lies near enough to a tie for FP64's last bit to matter.
    return narrow(x.double().sqrt(), result_dtype("sqrt", x.dtype))


@rule(aten.rsqrt.default)
def rsqrt(x: torch.Tensor) -> torch.Tensor:
    return narrow(x.double().sqrt().float().reciprocal(), result_dtype("rsqrt", x.dtype))


@rule(aten.silu.default)
def silu(x: torch.Tensor) -> torch.Tensor:
    return activations.silu(x.to(result_dtype("silu", x.dtype)))


@rule(aten.silu_backward.default)
def silu_backward(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return activations.silu_backward(gradient, x.to(result_dtype("silu", x.dtype)))


in_place(aten.sqrt_.default, sqrt)
