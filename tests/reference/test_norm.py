"""The norm on real ranks, against exact fractions."""

import math
import random

import pytest
import torch

import oracles
from accuracy_kit.capture import norm_probe
from accuracy_kit.parallel.collectives import World
from accuracy_kit.parallel.grid import Grid
from accuracy_kit.parallel.norm import Held, exact_norm, model_norm, torch_norm
from ranks import on_ranks
from samples import spread_floats

AXES = ["tp", "gtp", "ep", "dp", "pp"]
CASES = range(60)


def random_model(seed, ranks):
    """Logical tensors, each with a grid and, for each axis, how it is spread along it."""
    source = random.Random(seed)
    grids = []
    for _ in ("dense", "expert"):
        sizes = dict.fromkeys(AXES, 1)
        for factor in {3: [3], 4: [2, 2], 6: [2, 3], 8: [2, 2, 2]}[ranks]:
            sizes[source.choice(AXES)] *= factor
        grids.append(Grid(**sizes))
    low = source.randint(-149, 60)
    high = source.choice([low, min(low + 30, 60), 58, 58, 126])
    tensors = []
    for index in range(source.randint(0, 5)):
        shape = (source.randint(0, 9), source.randint(1, 7))
        tensor = spread_floats(shape, 100 * seed + index, low, max(low, high))
        if seed % 20 == 19 and tensor.numel():
            tensor[0, 0] = source.choice([math.inf, math.nan])
        spreads = {axis: source.choice(["replicated", "one owner", 0, 1]) for axis in AXES}
        tensors.append(
            (tensor.to(source.choice([torch.float32, torch.float32, torch.bfloat16])), source.choice(grids), spreads)
        )
    return tensors


def held_by(rank, model):
    for index, (tensor, grid, spreads) in enumerate(model):
        coordinates = grid.coordinates(rank)
        for axis, spread in spreads.items():
            if spread == "one owner":  # as a pipeline stage owns a layer, or a rank an expert
                if coordinates[axis] != index % grid.sizes[axis]:
                    break
            elif spread != "replicated":
                tensor = tensor.tensor_split(grid.sizes[axis], spread)[coordinates[axis]]
        else:
            piece = Held(tensor, coordinates, frozenset(axis for axis in AXES if spreads[axis] == "replicated"))
            yield from [piece] * (1 + index % 2)  # a tied weight comes up twice


def _norms():
    world = World()
    norms = (
        model_norm(held_by(world.rank, random_model(seed, world.size)), world.everyone, torch.device("cpu"), exact_norm)
        for seed in CASES
    )
    return [(norm.value.item(), norm.elements) for norm in norms]


@pytest.mark.parametrize("ranks", [3, 4, 8])
def test_every_rank_gets_the_exact_norm_and_count(ranks):
    by_rank = on_ranks(ranks, _norms)
    for seed in CASES:
        elements = [value for tensor, _, _ in random_model(seed, ranks) for value in tensor.flatten().tolist()]
        expected = oracles.norm(elements)
        for value, count in (norms[seed] for norms in by_rank):
            assert oracles.same_float(value, expected), seed
            assert count == len(elements)


def in_float64(tensors, all_reduce):
    return all_reduce(sum((tensor * tensor).double().sum() for tensor in tensors)).float().double().sqrt().float()


def two_rounds(tensors, all_reduce):
    all_reduce(torch.ones(1))
    return exact_norm(tensors, all_reduce)


def rounding_between(blocks_of):
    def provider(tensors, all_reduce):
        blocks = [exact_norm([block], lambda partial: partial) for tensor in tensors for block in blocks_of(tensor)]
        return exact_norm(blocks if len(blocks) > len(tensors) else tensors, all_reduce)

    return provider


@pytest.mark.parametrize(
    ("provider", "failure"),
    [
        (exact_norm, None),
        (two_rounds, None),
        (torch_norm, "the exact norm is"),
        (in_float64, "just above a tie"),
        (rounding_between(lambda tensor: tensor.flatten().split(1 << 16)), "spread among zeros"),
        (rounding_between(torch.atleast_2d), "as a matrix"),
        (lambda tensors, all_reduce: exact_norm(tensors, lambda partial: partial), "over four ranks"),
        (lambda tensors, all_reduce: exact_norm(tensors[:1], all_reduce), "in five tensors"),
        (lambda tensors, all_reduce: exact_norm(tensors, all_reduce).item(), "not a 0-d float32 tensor"),
        (lambda tensors: None, "TypeError"),
    ],
)
def test_the_probe_judges_by_behaviour(provider, failure):
    found = norm_probe.failure_of(provider, torch.device("cpu"))
    assert found is None if failure is None else failure in found


def test_the_probe_does_not_depend_on_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert norm_probe.failure_of(exact_norm, torch.device("cpu")) is None
    finally:
        torch.set_default_dtype(torch.float32)


def test_grids_put_the_first_axis_fastest():
    grid = Grid(tp=2, gtp=2, dp=2)
    assert grid.coordinates(6) == {"tp": 0, "gtp": 1, "dp": 1}
    assert grid.groups("gtp") == [(0, 2), (1, 3), (4, 6), (5, 7)]
    assert grid.groups("tp", "dp") == [(0, 1, 4, 5), (2, 3, 6, 7)]
