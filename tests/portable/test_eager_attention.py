"""Under tensor-core numerics, attention that a model spells out does not feel the padding on its left."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from accuracy_kit import portable
from accuracy_kit_kernels import tensor_core

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HALF, LENGTH, PADDINGS = torch.float16, 70, (0, 5, 27)
WAYS = {
    "a cast": lambda scores, values: scores.softmax(-1, torch.float32).to(HALF) @ values,
    "a sink": lambda scores, values: F.pad(scores, (0, 1)).softmax(-1)[..., :-1] @ values,
    "a mask of heads": lambda scores, values: (scores.softmax(-1) * 0.75).masked_fill(scores < -99, 0) @ values,
    "an einsum": lambda scores, values: torch.einsum("bqk,bkd->bqd", scores.softmax(-1), values),
    "matrices": lambda scores, values: torch.stack([one.softmax(-1) @ values[at] for at, one in enumerate(scores)]),
}


def problem(device, hidden=-math.inf):
    generator = torch.Generator().manual_seed(0)
    scores, values = (torch.randn(len(PADDINGS), LENGTH, width, generator=generator) for width in (LENGTH, 256))
    is_padding = torch.arange(LENGTH) < torch.tensor(PADDINGS)[:, None, None]
    return (3 * scores).masked_fill(is_padding, hidden).to(device, HALF), values.to(device, HALF)


def without_padding(attend, scores, values):
    parts = [attend(scores[[at], :, start:], values[[at], start:]) for at, start in enumerate(PADDINGS)]
    return torch.cat(parts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("hidden", [-math.inf, -10_000])
@pytest.mark.parametrize("way", WAYS)
def test_padding_changes_no_bit(way, hidden, device):
    scores, values = problem(device, hidden)
    with portable("tensor-core"):
        padded, alone = WAYS[way](scores, values), without_padding(WAYS[way], scores, values)
    assert torch.equal(padded, alone)
    assert torch.allclose(padded, WAYS[way](scores, values), atol=0.01)


def test_each_row_of_a_sliding_window_begins_at_its_own_key():
    scores, values = (item[0] for item in problem("cpu"))
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).tril(-1), -math.inf)
    with portable("tensor-core"):
        whole = scores.softmax(-1) @ values
        assert torch.equal(whole, torch.cat([scores[[at], at:].softmax(-1) @ values[at:] for at in range(LENGTH)]))


def test_other_products_and_the_backward_pass_count_from_the_start():
    scores, values = problem("cpu")
    pull = values.flip(0)
    with portable("tensor-core"):
        weights = scores.softmax(-1)
        result = checkpoint(WAYS["an einsum"], scores, values.requires_grad_(), use_reentrant=False)
        (gradient,) = torch.autograd.grad(result, values, pull)
        plain = torch.empty_like(weights).copy_(weights) @ values
    assert torch.equal(plain, tensor_core.accumulate(weights, values.detach()).half())
    assert torch.equal(gradient, tensor_core.accumulate(weights.mT, pull).half())
    assert not torch.equal(plain, result)
