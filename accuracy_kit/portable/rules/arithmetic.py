"""The four operations and casts.

One IEEE operation is the same everywhere. What differs is around it: `alpha` may be fused in, a
scalar may or may not be rounded to BF16 first, and CUDA divides by a scalar through its reciprocal.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from accuracy_kit.portable.rules.registry import aten, formula, rule, unsupported
from accuracy_kit_kernels import pointwise
from accuracy_kit_kernels.grid import narrow
from accuracy_kit_kernels.pointwise import Value
from accuracy_kit_kernels.pointwise.tracing import where

Operand = torch.Tensor | float
_WIDE = (torch.float32, torch.float64)


def _is_plain(left: Operand, right: Operand) -> bool:
    if not isinstance(left, torch.Tensor):
        return False
    if isinstance(right, torch.Tensor):
        return left.dtype == right.dtype and not left.dtype.is_complex
    return left.dtype in _WIDE and not isinstance(right, complex)


def _widened(operation: Callable[..., torch.Tensor], left: Operand, right: Operand, dtype: torch.dtype) -> torch.Tensor:
    """Apply the operation to tensors of FP32 or wider, on one device."""
    if dtype.is_complex:
        raise unsupported(f"arithmetic on {dtype}")
    if not dtype.is_floating_point:
        return operation(left, right)
    wide = dtype if dtype in _WIDE else torch.float32
    devices = [operand.device for operand in (left, right) if isinstance(operand, torch.Tensor)]
    device = next((device for device in devices if device.type != "cpu"), devices[0])
    operands = (
        operand.to(device, wide)
        if isinstance(operand, torch.Tensor)
        else torch.full((), operand, dtype=wide, device=device)
        for operand in (left, right)
    )
    return narrow(operation(*operands), dtype)


def _add(operation: Callable[..., torch.Tensor], left: torch.Tensor, right: Operand, alpha: float = 1) -> torch.Tensor:
    if alpha == 1 and _is_plain(left, right):
        return operation(left, right)
    dtype = torch.result_type(left, right)
    return _widened(lambda a, b: operation(a, b if alpha == 1 else b * alpha), left, right, dtype)


add = rule(aten.add.Tensor, aten.add.Scalar)(partial(_add, operator.add))
subtract = rule(aten.sub.Tensor, aten.sub.Scalar)(partial(_add, operator.sub))


@rule(aten.rsub.Scalar, aten.rsub.Tensor)
def subtract_from(left: torch.Tensor, right: Operand, alpha: float = 1) -> torch.Tensor:
    return _widened(lambda a, b: b - a * alpha, left, right, torch.result_type(left, right))


@rule(aten.mul.Tensor, aten.mul.Scalar)
def multiply(left: torch.Tensor, right: Operand) -> torch.Tensor:
    if _is_plain(left, right):
        return left * right
    if torch.result_type(left, right) == torch.complex64:
        return _complex_product(left, right)
    return _widened(torch.mul, left, right, torch.result_type(left, right))


def _complex_parts(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value]:
    return a * c - b * d, a * d + b * c


def _complex_product(left: torch.Tensor, right: Operand) -> torch.Tensor:
    """Rotary embeddings multiply complex numbers."""
    factors = (torch.as_tensor(item).to(torch.complex64).resolve_conj() for item in (left, right))
    parts = [part for factor in factors for part in torch.view_as_real(factor).unbind(-1)]
    return torch.complex(*pointwise.compute_all(_complex_parts, parts, [torch.float32] * 2))


@rule(aten.div.Tensor, aten.div.Scalar)
def divide(left: torch.Tensor, right: Operand) -> torch.Tensor:
    is_beside = _is_plain(left, right) and isinstance(right, torch.Tensor) and left.device == right.device
    if is_beside and left.dtype in _WIDE:
        return left / right
    dtype = torch.result_type(left, right)
    if not dtype.is_floating_point and not dtype.is_complex:
        dtype = torch.get_default_dtype()
    return _widened(torch.div, left, right, dtype)


def _update(native: Any, function: Any, left: torch.Tensor, right: Operand, **options: Any) -> torch.Tensor:
    if not options and _is_plain(left, right):
        return native(left, right)
    return store(left, function(left, right, **options))


for _native, _function in ((aten.add_.Tensor, add), (aten.sub_.Tensor, subtract), (aten.mul_.Tensor, multiply)):
    rule(_native)(partial(_update, _native, _function))

formula(aten.addcmul.default, keeps_integers=True)(lambda x, left, right, value: x + left * right * value)
formula(aten.addcdiv.default)(lambda x, left, right, value: x + left / right * value)


@formula(aten.lerp.Scalar, aten.lerp.Tensor)
def interpolate(start: Value, end: Value, weight: Value) -> Value:
    return where(abs(weight) < 0.5, start + (end - start) * weight, end - (end - start) * (1.0 - weight))


def _narrows(source: torch.dtype, target: torch.dtype) -> bool:
    floats = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    return source != target and source in floats and target in floats and target.itemsize <= source.itemsize


@rule(aten._to_copy.default)
def cast(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    if _narrows(tensor.dtype, options.get("dtype") or tensor.dtype):
        tensor = narrow(tensor, options.pop("dtype"))
        if not options:
            return tensor
    return aten._to_copy.default(tensor, **options)


@rule(aten.copy_.default)
def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return target.copy_(narrow(source, target.dtype) if _narrows(source.dtype, target.dtype) else source, non_blocking)


def store(target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Write the result of an operator that was called in place, or with `out=`."""
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"a result of {result.dtype} cannot be cast to the output's {target.dtype}")
    return copy(target, result)
