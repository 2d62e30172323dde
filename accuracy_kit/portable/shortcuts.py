"""Calls for which CUDA's own kernel has the rule's bits, in one launch where the rule needs several.

They write other NaNs than the rules do. Released portable baselines hold those, so only tensor-core numerics use them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from accuracy_kit.portable.rules.registry import NARROW_FLOATS, RULES, aten


def _is_usual(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_cuda and item.dtype in NARROW_FLOATS


def _cast(tensor: torch.Tensor, **options: Any) -> Any:
    return aten._to_copy.default._op(tensor, **options) if _is_usual(tensor) else None


def _arithmetic(native: Callable[..., torch.Tensor], left: Any, right: Any, **options: Any) -> Any:
    """CUDA works in FP32 and rounds once. It would first narrow a tensor without dimensions."""
    fits = type(right) in (float, int) or (
        _is_usual(right) and right.ndim and isinstance(left, torch.Tensor) and left.ndim
    )
    return native(left, right) if fits and not options and _is_usual(left) else None


def _power(base: torch.Tensor, exponent: float) -> Any:
    return base * base if exponent == 2 and _is_usual(base) else None


def _rsqrt(x: torch.Tensor) -> Any:
    return x.sqrt().reciprocal_() if x.is_cuda and x.dtype == torch.float32 else None


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _cast,
    aten.add.Tensor: partial(_arithmetic, torch.add),
    aten.sub.Tensor: partial(_arithmetic, torch.sub),
    aten.mul.Tensor: partial(_arithmetic, torch.mul),
    aten.mul.Scalar: partial(_arithmetic, torch.mul),
    aten.pow.Tensor_Scalar: _power,
    aten.rsqrt.default: _rsqrt,
}
OF_RULES = {id(operator): (RULES[operator], shortcut) for operator, shortcut in _SHORTCUTS.items()}
"""By an operator's identity, its rule and its shortcut. That gives None where it does not apply."""
