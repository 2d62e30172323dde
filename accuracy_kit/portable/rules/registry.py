"""The table of rules, and what the rules share."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from accuracy_kit.errors import PortabilityError
from accuracy_kit_kernels import pointwise

aten = torch.ops.aten
RULES: dict[Any, Callable[..., Any]] = {}
BY_NAME: dict[str, Callable[..., Any]] = {}
"""For operators that only some versions of torch define, or only on a later import. These get the operator first."""
NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

Optional = torch.Tensor | None
Sizes = Sequence[int]
Rule = TypeVar("Rule", bound=Callable[..., Any])


def rule(*operators: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def formula(*operators: Any, rounds: bool = True, keeps_integers: bool = False) -> Callable[[Rule], Rule]:
    """Register an elementwise formula over all of an operator's arguments, as its schema lists them.

    One that only selects (`rounds=False`) also serves FP64, and leaves integers to torch, as `keeps_integers` does.
    """

    def run(operator: Any, function: Rule, *args: Any, **kwargs: Any) -> torch.Tensor:
        operands = arguments_of(operator, args, kwargs)
        if (keeps_integers or not rounds) and is_integral(operands):
            return operator(*args, **kwargs)
        dtype = promoted(operands)
        is_exact = not rounds and dtype == torch.float64
        return pointwise.compute(function, operands, dtype if is_exact else result_dtype(str(operator), dtype))

    def register(function: Rule) -> Rule:
        RULES.update({operator: functools.partial(run, operator, function) for operator in operators})
        return function

    return register


def operator_named(name: str) -> Any:
    """Look an operator up by a name such as "add.Tensor", or "exp" for "exp.default"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def arguments_of(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """List all arguments in order. The dispatcher leaves out those that have their default."""
    return [*args, *(kwargs.get(name, default) for name, default in _defaults(operator)[len(args) :])]


@functools.cache
def _defaults(operator: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in operator._schema.arguments]


def is_integral(operands: Iterable[Any]) -> bool:
    return not any(
        item.is_floating_point() or item.is_complex()
        if isinstance(item, torch.Tensor)
        else isinstance(item, float | complex)
        for item in operands
    )


def promoted(operands: Iterable[Any]) -> torch.dtype:
    """Return the floating-point dtype that torch would give the result."""
    floats = [item for item in operands if isinstance(item, torch.Tensor) and not is_integral([item])]
    dtypes = {item.dtype for item in floats if item.ndim or item.is_complex()} or {item.dtype for item in floats}
    return functools.reduce(torch.promote_types, dtypes or [torch.get_default_dtype()])


def result_dtype(operator: str, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a floating-point result. The rules work in FP64, so they cannot also return it."""
    if not dtype.is_floating_point and not dtype.is_complex:
        dtype = torch.get_default_dtype()
    if dtype not in NARROW_FLOATS:
        raise PortabilityError(
            f"the portable rule of {operator} takes float32, bfloat16 and float16, not {dtype}. "
            'Cast the input, or set numerics = "native".'
        )
    return dtype


def float_dtype(name: str, x: torch.Tensor) -> torch.dtype:
    if not x.is_floating_point():
        raise unsupported(f"{name} on {x.dtype}", "Cast the input")
    return result_dtype(name, x.dtype)


def require(holds: object, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def unsupported(what: str, remedy: str = "Avoid it") -> PortabilityError:
    return PortabilityError(f'{what} has no portable rule. {remedy}, or set numerics = "native".')
