"""Activations, softmax among them, and their backwards, worked out in FP64 and rounded once."""

import math
from functools import partial

import torch

from accuracy_kit.portable.rules.registry import aten, formula, require, result_dtype, rule
from accuracy_kit_kernels import activations, pointwise
from accuracy_kit_kernels.grid import narrow
from accuracy_kit_kernels.pointwise import Value, elementary
from accuracy_kit_kernels.pointwise.elementary import at_least, at_most, erfc, exp, expm1, sigmoid, softplus, tanh
from accuracy_kit_kernels.pointwise.tracing import where

_ROOT_HALF = math.sqrt(0.5)
_ROOT_TWO_OVER_PI = elementary.TWO_OVER_ROOT_PI * _ROOT_HALF
_CUBIC = 0.044715

formula(aten.relu.default, rounds=False)(lambda x: where(x <= 0.0, 0.0, x))
formula(aten.hardtanh.default, rounds=False)(lambda x, low, high: at_most(at_least(x, low), high))
formula(aten.hardtanh_backward.default, rounds=False)(lambda g, x, low, high: where((x <= low) | (x >= high), 0.0, g))
formula(aten.leaky_relu.default, aten._prelu_kernel.default)(lambda x, slope: where(x > 0.0, x, x * slope))
formula(aten.leaky_relu_backward.default)(lambda g, x, slope, _: where(x > 0.0, g, g * slope))
formula(aten.tanh_backward.default)(lambda g, y: g * (1.0 - y * y))
formula(aten.sigmoid_backward.default)(lambda g, y: g * (y * (1.0 - y)))
formula(aten.softplus.default)(lambda x, beta, limit: where(x * beta > limit, x, softplus(x * beta) / beta))
formula(aten.softplus_backward.default)(lambda g, x, beta, limit: where(x * beta > limit, g, g * sigmoid(x * beta)))
formula(aten.mish.default)(lambda x: x * tanh(softplus(x)))
formula(aten.hardswish_backward.default)(lambda g, x: where(x <= -3.0, 0.0, where(x < 3.0, g * (x / 3.0 + 0.5), g)))
formula(aten.hardsigmoid_backward.default)(lambda g, x: where(abs(x) < 3.0, g / 6.0, 0.0))


@formula(aten.hardsigmoid.default)
def hard_sigmoid(x: Value) -> Value:
    return at_most(at_least(x + 3.0, 0.0), 6.0) / 6.0


formula(aten.hardswish.default)(lambda x: x * hard_sigmoid(x))


def _leaky_backward(gradient: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    return where(x > 0.0, gradient, gradient * slope), where(x > 0.0, 0.0, gradient * x)


@rule(aten._prelu_kernel_backward.default)
def prelu_backward(gradient: torch.Tensor, x: torch.Tensor, slope: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Autograd sums the slope's terms."""
    return tuple(pointwise.compute_all(_leaky_backward, [gradient, x, slope], [x.dtype] * 2))


@formula(aten.mish_backward.default)
def mish_backward(gradient: Value, x: Value) -> Value:
    gate = tanh(softplus(x))
    return gradient * (gate + x * sigmoid(x) * (1.0 - gate * gate))


@formula(aten.elu.default)
def elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return where(x > 0.0, x, expm1(x * input_scale) * alpha) * scale


@rule(aten.celu.default)
def celu(x: torch.Tensor, alpha: float = 1.0) -> torch.Tensor:
    require(alpha, "the alpha of CELU cannot be 0")
    return pointwise.compute(elu, [x, alpha, 1.0, 1 / alpha], result_dtype("celu", x.dtype))


@formula(aten.elu_backward.default)
def elu_backward(gradient: Value, alpha: Value, scale: Value, input_scale: Value, is_result: Value, x: Value) -> Value:
    slope = where(is_result > 0.0, x + alpha * scale, exp(x * input_scale) * (alpha * scale)) * input_scale
    return gradient * where(x <= 0.0, slope, scale)


@rule(aten.silu.default)
def silu(x: torch.Tensor) -> torch.Tensor:
    return activations.silu(x.to(result_dtype("silu", x.dtype)))


@rule(aten.silu_backward.default)
def silu_backward(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return activations.silu_backward(gradient, x.to(result_dtype("silu", x.dtype)))


def _normal_below(x: Value) -> Value:
    return erfc(x * -_ROOT_HALF) * 0.5


def _tanh_gate(x: Value) -> Value:
    """(1 + tanh(u)) / 2, as a sigmoid, which does not cancel."""
    return sigmoid(x * (x * x * _CUBIC + 1.0) * (2 * _ROOT_TWO_OVER_PI))


def _tanh_gelu_backward(gradient: Value, x: Value) -> Value:
    gate = _tanh_gate(x)
    return gradient * (gate + x * (gate * (1.0 - gate)) * ((x * x * (3 * _CUBIC) + 1.0) * (2 * _ROOT_TWO_OVER_PI)))


_GELU = {"none": lambda x: x * _normal_below(x), "tanh": lambda x: x * _tanh_gate(x)}
_GELU_BACKWARD = {
    "none": lambda g, x: g * (_normal_below(x) + x * exp(x * x * -0.5) * (_ROOT_TWO_OVER_PI / 2)),
    "tanh": _tanh_gelu_backward,
}


@rule(aten.gelu.default)
def gelu(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    if approximate not in _GELU:
        raise RuntimeError(f"approximate must be 'none' or 'tanh', but got {approximate!r}")
    return pointwise.compute(_GELU[approximate], [x], result_dtype("gelu", x.dtype))


@rule(aten.gelu_backward.default)
def gelu_backward(gradient: torch.Tensor, x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    return pointwise.compute(_GELU_BACKWARD[approximate], [gradient, x], result_dtype("gelu", x.dtype))


def _log_sigmoid(x: Value) -> Value:
    return -softplus(-x)


def _gated(value: Value, gate: Value) -> Value:
    return value * sigmoid(gate)


def _gated_backward(gradient: Value, value: Value, gate: Value) -> tuple[Value, Value]:
    return gradient * sigmoid(gate), gradient * value * (sigmoid(gate) * sigmoid(-gate))


@rule(aten.log_sigmoid_forward.default)
def log_sigmoid(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return pointwise.compute(_log_sigmoid, [x], result_dtype("log_sigmoid", x.dtype)), x.new_empty(0)


@rule(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(gradient: torch.Tensor, x: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    return pointwise.compute(_gated, [gradient, -x], x.dtype)


@rule(aten.glu.default)
def glu(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return pointwise.compute(_gated, x.unflatten(dim, (2, -1)).unbind(dim % x.ndim), result_dtype("glu", x.dtype))


@rule(aten.glu_backward.default)
def glu_backward(gradient: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.cat(pointwise.compute_all(_gated_backward, [gradient, *x.chunk(2, dim)], [x.dtype] * 2), dim)


def _softmax(log: bool, x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    x = x.to(torch.float32 if half_to_float else result_dtype("softmax", x.dtype))
    return _last(activations.softmax(_last(x, dim), log), dim).contiguous()


def _softmax_backward(
    log: bool, gradient: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype
) -> torch.Tensor:
    result = _last(activations.softmax_backward(_last(gradient, dim), _last(output, dim), log), dim).contiguous()
    return result if result.dtype == result_dtype("softmax", dtype) else narrow(result, dtype)


def _last(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x if dim in (-1, x.ndim - 1) else x.transpose(dim, -1)


rule(aten._softmax.default)(partial(_softmax, False))
rule(aten._log_softmax.default)(partial(_softmax, True))
rule(aten._softmax_backward_data.default)(partial(_softmax_backward, False))
rule(aten._log_softmax_backward_data.default)(partial(_softmax_backward, True))
