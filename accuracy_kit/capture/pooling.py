"""Sum up a batch so that neither its order, nor its division into calls, nor its padding shows."""

import re
from collections.abc import Iterator, Sequence

import torch

from accuracy_kit.records.rows import COUNT_BITS
from accuracy_kit_kernels.digest import pooled_sketches
from accuracy_kit_kernels.sample_hashes import sample_hashes

INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_MASK = re.compile(r"(.*?)(attention|attn|padding)_mask")
_MOST_WEIGHTED = 1 << 24
_GOLDEN = 0x9E3779B9
Masks = Sequence[torch.Tensor | None]


def masks_of(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> Masks:
    """For each input of a call, the positions that its mask keeps. A `decoder_attention_mask` is the decoder's."""
    masks = {
        found[1].removesuffix("key_"): (tensor == 0) if found[2] == "padding" else (tensor != 0)
        for name, tensor in zip(names, tensors, strict=True)
        if tensor.ndim == 2 and tensor.dtype in INTEGERS and (found := _MASK.fullmatch(name))
    }

    def own(name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        fitting = [prefix for prefix, mask in masks.items() if mask.shape == tensor.shape[:2]]
        named = [prefix for prefix in fitting if name.startswith(prefix)]
        is_target = "label" in name  # it counts wherever it is not ignored
        return masks[max(named, key=len)] if named and not is_target else None

    return list(map(own, names, tensors))


def sketches(tensors: Sequence[torch.Tensor], masks: Masks) -> torch.Tensor:
    kept = [
        tensor if mask is None else torch.where(_spread(mask, tensor), tensor.detach(), tensor.new_zeros(()))
        for tensor, mask in zip(tensors, masks, strict=True)
    ]
    return pooled_sketches(kept)


def sketches_of_outputs(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each sample counts by a weight that depends on its values, so that values which move between samples show."""
    return torch.stack([sum(pooled_sketches([part])[0] for part in _weighted(tensor)) for tensor in tensors])  # type: ignore[misc]


def _weighted(batch: torch.Tensor) -> Iterator[torch.Tensor]:
    if batch.ndim < 2 or not batch.numel() or not batch.is_floating_point():
        yield batch
        return
    width, dtype = batch.shape[1:].numel(), torch.float64 if batch.dtype == torch.float64 else torch.float32
    signs = (torch.arange(width, device=batch.device) * _GOLDEN >> 31 & 1).to(dtype) * 2 - 1
    for part in batch.detach().split(max(_MOST_WEIGHTED // width, 1)):
        samples = part.reshape(len(part), width).to(dtype)
        finite = samples.nan_to_num(0, 0, 0)
        leaning = (finite * signs).sum(1) / finite.square().sum(1).sqrt()
        yield (samples * (1 + leaning.nan_to_num(0, 0, 0)[:, None] / 8)).view(part.shape)


def hashes(
    tensors: Sequence[torch.Tensor], masks: Masks, device: torch.device | str = "cpu", backend: str | None = None
) -> torch.Tensor:
    """For each tensor of integers, the sum of its samples' hashes, and in the lowest bits how many they are."""
    batches = [pair if pair[0].dtype in INTEGERS else None for pair in zip(tensors, masks, strict=True)]
    return sample_hashes(batches, COUNT_BITS, torch.device(device), backend)


def _spread(mask: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return mask.reshape(*mask.shape, *[1] * (tensor.ndim - 2))
