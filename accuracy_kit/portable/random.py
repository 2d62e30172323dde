"""Random numbers addressed by logical position, which any rank and device can draw alike."""

import torch
import xxhash

from accuracy_kit_kernels import splitmix


def integers(seed: int, stream: str, positions: torch.Tensor) -> torch.Tensor:
    """Draw numbers in [0, 2^63)."""
    return splitmix.outputs(xxhash.xxh3_64_intdigest(stream.encode(), seed), positions) & (2**63 - 1)


def uniform(seed: int, stream: str, positions: torch.Tensor) -> torch.Tensor:
    """Draw FP32 multiples of 2^-23 in [-1, 1)."""
    return ((integers(seed, stream, positions) >> 39) - 2**23).float() * 2.0**-23
