"""The specification of the activations."""

import torch

from accuracy_kit_kernels import pointwise
from accuracy_kit_kernels.grid.reference import narrow, total
from accuracy_kit_kernels.pointwise import elementary


def _wide(function: pointwise.Formula, x: torch.Tensor) -> torch.Tensor:
    return pointwise.compute(function, [x], torch.float64, backend="reference")


def _row_sums(values: torch.Tensor) -> torch.Tensor:
    return total(values, values.ndim - 1) if values.ndim else total(values[None], 0)[0]


def softmax(x: torch.Tensor, log: bool) -> torch.Tensor:
    wide = x.double()
    # Adding +0 settles which zero `amax` returns when it meets both.
    centred = wide - (wide.amax(-1, keepdim=True) + 0.0) if x.numel() else wide
    powers = _wide(elementary.exp, centred)
    sums = _row_sums(powers)
    return narrow(centred - _wide(elementary.log, sums) if log else powers * sums.reciprocal(), x.dtype)


def softmax_backward(gradient: torch.Tensor, output: torch.Tensor, log: bool) -> torch.Tensor:
    upstream, wide = gradient.double(), output.double()
    if log:
        return narrow(upstream - _wide(elementary.exp, wide) * _row_sums(upstream), output.dtype)
    return narrow(wide * (upstream - _row_sums(upstream * wide)), output.dtype)


def silu(x: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    """The function, or with a `gradient` its backward."""
    wide = x.double()
    gate = _wide(elementary.sigmoid, wide)
    return narrow(
        wide * gate if gradient is None else gradient.double() * (gate * (wide * (1.0 - gate) + 1.0)), x.dtype
    )
