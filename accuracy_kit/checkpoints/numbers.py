"""A contiguous tensor of any dtype as flat NumPy arrays."""

import numpy as np
import torch

from accuracy_kit_kernels.digest import formats

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def bits_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(_SIGNED[tensor.dtype.itemsize]).numpy()


def values_of(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype.itemsize == 1:
        return formats.byte_values(tensor.dtype).numpy()[bits_of(tensor).view(np.uint8)]
    return tensor.reshape(-1).to(torch.complex128 if tensor.is_complex() else torch.float64).numpy()


def ordinals_of(tensor: torch.Tensor) -> np.ndarray:
    """int64 in the order of the values, with neighbours one apart. -0 and +0 are neighbours."""
    bits, width = bits_of(tensor).astype(np.int64), 8 * tensor.dtype.itemsize
    if not tensor.dtype.is_signed:
        return bits ^ np.int64(-(2**63)) if width == 64 else bits & (2**width - 1)
    return bits ^ ((bits >> 63) & (2 ** (width - 1) - 1)) if tensor.is_floating_point() else bits
