"""Layers with weights. Their backward adds each weight's gradient straight into its accumulator."""

import math
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from accuracy_kit.parallel.moves import Paired
from accuracy_kit.reference.arithmetic import Arithmetic
from accuracy_kit.reference.parameter import Parameter
from accuracy_kit_kernels.dispatch import unintercepted

_EPSILON = 1e-6


class Layer(nn.Module):
    """`parallelize` sets the name and the arithmetic."""

    name: str
    arithmetic: Arithmetic
    weight: Parameter
    bias: Parameter | None = None


class Linear(Layer):
    """For (sequences, tokens, features), or with a leading dimension for experts."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        parallel: Literal["column", "row"] | None = None,
        bias: bool = False,
        over_gtp: bool = True,
    ) -> None:
        super().__init__()
        self.parallel = parallel
        tp_dim = {"column": 0, "row": 1, None: None}[parallel]
        self.weight = Parameter((outputs, inputs), tp_dim, over_gtp, radius=1 / math.sqrt(inputs))
        if bias:
            self.bias = Parameter((outputs,), 0 if parallel == "column" else None, radius=0.01)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Linear.apply(x, self)


class _Linear(torch.autograd.Function):
    @staticmethod
    @unintercepted
    def forward(ctx: Any, x: torch.Tensor, layer: Linear) -> torch.Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x)
        split = layer.weight.weight.mesh.tp if layer.parallel == "row" else None
        bias = layer.bias.value if layer.bias else None
        y = layer.arithmetic.matmul(_with_copies(x), layer.weight.value.mT, bias, split, layer.name)
        return y if x.ndim == 4 else y[0]

    @staticmethod
    @unintercepted
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        layer, (x,), upstream = ctx.layer, ctx.saved_tensors, _with_copies(gradients[0])
        layer.arithmetic.add_products(layer.weight, upstream, _with_copies(x))
        if layer.bias:
            layer.arithmetic.add_sums(layer.bias, upstream)
        split = layer.weight.weight.mesh.tp if layer.parallel == "column" else None
        downstream = layer.arithmetic.matmul(upstream, layer.weight.value, None, split, f"gradient of {layer.name}")
        return downstream.view(x.shape), None


def _with_copies(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 4 else x[None]


class Embedding(Layer):
    def __init__(self, entries: int, features: int) -> None:
        super().__init__()
        self.weight = Parameter((entries, features), over_gtp=True, radius=1 / math.sqrt(features))

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        # Autograd only calls the backward of a function that has an input which needs a gradient.
        anchor = torch.empty(0, requires_grad=True)
        return Paired.apply(lambda _: self.weight.value[0, indices], partial(self._add_gradient, indices), anchor)

    def _add_gradient(self, indices: torch.Tensor, upstream: torch.Tensor) -> None:
        chosen = indices[..., None] == torch.arange(self.weight.shape[0], device=upstream.device)
        self.arithmetic.add_products(self.weight, chosen[None].to(upstream.dtype), upstream[None])


class RMSNorm(Layer):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = Parameter((features,), centre=1.0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _RMSNorm.apply(x, self)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layer: RMSNorm) -> torch.Tensor:
        wide = x.float()
        factor = ((wide * wide).mean(-1, keepdim=True) + _EPSILON).rsqrt()
        normed = wide * factor
        ctx.layer = layer
        ctx.save_for_backward(normed, factor)
        return (normed * layer.weight.value.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        layer, (normed, factor), upstream = ctx.layer, ctx.saved_tensors, gradients[0].float()
        layer.arithmetic.add_sums(layer.weight, (upstream * normed)[None])
        scaled = upstream * layer.weight.value.float()
        downstream = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * factor
        return downstream.to(gradients[0].dtype), None
