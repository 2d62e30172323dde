"""Softmax and cross-entropy, worked out in FP64 and rounded once."""

import torch

from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable import exact, functions
from accuracy_kit.portable.rules.registry import aten, result_dtype, rule
from accuracy_kit_kernels.floats import narrow

_NONE, _MEAN = 0, 1


def _centred(x: torch.Tensor, dim: int) -> torch.Tensor:
    wide = x.double()
    # Adding +0 settles which zero `amax` returns when it meets both.
    return wide - (wide.amax(dim, keepdim=True) + 0.0) if x.numel() else wide


@rule(aten._softmax.default)
def softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    powers = functions.exp(_centred(x, dim))
    dtype = torch.float32 if half_to_float else result_dtype("softmax", x.dtype)
    return narrow(powers * exact.total(powers, dim).reciprocal(), dtype)


@rule(aten._log_softmax.default)
def log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    centred = _centred(x, dim)
    dtype = torch.float32 if half_to_float else result_dtype("log_softmax", x.dtype)
    return narrow(centred - functions.log(exact.total(functions.exp(centred), dim)), dtype)


@rule(aten._softmax_backward_data.default)
def softmax_backward(gradient: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    gradient, output = gradient.double(), output.double()
    return narrow(output * (gradient - exact.total(gradient * output, dim)), result_dtype("softmax", dtype))


@rule(aten._log_softmax_backward_data.default)
def log_softmax_backward(gradient: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    shares = functions.exp(output.double()) * exact.total(gradient, dim)
    return narrow(gradient.double() - shares, result_dtype("log_softmax", dtype))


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
    total = exact.total(losses.reshape(-1), 0)[0]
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
