"""The GPU's fused products have the bits of the CPU's, which tests/portable holds against fractions."""

import math

import pytest
import torch

from accuracy_kit import portable
from accuracy_kit.portable.exact import rounded_product
from accuracy_kit_kernels import product
from samples import generator, spread_floats, with_specials

pytestmark = pytest.mark.gpu
F32, BF16 = torch.float32, torch.bfloat16
# rows, depth, columns, the factors' dtype and the result's, and whether the factors lie transposed
CASES = {
    "in FP64": ((2, 70), 33, 130, F32, F32, False),
    "in FP64, transposed": ((3, 128), 512, 64, BF16, BF16, True),
    "in digits": ((2, 144), 272, 400, BF16, BF16, False),
    "in digits, ragged": ((131,), 301, 1100, F32, torch.float64, True),
    "in digits, large": ((2048,), 256, 2064, BF16, BF16, False),
    "in digits, FP16": ((144,), 272, 144, torch.float16, torch.float16, False),
    "deeper than int32 holds": ((64,), 70_001, 65, F32, torch.float64, False),
}


def same(ours, expected):
    ours, expected = (item.cpu().double().nan_to_num(7.0, math.inf, -math.inf) for item in (ours, expected))
    assert ours.view(torch.int64).equal(expected.view(torch.int64))


def samples(shape, seed):
    yield torch.randn(shape, generator=generator(seed))
    yield spread_floats(shape, seed, -30, 7)
    yield spread_floats(shape, seed, -149, -125) if seed else spread_floats(shape, seed, -149, 126)
    yield with_specials(spread_floats(shape, seed, -30, 7), seed, 0.5 / max(shape))
    # The digits' extremes: -63, -64 and -64, whose sums are the largest, and then a top digit of 64 and -64.
    yield torch.full(shape, -(63 * 128**2 + 64 * 128 + 64) / 2**19)
    yield torch.full(shape, 2 - 2**-23)
    yield torch.full(shape, -2 + 2**-23)
    yield torch.zeros(shape).neg()
    banded = torch.randn(shape, generator=generator(seed)).triu(150).tril(200)
    yield banded
    yield with_specials(banded, seed, 0.5 / max(shape)) if seed else banded


@pytest.mark.parametrize("name", CASES)
def test_it_has_the_bits_of_the_cpu(name):
    rows, depth, columns, dtype, result, is_transposed = CASES[name]
    shapes = (*rows, depth), (*rows[:-1], depth, columns)
    bias = with_specials(torch.randn(columns, generator=generator(2)), 2, 0.02).to(dtype)
    for number, factors in enumerate(zip(samples(shapes[0], 0), samples(shapes[1], 1), strict=True)):
        factors = [(item.mT.contiguous().mT if is_transposed else item).to(dtype) for item in factors]
        alpha, added, beta = (0.3, bias, -1.7) if number % 2 and len(rows) > 1 else (1.0, None, 1.0)
        affine = product.Affine(alpha, None if added is None else added.cuda(), beta)
        ours = product.fused(*(item.cuda() for item in factors), result, affine)
        same(ours, rounded_product(*factors, result, alpha, added, beta))


@pytest.mark.parametrize(("dropout", "last_key"), [(0.0, 1.0), (0.1, 1.0), (0.0, math.inf)])
def test_attention_that_is_large_enough_to_be_fused(dropout, last_key):
    results = []
    for device in ("cpu", "cuda"):
        with portable():
            torch.manual_seed(0)
            *inputs, upstream = torch.randn(4, 1, 2, 400, 64, device=device).bfloat16()
            inputs[1][0, 0, -1, 0] = last_key
            inputs = [item.requires_grad_() for item in inputs]
            mixed = torch.nn.functional.scaled_dot_product_attention(*inputs, dropout_p=dropout, is_causal=True)
            results.append(torch.stack([mixed, *torch.autograd.grad(mixed, inputs, upstream)]))
    assert product.is_fused(upstream.flatten(0, 1), upstream.flatten(0, 1).mT)
    same(*results)
