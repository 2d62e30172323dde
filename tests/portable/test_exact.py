"""The primitives under the rules, against exact fractions."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accuracy_kit.parallel.collectives import World
from accuracy_kit.portable import exact, random
from accuracy_kit_kernels import grid
from oracles import bits
from ranks import on_ranks
from samples import DEVICES, generator, seeds, spread_floats

DEPTHS = [1, 7, grid.PIECE, grid.PIECE + 1, 3 * grid.PIECE]


def on_grid(values, precision):
    step = Fraction(2) ** (math.frexp(max(map(abs, values)))[1] - precision)
    return [round(Fraction(value) / step) * step for value in values]


def hard_values(depth, seed):
    """Of one sign and near their maximum, so that the sums use every bit that they are allowed."""
    return (2 - torch.rand(depth, generator=generator(seed)) / 8) * 2.0 ** (seed % 200 - 120)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("depth", DEPTHS)
def test_products_and_sums_are_exact_on_their_grids(depth, device):
    for a, b in [
        (hard_values(depth, 1), hard_values(depth, 150)),
        (spread_floats((depth,), 2, -30, 0), spread_floats((depth,), 3, -30, 0)),
    ]:
        terms = zip(on_grid(a.tolist(), 20), on_grid(b.tolist(), 20), strict=True)
        assert exact.product(a[None].to(device), b[:, None].to(device)).item() == float(sum(x * y for x, y in terms))
        assert grid.total(a.to(device), 0).item() == float(sum(on_grid(a.tolist(), 40)))


@given(seeds, st.sampled_from(DEPTHS))
def test_neither_order_nor_neighbours_nor_zero_padding_matter(seed, depth):
    a, b = spread_floats((3, depth), seed, -20, 20), spread_floats((depth, 2), seed + 1, -20, 20)
    order = torch.randperm(depth + 5, generator=generator(seed))
    padded_a, padded_b = (torch.cat([a, torch.zeros(3, 5)], 1)[:, order], torch.cat([b, torch.zeros(5, 2)])[order])
    assert bits(exact.product(padded_a[:1], padded_b)) == bits(exact.product(a, b)[:1])
    assert bits(grid.total(padded_a, 1)) == bits(grid.total(a, 1))


@pytest.mark.parametrize("depth", DEPTHS[1:])
def test_infinities_pass_through_deep_sums(depth):
    rows = torch.ones(3, depth)
    rows[:, 0], rows[1, -1], rows[2, 0] = math.inf, -math.inf, 1
    for result in (exact.product(rows, torch.ones(depth, 1)), grid.total(rows, 1)):
        torch.testing.assert_close(result[:, 0], torch.tensor([math.inf, math.nan, depth]).double(), equal_nan=True)


def _split_products():
    everyone = World().everyone
    for depth in (3, 3 * 4000, 3 * (grid.PIECE + 1)):
        a, b = spread_floats((2, depth), 0, -9, 9), spread_floats((depth, 5), 1, -9, 9)
        mine = exact.product(a.chunk(3, 1)[everyone.index], b.chunk(3)[everyone.index], everyone, "test")
        assert bits(mine) == bits(exact.product(a, b))


def test_a_depth_cut_over_ranks_gives_the_same_bits():
    on_ranks(3, _split_products)


@pytest.mark.parametrize("device", DEVICES)
def test_fixed_point_rounds_each_term_and_tracks_the_peak(device):
    terms = torch.tensor([[[0.5, 1.5], [2.5, -(2.0**55)]], [[1, 2], [math.nan, 3]]], dtype=torch.float64) * 2.0**-40
    total, peaks = (
        torch.ones(2, 2, dtype=torch.int64, device=device),
        torch.zeros(2, dtype=torch.float64, device=device),
    )
    grid.accumulate(total, peaks, terms.to(device))
    assert total[0].tolist() == [1 + 0 + 2, 1 + 2 - 2**55]
    assert peaks.tolist() == [2.0**15, math.inf]


@pytest.mark.parametrize("device", DEVICES)
def test_random_numbers_follow_from_their_position(device):
    whole = random.uniform(1, "a", torch.arange(100_000))
    assert random.uniform(1, "a", torch.arange(500, 700, device=device)).cpu().equal(whole[500:700])
    assert not whole.equal(random.uniform(2, "a", torch.arange(100_000)))
    assert not whole.equal(random.uniform(1, "b", torch.arange(100_000)))
    assert (torch.histc(whole, 10, -1, 1) - 10_000).abs().max() < 400
