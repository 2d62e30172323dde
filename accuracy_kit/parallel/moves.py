"""Move rows within a rank or between peers. The backward of each move is the reverse one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from accuracy_kit.parallel.collectives import Group
from accuracy_kit_kernels.dispatch import unintercepted


class Paired(torch.autograd.Function):
    """Runs `there` on some tensors, and `back` on the gradients of its results. Both answer for their own bits."""

    @staticmethod
    @unintercepted
    def forward(ctx: Any, there: Callable[..., Any], back: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        ctx.back = back
        return there(*tensors)

    @staticmethod
    @unintercepted
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        results = ctx.back(*gradients)
        return None, None, *(results if isinstance(results, tuple) else [results])


def own_rows(rows: torch.Tensor, mine: range, group: Group, label: str) -> torch.Tensor:
    """This peer's share of replicated rows."""
    back = partial(_gather, group, f"gradient of {label}")
    return rows if group.size == 1 else Paired.apply(partial(_cut, mine), back, rows)


def all_rows(rows: torch.Tensor, mine: range, group: Group, label: str) -> torch.Tensor:
    """All peers' rows, replicated. This peer's come to lie at `mine`."""
    return rows if group.size == 1 else Paired.apply(partial(_gather, group, label), partial(_cut, mine), rows)


def take(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """No index repeats, so the backward copies where torch's would have to add."""
    return Paired.apply(lambda x: x.index_select(0, index), partial(_put, index, len(rows)), rows)


def put(rows: torch.Tensor, index: torch.Tensor, count: int) -> torch.Tensor:
    return Paired.apply(partial(_put, index, count), lambda x: x.index_select(0, index), rows)


def _cut(mine: range, rows: torch.Tensor) -> torch.Tensor:
    return rows[mine.start : mine.stop].clone()


def _gather(group: Group, label: str, rows: torch.Tensor) -> torch.Tensor:
    return torch.cat(group.gather_rows(rows, label))


def _put(index: torch.Tensor, count: int, rows: torch.Tensor) -> torch.Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_copy_(0, index, rows)
