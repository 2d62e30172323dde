"""Batches of bytes from a file. A sequence depends only on the seed, the step and its place in the global batch."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from accuracy_kit.portable import random
from accuracy_kit.profile.settings import Data
from accuracy_kit_kernels.dispatch import unintercepted

START = 256
VOCABULARY = 257
_DRAWS = 3


class Batch(NamedTuple):
    tokens: torch.Tensor
    targets: torch.Tensor
    present: torch.Tensor
    """False on the padding behind a short sequence."""
    scored: torch.Tensor
    """False on padding too, and on the prompt, which does not count toward the loss."""

    def rows(self, sequences: range) -> "Batch":
        return Batch(*(tensor[sequences.start : sequences.stop] for tensor in self))


class Corpus:
    def __init__(self, path: Path, settings: Data, seed: int, device: torch.device) -> None:
        self._text = np.memmap(path, np.uint8, "r")
        self._settings, self._seed, self._device = settings, seed, device

    def draws(self, steps: int) -> int:
        """How many random numbers that many steps use."""
        return steps * self._settings.global_batch * _DRAWS

    @unintercepted
    def batch(self, step: int) -> Batch:
        """Sequences are padded to one length, so that none depends on its neighbours."""
        full = self._settings.sequence_length
        draws = random.integers(self._seed, "data", torch.arange(self.draws(step - 1), self.draws(step)))
        starts, shortfalls, prompts = draws.view(-1, _DRAWS, 1).unbind(1)
        places = torch.arange(full)
        lengths = full - shortfalls % (full // 2 + 1)
        present = places < lengths
        window = (starts % (len(self._text) - full + 1) + places).numpy()
        targets = torch.from_numpy(self._text[window].astype(np.int64)) * present
        tokens = targets.roll(1, 1).masked_fill(places == 0, START) * present
        scored = present & (places >= prompts % (lengths // 4 + 1))
        return Batch(*(tensor.to(self._device) for tensor in (tokens, targets, present, scored)))
