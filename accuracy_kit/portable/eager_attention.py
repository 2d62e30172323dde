"""Attention that a model spells out, under tensor-core numerics.

Padding on the left would shift a query's keys against the blocks of the product with the values. So a softmax's result
is followed to that product, where each row's blocks begin at its first weight that is not zero.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from accuracy_kit.portable.numerics import uses_tensor_cores
from accuracy_kit.portable.rules.registry import RULES, aten
from accuracy_kit_kernels.dispatch import is_in_memory
from accuracy_kit_kernels.flash.settings import spans
from accuracy_kit_kernels.tensor_core.reference import BLOCK

_Operator = Callable[..., Any]
_WEIGHTS: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
"""By storage, so that every view of them is known too."""


def _is_dense(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.layout == torch.strided and is_in_memory(item)


def _are_weights(item: Any) -> bool:
    return _is_dense(item) and item.untyped_storage() in _WEIGHTS


def _make(run: _Operator, /, *args: Any, **kwargs: Any) -> Any:
    result = run(*args, **kwargs)
    if _is_dense(weights := result if isinstance(result, torch.Tensor) else result[0]):
        _WEIGHTS.add(weights.untyped_storage())
    return result


def _weigh(run: _Operator, weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    result = run(weights, values)
    # The backward pass has them transposed, and sums over the queries.
    if not uses_tensor_cores(weights, values) or weights.stride(-1) != 1 or not result.numel() * weights.numel():
        return result
    stacks, weights, values = (item[None] if item.ndim == 2 else item for item in (result, weights, values))
    shifts = spans(weights.view(torch.int16) & 0x7FFF != 0)[..., 0] % BLOCK
    for shift in filter(None, shifts.unique().tolist()):
        is_shifted = shifts == shift
        heads, rows = is_shifted.any(1).nonzero(), is_shifted.any(0).nonzero()[:, 0]
        part = run(weights[..., shift:][heads, rows], values[:, shift:][heads[:, 0]])
        stacks[heads, rows] = part.where(is_shifted[heads, rows][..., None], stacks[heads, rows])
    return result


_SOFTMAX = id(aten._softmax.default)
_CARRIERS = {
    *map(id, (aten._to_copy.default, aten.clone.default, aten.native_dropout.default, aten.nan_to_num.default)),
    *map(id, (aten.mul.Tensor, aten.div.Tensor, aten.masked_fill.Scalar, aten.where.self)),
}
_PRODUCTS = {id(operator): RULES[operator] for operator in (aten.mm.default, aten.bmm.default)}


def follower_of(operator: Any, rule: Any, args: tuple[Any, ...]) -> _Operator | None:
    """What must run that call, if it makes, carries or uses such weights. Its first argument applies the rule."""
    key = id(operator)
    if key == _SOFTMAX:
        return _make
    if key in _PRODUCTS:
        return _weigh if _PRODUCTS[key] is rule and _WEIGHTS and _are_weights(args[0]) else None
    return _make if key in _CARRIERS and _WEIGHTS and any(map(_are_weights, args)) else None
