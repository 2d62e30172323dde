"""Hash a batch of integers so that neither its samples' order nor their padding shows."""

from collections.abc import Sequence

import torch

from accuracy_kit_kernels import backends
from accuracy_kit_kernels.sample_hashes.reference import sums_by_sample

__all__ = ["sample_hashes", "sums_by_sample"]

_MOST_WIDENED = 1 << 20  # elements at a time


def sample_hashes(
    batches: Sequence[tuple[torch.Tensor, torch.Tensor | None] | None],
    count_bits: int,
    device: torch.device,
    backend: str | None = None,
) -> torch.Tensor:
    """For each batch, a row with the sum of its samples' hashes, and in the lowest bits how many they are.

    A batch comes with None, or with a boolean mask over its first two dimensions. Without a batch the row is 0.
    """
    add = backends.load(__name__, device, backend).add_hashes
    totals = torch.zeros(len(batches), 1, dtype=torch.int64, device=device)
    for row, pair in enumerate(batches):
        if pair is None or not pair[0].numel():
            continue
        batch, mask = pair
        if mask is not None and (mask.dtype, mask.ndim, mask.shape) != (torch.bool, 2, batch.shape[:2]):
            raise ValueError(f"a {mask.dtype} mask of {tuple(mask.shape)} does not fit a batch of {tuple(batch.shape)}")
        words = batch if batch.ndim else batch[None]
        count = max(_MOST_WIDENED // words.shape[1:].numel(), 1)
        for start in range(0, words.shape[0], count):
            part = slice(start, start + count)
            kept = None if mask is None else mask[part].to(device)
            add(totals, row, words[part].to(device).resolve_neg(), kept, count_bits)
    return totals
