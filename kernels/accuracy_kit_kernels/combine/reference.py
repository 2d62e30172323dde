"""The specification of the combine."""

from collections.abc import Sequence

import torch

from accuracy_kit_kernels.grid.reference import narrow


def combine(rows: torch.Tensor, sources: torch.Tensor, biases: Sequence[torch.Tensor]) -> torch.Tensor:
    total = rows.new_zeros(len(sources), rows.shape[1], dtype=torch.float32)
    for bias in biases:
        total += bias.detach().float()
    for slot in sources.T:
        total[slot >= 0] += rows[slot[slot >= 0]].float()
    return narrow(total, rows.dtype)


def select_weights(weights: torch.Tensor, holders: torch.Tensor) -> torch.Tensor:
    selected = weights.new_zeros(holders.shape)
    tokens, slots = torch.where(holders >= 0)
    selected[tokens, slots] = weights[holders[tokens, slots], slots]
    return selected


def spread(rows: torch.Tensor, sources: torch.Tensor, count: int) -> torch.Tensor:
    copies = rows.new_empty(count, rows.shape[1])
    tokens, slots = torch.where(sources >= 0)
    copies[sources[tokens, slots]] = rows[tokens]
    return copies
