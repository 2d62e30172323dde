"""Gradients as int64 on one fixed grid, so that they add up the same however the batch is divided."""

import math

import torch

FRACTION_BITS = 40


def limit(terms: int) -> float:
    """The magnitude below which this many terms cannot overflow."""
    return 2.0 ** (62 - FRACTION_BITS) / terms


def accumulate(total: torch.Tensor, peaks: torch.Tensor, terms: torch.Tensor) -> None:
    """Round each FP64 `terms[i, j]` to the grid and add it to `total[i]`.

    `peaks[i]` rises to the largest magnitude seen, and NaN counts as infinite. The total means
    nothing once its peak has passed `limit`.
    """
    if not terms.numel():
        return
    torch.maximum(peaks, terms.abs().flatten(1).amax(1).nan_to_num_(math.inf, math.inf), out=peaks)
    total += (terms * 2.0**FRACTION_BITS).round_().nan_to_num_(0.0, 0.0, 0.0).long().sum(1)


def to_float(total: torch.Tensor) -> torch.Tensor:
    return total.float().mul_(2.0**-FRACTION_BITS)
