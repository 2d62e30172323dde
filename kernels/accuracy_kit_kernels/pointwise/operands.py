"""How a compiled formula reaches each of its operands."""

import math
from typing import NamedTuple

import torch


class Counter(NamedTuple):
    """The int64 operand `start + position * stride`, wrapping, where the position counts the result's elements."""

    start: int
    stride: int


Operand = torch.Tensor | float | Counter


class Access(NamedTuple):
    """The result is seen as rows of its last dimension. This is all that a kernel is compiled for."""

    form: str
    """"full"; "line" or "point" for a row or an element that rows share; "number"; or "counter"."""
    dtype: torch.dtype | None = None


class Plan(NamedTuple):
    accesses: tuple[Access, ...]
    arguments: list[torch.Tensor | int]
    """For each operand in turn: its tensor or integers. A shared one is followed by its `repeats` and `count`."""
    rows: int
    columns: int


def sharing(tensor: torch.Tensor, shape: torch.Size) -> tuple[str, int, int] | None:
    """The form, and that row r reads entry `r // repeats % count`; or None if no such rule gives the broadcast."""
    sizes = (1,) * (len(shape) - tensor.ndim) + tuple(tensor.shape)
    own = [dim for dim, size in enumerate(sizes[:-1]) if size > 1]
    first, last = (own[0], own[-1] + 1) if own else (0, 0)
    if sizes[first:last] != shape[first:last]:
        return None
    return "point" if sizes[-1] == 1 else "line", math.prod(shape[last:-1]), math.prod(sizes[first:last])


def names(accesses: tuple[Access, ...]) -> list[list[str]]:
    """The parameters of a compiled formula, by operand."""
    forms = {"full": ["data"], "number": ["bits"], "counter": ["start", "stride"]}
    return [
        [f"{part}{number}" for part in forms.get(access.form, ["data", "repeats", "count"])]
        for number, access in enumerate(accesses)
    ]
