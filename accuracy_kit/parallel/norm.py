"""The norm of a model that is spread over ranks, with every logical element counted once."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from accuracy_kit.capture.exact_norm import exact_norm
from accuracy_kit.capture.norm_probe import AllReduce, NormProvider
from accuracy_kit.parallel.collectives import Group, as_bytes, from_bytes
from accuracy_kit_kernels.dispatch import unintercepted


def torch_norm(tensors: Sequence[torch.Tensor], all_reduce: AllReduce) -> torch.Tensor:
    """The usual float norm, whose last bits depend on how the tensors are cut."""
    return all_reduce(torch.nn.utils.get_total_norm(list(tensors)).float().square()).sqrt()


BUILT_IN: Mapping[str, NormProvider] = {"exact": exact_norm, "torch": torch_norm}


class Held(NamedTuple):
    """A rank's piece of a logical tensor, without padding."""

    tensor: torch.Tensor
    coordinates: Mapping[str, int]
    """The rank's place in the grid that the tensor is spread over."""
    replicated_over: frozenset[str]
    """The axes along which other ranks hold the same piece. A weight tied across pipeline stages has theirs."""


class Norm(NamedTuple):
    value: torch.Tensor
    elements: int
    """How many elements went into it, to hold against the model's size."""


@unintercepted
def model_norm(held: Iterable[Held], everyone: Group, device: torch.device, provider: NormProvider) -> Norm:
    """Every rank must call this, even one that holds nothing, and all get the same bits.

    The sum runs over all ranks, so no axis can be forgotten: the counting rule alone removes copies.
    """
    counted = {
        id(piece.tensor): piece.tensor  # tied weights are one tensor under two names
        for piece in held
        if not any(piece.coordinates[axis] for axis in piece.replicated_over)
    }
    mine = torch.tensor([[sum(tensor.numel() for tensor in counted.values())]])
    elements = int(mine)

    def all_reduce(partial: torch.Tensor) -> torch.Tensor:
        nonlocal elements
        if everyone.size == 1:
            return partial
        message = torch.cat([as_bytes(mine).to(device), as_bytes(partial[None]).to(device)], 1)
        counts, partials = everyone.gather(message[0], "norm").tensor_split([8], 1)
        elements = int(from_bytes(counts, mine).sum())
        return sum(from_bytes(partials, partial[None]).unbind(), start=torch.zeros_like(partial, device=device)).to(
            partial.device
        )

    value = provider(list(counted.values()) or [torch.empty(0, device=device)], all_reduce)
    return Norm(value.to(device), elements)


def clips(threshold: float) -> bool:
    """A threshold of 0, or beyond FP32, turns clipping off."""
    return 0 < threshold <= torch.finfo(torch.float32).max


@unintercepted
def clip_coefficient(norm: torch.Tensor, threshold: float) -> torch.Tensor:
    """`min(1, threshold / (norm + 1e-6))` in FP32."""
    if not clips(threshold):
        return torch.ones_like(norm)
    # A tensor on top: `threshold / tensor` would multiply by a reciprocal.
    return (torch.full_like(norm, threshold) / (norm + 1e-6)).clamp(max=1.0)
