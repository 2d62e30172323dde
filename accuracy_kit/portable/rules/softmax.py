"""Softmax and its logarithm, worked out in FP64 and rounded once."""

from functools import partial

import torch

from accuracy_kit.portable.rules.registry import aten, result_dtype, rule
from accuracy_kit_kernels import activations
from accuracy_kit_kernels.grid import narrow


def _forward(log: bool, x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    x = x.to(torch.float32 if half_to_float else result_dtype("softmax", x.dtype))
    return _last(activations.softmax(_last(x, dim), log), dim).contiguous()


def _backward(log: bool, gradient: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    result = _last(activations.softmax_backward(_last(gradient, dim), _last(output, dim), log), dim).contiguous()
    return result if result.dtype == result_dtype("softmax", dtype) else narrow(result, dtype)


def _last(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x if dim in (-1, x.ndim - 1) else x.transpose(dim, -1)


rule(aten._softmax.default)(partial(_forward, False))
rule(aten._log_softmax.default)(partial(_forward, True))
rule(aten._softmax_backward_data.default)(partial(_backward, False))
rule(aten._log_softmax_backward_data.default)(partial(_backward, True))
