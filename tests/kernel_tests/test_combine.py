import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracles
from accuracy_kit_kernels.combine import DTYPES, combine, select_weights, spread
from oracles import bits
from samples import BACKENDS, generator, seeds, spread_floats, strided, with_specials

pytestmark = pytest.mark.parametrize(("backend", "device"), BACKENDS)


def routes(tokens, slots, seed):
    """Sources that name each row once, with about a third of the slots empty."""
    used = torch.rand(tokens, slots, generator=generator(seed)) > 0.3
    sources = torch.full((tokens, slots), -1)
    sources[used] = torch.randperm(int(used.sum()), generator=generator(seed))
    return sources, int(used.sum())


@given(seeds, st.integers(1, 32), st.integers(0, 2), st.sampled_from(DTYPES))
def test_matches_fractions_rounded_at_each_step(backend, device, seed, slots, bias_count, dtype):
    sources, count = routes(3, slots, seed)
    rows = spread_floats((count, 2), seed, -12, 12).to(dtype)
    biases = [spread_floats((3, 2), seed + 1 + index, -12, 12).to(dtype) for index in range(bias_count)]
    result = combine(rows.to(device), sources.to(device), [bias.to(device) for bias in biases], backend=backend)
    for token, column in [(0, 0), (1, 1), (2, 0)]:
        total = 0.0
        for row in [*(bias[token] for bias in biases), *(rows[index] for index in sources[token] if index >= 0)]:
            total = oracles.round_to(oracles.Fraction(total) + oracles.Fraction(row[column].item()))
        assert result[token, column].item() == oracles.round_to(total, 24 if dtype == torch.float32 else 8)


@given(seeds, st.integers(0, 9), st.sampled_from([1, 2, 8, 32]), st.sampled_from([0, 1, 37, 2100]), st.data())
def test_has_the_bits_of_the_reference(backend, device, seed, tokens, slots, width, data):
    dtype, arrange = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from([torch.clone, strided]))
    sources, count = routes(tokens, slots, seed)
    rows = with_specials(spread_floats((count, width), seed, -140, 3), seed, 0.05).to(dtype)
    bias = with_specials(spread_floats((tokens, width), seed + 1), seed + 1).to(dtype)
    weights = with_specials(spread_floats((count, slots), seed), seed)

    def results(place, backend):
        indices = place(sources)
        return (
            bits(combine(place(rows), indices, backend=backend)),
            bits(combine(place(rows), indices, [place(bias), place(bias.flip(0))], backend=backend)),
            bits(select_weights(place(weights), indices, backend=backend)),
            bits(spread(place(bias), indices, count, backend=backend)),
        )

    assert results(lambda tensor: arrange(tensor.to(device)), backend) == results(torch.clone, "reference")


def test_zeros_and_nans_are_canonical(backend, device):
    rows = torch.tensor([[-0.0, math.inf], [-0.0, -math.inf]], dtype=torch.bfloat16, device=device)
    sources = torch.tensor([[0, 1], [-1, -1]], device=device)
    assert bits(combine(rows, sources, backend=backend)) == [[0, 0x7FC0], [0, 0]]


def test_weights_are_selected_by_slot(backend, device):
    weights = torch.tensor([[11.0, 5.0, 6.0], [7.0, 22.0, 8.0]], device=device)
    holders = torch.tensor([[0, 1, -1]], device=device)
    assert select_weights(weights, holders, backend=backend).tolist() == [[11, 22, 0]]


def test_spread_is_the_backward_of_combine(backend, device, set_threads):
    set_threads(3)
    sources, count = routes(301, 4, 0)
    rows = torch.randn(count, 1500, generator=generator(0), requires_grad=True)
    upstream = torch.randn(301, 1500, generator=generator(1))
    (rows[sources] * (sources >= 0)[..., None]).sum(1).backward(upstream)
    assert spread(upstream.to(device), sources.to(device), count, backend=backend).cpu().equal(rows.grad)
    assert (
        combine(rows.to(device), sources.to(device), backend=backend)
        .cpu()
        .equal(combine(rows, sources, backend="reference"))
    )


def test_refuses_bad_arguments(backend, device):
    rows, sources = torch.ones(2, 3, device=device), torch.tensor([[0, 1]], device=device)
    with pytest.raises(ValueError, match="at most 2 biases"):
        combine(rows, sources, [rows[:1]] * 3, backend=backend)
    with pytest.raises(ValueError, match="must match the output"):
        combine(rows, sources, [rows], backend=backend)
    with pytest.raises(IndexError, match="row 2"):
        combine(rows.cpu(), sources.cpu() + 1)
