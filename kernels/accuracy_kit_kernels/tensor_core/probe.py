"""Find out whether a GPU's tensor cores give the bits that the emulation does."""

from collections.abc import Iterator
from functools import cache

import torch

from accuracy_kit_kernels.product import Affine
from accuracy_kit_kernels.tensor_core import gpu, native, samples


@cache
def agrees(device: torch.device, dtype: torch.dtype) -> bool:
    """A small tile and a large one use different instructions."""
    left, right = (torch.stack(side).to(device) for side in zip(*_factors(dtype), strict=True))
    expected = gpu.accumulate(left, right, None)
    try:
        results = [
            native.product(left, right, torch.float32, Affine(), tile=tile) for tile in (native.FLAT, native.LARGE)
        ]
    except Exception:  # it has no such instruction, or too little shared memory
        return False
    return not any(samples.differing(result, expected) for result in results)


def _factors(dtype: torch.dtype) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    return (samples.factors(kind, 128, 80, 256, dtype, generator) for kind in samples.KINDS)
