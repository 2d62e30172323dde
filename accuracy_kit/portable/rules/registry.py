"""The table of rules, and what the rules share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from accuracy_kit.errors import PortabilityError

aten = torch.ops.aten
RULES: dict[Any, Callable[..., Any]] = {}
NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

Rule = TypeVar("Rule", bound=Callable[..., Any])


def rule(*operators: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def in_place(operator: Any, function: Callable[..., torch.Tensor]) -> None:
    """Give an in-place operator the rule of its functional twin."""
    RULES[operator] = lambda tensor, *args, **kwargs: tensor.copy_(function(tensor, *args, **kwargs))


def result_dtype(operator: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a floating-point result. The rules work in FP64, so they cannot also return it."""
    if not dtype.is_floating_point and not dtype.is_complex:
        dtype = torch.get_default_dtype()
    if dtype not in NARROW_FLOATS:
        raise PortabilityError(
            f"the portable rule of {operator} takes float32, bfloat16 and float16, not {dtype}. "
            'Cast the input, or set numerics = "native".'
        )
    return dtype
