"""A combine of one's own, held against the baseline that the built-in one made.

accuracy-kit run smoke --check --set components.combine=my_combine:combine
"""

from collections.abc import Sequence

import torch

from accuracy_kit.parallel.combine import Payload, Reduction


def combine(
    rows: torch.Tensor, weights: torch.Tensor | None, reduction: Reduction, biases: Sequence[torch.Tensor]
) -> Payload:
    total = torch.zeros(len(reduction.sources), rows.shape[1], device=rows.device)
    for bias in biases:
        total += bias
    for slot in reduction.sources.T:
        total += _with_zero_row(rows)[slot]
    return total.to(rows.dtype), _select(weights, reduction)


def combine_in_bf16(
    rows: torch.Tensor, weights: torch.Tensor | None, reduction: Reduction, biases: Sequence[torch.Tensor]
) -> Payload:
    """A tempting shortcut, which the gate catches: it rounds after every addition, not once."""
    total = rows.new_zeros(len(reduction.sources), rows.shape[1])
    for term in (*biases, *_with_zero_row(rows)[reduction.sources.T]):
        total += term
    return total, _select(weights, reduction)


def _select(weights: torch.Tensor | None, reduction: Reduction) -> torch.Tensor | None:
    if weights is None:
        return None
    return _with_zero_row(weights)[reduction.holders, torch.arange(weights.shape[1], device=weights.device)]


def _with_zero_row(rows: torch.Tensor) -> torch.Tensor:
    """The index -1, for no row, then finds zeros."""
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
