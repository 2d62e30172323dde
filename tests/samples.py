"""Inputs that the kernel tests share."""

import math

import pytest
import torch
from hypothesis import strategies as st

BACKENDS = [
    pytest.param("reference", "cpu", id="reference"),
    pytest.param("numba", "cpu", id="numba"),
    pytest.param("triton", "cuda", id="triton", marks=pytest.mark.gpu),
    pytest.param("reference", "cuda", id="reference-cuda", marks=pytest.mark.gpu),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, 2.0**-149, -(2.0**-130), 3e38]

seeds = st.integers(0, 2**31)


def generator(seed):
    return torch.Generator().manual_seed(seed)


def spread_floats(shape, seed, low=-149, high=55):
    """FP32 values of both signs whose exponents are spread evenly over [low, high]."""
    source = generator(seed)
    exponents = torch.randint(low, high + 1, shape, generator=source).double()
    return (torch.randn(shape, generator=source).double() * 2.0**exponents).float()


def with_specials(tensor, seed, share=0.1):
    source = generator(seed)
    specials = torch.tensor(SPECIALS)[torch.randint(len(SPECIALS), tensor.shape, generator=source)]
    return torch.where(torch.rand(tensor.shape, generator=source) < share, specials.to(tensor.dtype), tensor)


def random_bits(shape, dtype, seed):
    count = math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=dtype)
    limit = 2 if dtype == torch.bool else 256
    data = torch.randint(limit, (count * dtype.itemsize,), generator=generator(seed), dtype=torch.uint8)
    return data.view(dtype).view(shape)


def strided(tensor):
    """The same values, in memory that is transposed and has gaps."""
    if tensor.ndim == 0:
        return tensor
    order = list(reversed(range(tensor.ndim)))
    storage = torch.empty((*tensor.permute(order).shape, 2), dtype=tensor.dtype, device=tensor.device)
    return storage[..., 1].permute(order).copy_(tensor)
