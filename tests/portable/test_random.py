"""Portable random numbers have the right distributions, and follow torch's seeds and states."""

import math

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from accuracy_kit import portable
from accuracy_kit.portable import attention
from oracles import bits
from samples import DEVICES

COUNT = 100_000
NORMAL = torch.distributions.Normal(0.0, 1.0)


def truncated(x):
    low, high = NORMAL.cdf(torch.tensor([-0.5, 1.5]).double())
    return (NORMAL.cdf(x - 0.5) - low) / (high - low)


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda: torch.rand(COUNT), lambda x: x),
        (lambda: torch.empty(COUNT).uniform_(-1, 3), lambda x: (x + 1) / 4),
        (lambda: torch.empty(COUNT).normal_(1, 2), lambda x: NORMAL.cdf((x - 1) / 2)),
        (lambda: torch.empty(COUNT).exponential_(2), lambda x: 1 - (-2 * x).exp()),
        (lambda: torch.nn.init.trunc_normal_(torch.empty(COUNT), 0.5, 1, 0, 2), truncated),
        (lambda: torch.randint(-(10**6), 10**6, [COUNT]), lambda x: x / 2e6 + 0.5),
        (lambda: torch.randperm(10 * COUNT)[:COUNT], lambda x: x / (10 * COUNT)),
    ],
)
def test_draws_pass_kolmogorov_s_test_and_are_uncorrelated(draw, distribution):
    torch.manual_seed(0)
    with portable():
        first, second = draw().double(), draw().double()
    gaps = distribution(first.sort().values) - torch.arange(COUNT) / COUNT
    assert gaps.abs().max() < 2 / math.sqrt(COUNT)
    correlations = torch.stack([first, second, first.roll(1)]).corrcoef() - torch.eye(3)
    assert correlations.abs().max() < 4 / math.sqrt(COUNT)


def test_choices_have_their_chances():
    torch.manual_seed(0)
    weights = torch.tensor([1.0, 0.0, 3.0, 6.0])
    with portable():
        picks = [weights.multinomial(COUNT, True), weights.expand(COUNT, 4).multinomial(2)[:, 0]]
        kept, heads = functional.dropout(torch.ones(COUNT), 0.25), torch.empty(COUNT).bernoulli_(0.3)
        coarse = torch.rand(COUNT, dtype=torch.bfloat16)
    for chosen in picks:
        torch.testing.assert_close(chosen.bincount() / COUNT, weights / 10, rtol=0.03, atol=0)
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    assert [kept.mean(), heads.mean()] == pytest.approx([1, 0.3], abs=0.01)
    assert coarse.max() < 1


@pytest.mark.parametrize("device", DEVICES)
def test_seeds_and_saved_states_decide_alone(device):
    with portable():
        torch.manual_seed(2**40 + 3)
        expected = [bits(torch.randn(6, 5)) for _ in range(3)]
        torch.manual_seed(3)
        assert bits(torch.randn(6, 5)) != expected[0]
        own = torch.Generator(device).manual_seed(2**40 + 3)
        assert bits(torch.empty(5, 6, device=device).T.normal_(generator=own)) == expected[0]
        state = own.get_state()
        for _ in range(2):
            assert [bits(torch.randn(6, 5, generator=own, device=device)) for _ in range(2)] == expected[1:]
            own.set_state(state)


@pytest.mark.parametrize("device", DEVICES)
def test_attention_drops_what_dropout_would_in_blocks_of_any_size_and_when_recomputed(device, monkeypatch):
    x = torch.randn(2, 3, 8, 4, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()

    def gradient(function):
        torch.manual_seed(0)
        with portable():
            return torch.autograd.grad(function(x).square().sum(), x)[0]

    def fused(x):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    expected = gradient(fused)
    spelled_out = gradient(lambda x: functional.dropout((x @ x.mT / 2).softmax(-1), 0.5) @ x)
    torch.testing.assert_close(expected, spelled_out, rtol=0, atol=1e-5 * expected.abs().max().item())
    monkeypatch.setitem(attention._SCORES, device, 1)
    assert bits(gradient(fused)) == bits(expected)
    assert bits(gradient(lambda x: checkpoint(fused, x, use_reentrant=False))) == bits(expected)
