"""Functions of one element, worked out in FP64 and rounded."""

import functools
import operator

import torch

from accuracy_kit.portable.rules.registry import aten, formula, is_integral, promoted, result_dtype, rule
from accuracy_kit_kernels import pointwise
from accuracy_kit_kernels.grid import narrow
from accuracy_kit_kernels.pointwise import Value, elementary
from accuracy_kit_kernels.pointwise.tracing import where

for _name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf", "erfc", "erfinv"):
    formula(getattr(aten, _name).default)(getattr(elementary, _name))
formula(aten.exp2.default)(lambda x: elementary.exp(x * elementary.LN2))
formula(aten.log2.default)(lambda x: elementary.log(x) * elementary.LOG2E)
formula(aten.log10.default)(lambda x: elementary.log(x) * elementary.LOG10E)
formula(aten.tan.default)(lambda x: elementary.sin(x) / elementary.cos(x))


def _rectangular(radius: Value, angle: Value) -> tuple[Value, Value]:
    return radius * elementary.cos(angle), radius * elementary.sin(angle)


@rule(aten.polar.default)
def polar(radius: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    dtype = result_dtype("polar", angle.dtype)
    return torch.complex(*pointwise.compute_all(_rectangular, [radius, angle], [dtype] * 2))


@formula(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
def times_log(x: Value, y: Value) -> Value:
    return where(x.equals(0.0) & y.equals(y), 0.0, x * elementary.log(y))


@formula(aten.logaddexp.default)
def log_add_exp(x: Value, y: Value) -> Value:
    distance = where(x.equals(y), 0.0, abs(x - y))  # equal infinities have no difference
    return where(x < y, y, x) + elementary.softplus(-distance)


@rule(aten.sqrt.default)
def sqrt(x: torch.Tensor) -> torch.Tensor:
    if x.dtype == torch.float64:
        return power(x, 0.5)
    # No root of an FP32 value lies near enough to a tie for FP64's last bit to matter.
    return narrow(x.double().sqrt(), result_dtype("sqrt", x.dtype))


@rule(aten.rsqrt.default)
def rsqrt(x: torch.Tensor) -> torch.Tensor:
    return narrow(x.double().sqrt().float().reciprocal(), result_dtype("rsqrt", x.dtype))


@rule(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: torch.Tensor | float, exponent: torch.Tensor | float) -> torch.Tensor:
    if is_integral([base, exponent]):
        return aten.pow(base, exponent)
    is_wide = promoted([base, exponent]) == torch.float64
    if is_wide and not isinstance(exponent, torch.Tensor) and exponent in _WIDE_POWERS:
        return pointwise.compute(_WIDE_POWERS[exponent], [base], torch.float64)
    dtype = result_dtype("pow", promoted([base, exponent]))
    if not isinstance(exponent, torch.Tensor) and exponent in _QUICK_POWERS:
        return pointwise.compute(_QUICK_POWERS[exponent], [base], dtype)
    return pointwise.compute(elementary.power, [base, exponent], dtype)


def _whole_power(count: int, x: Value) -> Value:
    result = functools.reduce(operator.mul, [x] * abs(count))
    return result if count > 0 else 1.0 / result


def _wide_root(x: Value) -> Value:
    """`elementary.sqrt` reads the exponent's bits, so a subnormal is scaled up first."""
    is_tiny = x < 2.0**-1000
    return elementary.sqrt(x * where(is_tiny, 2.0**200, 1.0)) * where(is_tiny, 2.0**-100, 1.0)


square = functools.partial(_whole_power, 2)
_WIDE_POWERS: dict[float, pointwise.Formula] = {0.5: _wide_root, 2: square}
"""The powers of FP64, in which DeepSpeed takes its gradients' norm."""
_QUICK_POWERS: dict[float, pointwise.Formula] = {
    0.5: elementary.sqrt,
    -0.5: lambda x: 1.0 / elementary.sqrt(x),
    **{count: functools.partial(_whole_power, count) for count in (-2, -1, 1, 2, 3, 4)},
}
