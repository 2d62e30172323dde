"""The specification of the samples' hashes, in plain int64 operations, which wrap around."""

import torch

from accuracy_kit_kernels import splitmix

IGNORED = -100
"""An int64 element with this value counts as padding."""


def add_hashes(totals: torch.Tensor, row: int, batch: torch.Tensor, mask: torch.Tensor | None, count_bits: int) -> None:
    sums, is_kept = sums_by_sample(batch, mask)
    totals[row] += (((splitmix.outputs(2, sums) << count_bits) + 1) * is_kept.any(1)).sum()


def sums_by_sample(batch: torch.Tensor, mask: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """For each sample of integers, a sum that its padding does not change, and which of its elements count."""
    words = batch.long().reshape(len(batch), -1)
    is_kept = words != IGNORED if batch.dtype == torch.int64 else torch.ones_like(words, dtype=torch.bool)
    if mask is not None:
        is_kept &= mask.reshape(*mask.shape, *[1] * (batch.ndim - 2)).expand(batch.shape).reshape(words.shape)
    # Places count from the first that is kept, so padding may be on either side. Zeros at the end add nothing.
    places = is_kept.cummax(1).values.cumsum(1)
    return (words * is_kept * (splitmix.outputs(1, places) | 1)).sum(1), is_kept
