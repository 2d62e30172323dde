"""Softmax and cross-entropy, worked out in FP64 and rounded once."""

from functools import partial

import torch

from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable.rules.registry import aten, result_dtype, rule
from accuracy_kit_kernels import activations, grid
from accuracy_kit_kernels.grid import narrow

_NONE, _MEAN = 0, 1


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


@rule(aten.nll_loss_forward.default)
def negative_log_likelihood(
    x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if weight is not None:
        raise PortabilityError(
            'nll_loss with class weights has no portable rule. Avoid them, or set numerics = "native".'
        )
    # Without a reduction, torch's kernel only selects and negates.
    losses, count = aten.nll_loss_forward.default(x, target, None, _NONE, ignore_index)
    if reduction == _NONE:
        return narrow(losses, x.dtype), count
    count = (target != ignore_index).sum().double()
    total = grid.total(losses.reshape(-1), 0)[0]
    return narrow(total / count if reduction == _MEAN else total, result_dtype("nll_loss", x.dtype)), count.to(x.dtype)


@rule(aten.nll_loss_backward.default)
def negative_log_likelihood_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    count: torch.Tensor,
) -> torch.Tensor:
    if reduction == _MEAN:
        gradient = narrow(gradient.double() / (target != ignore_index).sum().double(), x.dtype)
    return aten.nll_loss_backward.default(gradient.expand(target.shape), x, target, None, _NONE, ignore_index, count)
