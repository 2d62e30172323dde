"""Matrix products."""

import torch

from accuracy_kit.portable import exact
from accuracy_kit.portable.rules.registry import aten, result_dtype, rule
from accuracy_kit_kernels.grid import narrow


def _dtype(left: torch.Tensor, right: torch.Tensor) -> torch.dtype:
    if left.dtype != right.dtype:
        raise RuntimeError(f"a matrix product needs one dtype, but got {left.dtype} and {right.dtype}")
    return result_dtype("matmul", left.dtype)


@rule(aten.mm.default, aten.bmm.default)
def matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if not left.is_floating_point() and not left.is_complex():
        return left @ right
    return narrow(exact.product(left, right), _dtype(left, right), bias=0.0)


@rule(aten.addmm.default)
def add_matmul(
    bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    result = exact.product(left, right)
    if alpha != 1:
        result *= alpha
    if beta != 0:
        result += bias.double() * beta
    return narrow(result, _dtype(left, right), bias=0.0)
