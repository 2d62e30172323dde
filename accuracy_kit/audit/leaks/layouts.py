"""Where the samples and positions lie in a tensor."""

from typing import NamedTuple

import torch


class Layout(NamedTuple):
    samples: int
    positions: int
    """It is 1 where a sample has one output for all of its tokens."""
    order: str = "samples first"

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """As samples x positions x the rest."""
        if self.order == "positions last":
            return tensor.reshape(self.samples, -1, self.positions).mT
        if self.order == "positions first":
            return tensor.reshape(self.positions, self.samples, -1).transpose(0, 1)
        return tensor.reshape(self.samples, self.positions, -1)

    def spread(self, chosen: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """A mask of samples x positions, in the shape of a tensor."""
        chosen = (chosen.T if self.order == "positions first" else chosen).to(like.device)
        return chosen.reshape(-1, 1).expand(-1, like.numel() // chosen.numel()).reshape(like.shape)


def of_tokens(shape: torch.Size, samples: int, positions: int) -> list[Layout]:
    """All that the shape admits. A flat one does not tell its order."""
    is_flat = len(shape) == 2 and shape[0] == samples * positions
    fitting = {
        "samples first": is_flat or (len(shape) <= 3 and shape[:2] == (samples, positions)),
        "positions first": is_flat or (len(shape) == 3 and shape[:2] == (positions, samples)),
        "positions last": len(shape) in (3, 4) and shape[0] == samples and shape[2:].numel() == shape[-1] == positions,
    }
    return [Layout(samples, positions, order) for order, fits in fitting.items() if fits]


def of_samples(shape: torch.Size, samples: int) -> list[Layout]:
    return [Layout(samples, 1)] if shape[:1] == (samples,) else []
