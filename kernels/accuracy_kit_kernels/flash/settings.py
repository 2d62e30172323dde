"""What both forms of attention share."""

from typing import NamedTuple

import torch

KEYS = 64
"""How many keys share one update of the running maximum."""
NO_SCORE = -1e30
LOG2_E = 1.44269502162933349609375
POLYNOMIAL = (0.07706704, 0.22764499, 0.6951168, 1.0)
"""2^f from 0 to 1, within 0.01%."""
MIXERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)


class Settings(NamedTuple):
    scale: float
    mask: torch.Tensor | None = None
    """It has four dimensions, of which the first two may be 1. It is bool, or is added to the scores."""
    is_causal: bool = False
    """Only without a mask."""
    dropout: float = 0.0
    seed: int = 0

    @property
    def threshold(self) -> int:
        """A weight is kept if its 24 random bits are at least this."""
        return round(self.dropout * 2**24)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def seeds(self) -> tuple[int, int]:
        """Multiples of 16, or Triton would compile again for some."""
        return self.seed & 0x7FFFFFF0, self.seed >> 32 & 0x7FFFFFF0


class Saved(NamedTuple):
    result: torch.Tensor
    top: torch.Tensor
    """Each query's greatest score, times log2(e)."""
    share: torch.Tensor
    """The reciprocal of the sum of its weights, or 0 if it sees no key."""


def visible(mask: torch.Tensor) -> torch.Tensor:
    """Libraries hide a key by their format's least number, as well as by an infinity."""
    return mask if mask.dtype == torch.bool else ~(mask <= torch.finfo(mask.dtype).min / 2)


def spans(is_visible: torch.Tensor) -> torch.Tensor:
    """Along the last dimension, the first that is true and the end of the last. Both are the length if none is."""
    length = is_visible.shape[-1]
    places = torch.arange(length, dtype=torch.int32, device=is_visible.device)
    first = torch.where(is_visible, places, length).amin(-1)
    return torch.stack([first, torch.where(is_visible, places + 1, 0).amax(-1).maximum(first)], -1)


def laid_out_as(model: torch.Tensor, width: int) -> torch.Tensor:
    """torch's kernels lay the result out as the query is, and models count on that to take a view."""
    batch, heads, length, _ = model.shape
    if model.stride(1) < model.stride(2):
        return model.new_empty(batch, length, heads, width).transpose(1, 2)
    return model.new_empty(batch, heads, length, width)
