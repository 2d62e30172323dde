"""Move between rows that all peers hold alike, and rows that they divide."""

from typing import Any

import torch

from accuracy_kit.parallel.collectives import Group
from accuracy_kit_kernels.dispatch import unintercepted


def own_rows(rows: torch.Tensor, mine: range, group: Group, label: str) -> torch.Tensor:
    """This peer's share of replicated rows."""
    return rows if group.size == 1 else _Convert.apply(rows, mine, group, label, False)


def all_rows(rows: torch.Tensor, mine: range, group: Group, label: str) -> torch.Tensor:
    """All peers' rows, replicated. This peer's come to lie at `mine`."""
    return rows if group.size == 1 else _Convert.apply(rows, mine, group, label, True)


@unintercepted
def _convert(rows: torch.Tensor, mine: range, group: Group, label: str, gather: bool) -> torch.Tensor:
    return torch.cat(group.gather_rows(rows, label)) if gather else rows[mine.start : mine.stop].clone()


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, mine: range, group: Group, label: str, gather: bool) -> torch.Tensor:
        ctx.reverse = (mine, group, f"gradient of {label}", not gather)
        return _convert(rows, mine, group, label, gather)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return _convert(gradients[0], *ctx.reverse), None, None, None, None
