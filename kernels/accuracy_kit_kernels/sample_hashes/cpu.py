"""The samples' hashes in Numba."""

from typing import Any

import numpy as np
import torch

from accuracy_kit_kernels.numba_tools import helper, kernel
from accuracy_kit_kernels.sample_hashes.reference import IGNORED
from accuracy_kit_kernels.splitmix import INCREMENT, MULTIPLIERS

_INCREMENT, _FIRST, _SECOND = np.uint64(INCREMENT), np.uint64(MULTIPLIERS[0]), np.uint64(MULTIPLIERS[1])


def add_hashes(totals: torch.Tensor, row: int, batch: torch.Tensor, mask: torch.Tensor | None, count_bits: int) -> None:
    kept = np.ones((batch.shape[0], 1), bool) if mask is None else np.ascontiguousarray(mask.numpy())
    words = np.ascontiguousarray(batch.numpy(), np.int64).reshape(*kept.shape, -1)
    _add(totals.numpy(), row, words, kept, batch.dtype == torch.int64, count_bits)


@kernel
def _add(totals: np.ndarray, row: int, words: np.ndarray, kept: np.ndarray, ignores: bool, count_bits: int) -> None:
    for sample in range(len(words)):
        total, place = np.uint64(0), 0
        for position in range(words.shape[1]):
            for word in words[sample, position]:
                is_kept = kept[sample, position] and not (ignores and word == IGNORED)
                place += is_kept or place > 0
                if is_kept:
                    total += np.uint64(word) * (_output(1, place) | np.uint64(1))
        if place:
            totals[row, 0] += np.int64(_output(2, total) << np.uint64(count_bits)) + 1


@helper
def _output(seed: int, position: Any) -> Any:
    state = (np.uint64(position) + np.uint64(1)) * _INCREMENT + np.uint64(seed)
    state = (state ^ (state >> np.uint64(30))) * _FIRST
    state = (state ^ (state >> np.uint64(27))) * _SECOND
    return state ^ (state >> np.uint64(31))
