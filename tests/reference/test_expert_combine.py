"""Dispatch and combine across four real ranks, against a token-by-token oracle in fractions."""

import itertools
from fractions import Fraction

import pytest
import torch

import oracles
from accuracy_kit.parallel.collectives import ExpertMesh, World
from accuracy_kit.parallel.combine import Route, plan_routes, reduce_rows
from accuracy_kit.parallel.grid import expert_grid
from accuracy_kit.profile.settings import Parallel
from ranks import on_ranks
from samples import generator, spread_floats

RANKS, WIDTH = 4, 3
MODES = list(itertools.product([1, 2, 4], [True, False], [True, False]))  # nodes, expand, multiple reduction


def random_routes(seed, experts, top_k, tokens, reachable):
    source = generator(seed)
    choices = torch.stack([torch.randperm(reachable, generator=source)[:top_k] for _ in range(sum(tokens))])
    choices[torch.rand(choices.shape, generator=source) < 0.2] = -1
    choices[0] = -1
    return experts, choices, tokens


# The number of experts, all tokens' choices, and how many of the tokens each rank has.
ROUTES = {
    "top-4": random_routes(0, 8, 4, [5, 3, 0, 6], reachable=8),
    "top-32": random_routes(1, 40, 32, [2, 1, 1, 2], reachable=40),
    "an idle rank": random_routes(2, 8, 3, [4, 4, 4, 4], reachable=6),
    "no experts at all": (8, torch.full((4, 2), -1), [1, 1, 1, 1]),
    "within a rank, within a node, across nodes": (
        8,
        torch.tensor([[0, 1], [0, 2], [4, 6], [1, 7], [6, 4]]),
        [4, 0, 0, 1],
    ),
    "levels": (8, torch.tensor([[0, 1, 2, 4]]), [1, 0, 0, 0]),
}


def values(name, purpose):
    """A row for each (token, slot)."""
    choices = ROUTES[name][1]
    if name == "levels":
        return torch.tensor([256.0, 1, 1, 1]).view(1, 4, 1).repeat(1, 1, WIDTH).bfloat16()
    return spread_floats((*choices.shape, WIDTH), purpose, -6, 6).bfloat16()


def biases_of(name):
    return [] if name == "levels" else [values(name, purpose)[:, 0] for purpose in (8, 9)]


def _exchange():
    world, results = World(), {}
    for (nodes, expand, multiple), (name, (experts, choices, counts)) in itertools.product(MODES, ROUTES.items()):
        mesh = ExpertMesh(world, expert_grid(Parallel(ranks=RANKS, ep=RANKS, nodes=nodes)))
        mine = torch.arange(len(choices)).split(counts)[world.rank]
        plan = plan_routes(choices[mine], mesh, experts, expand, multiple, name)
        legs = [plan.stages] if expand else [plan.stages, [plan.expansion]]
        routes = [Route(stages, mesh, reduce_rows, torch.device("cpu"), name) for stages in legs]
        here = (torch.from_numpy(plan.tokens), torch.from_numpy(plan.slots))
        assert (choices[here] // (experts // RANKS) == world.rank).all()

        tokens = values(name, 1)[mine, 0].requires_grad_()
        scores = values(name, 2)[mine, :, 0].float().requires_grad_()
        rows, weights = tokens, scores
        for route in routes:
            rows, weights = route.dispatch(rows, weights)
        assert rows.equal(values(name, 1)[here[0], 0])
        assert weights.equal(values(name, 2)[here[0], :, 0].float())
        # Receiver-local gradients: a round trip of duplicated weights would hide a wrong row.
        local = torch.full(weights.shape, 1000.0 + world.rank)
        local[torch.arange(len(local)), here[1]] = values(name, 4)[here][:, 0].float()
        torch.autograd.backward([rows, weights], [values(name, 3)[here], local])

        outputs = values(name, 5)[here].requires_grad_()
        biases = [bias[mine].requires_grad_() for bias in biases_of(name)]
        combined = routes[0].combine(outputs if expand else routes[1].combine(outputs), biases)
        combined.backward(values(name, 6)[mine, 0])
        assert outputs.grad.equal(values(name, 6)[here[0], 0])
        assert all(bias.grad.equal(values(name, 6)[mine, 0]) for bias in biases)
        results[nodes, expand, multiple, name] = (combined.detach(), tokens.grad, scores.grad)
    return results


@pytest.fixture(scope="module")
def results():
    by_rank = on_ranks(RANKS, _exchange)
    return {
        key: [torch.cat(parts) for parts in zip(*(rank[key] for rank in by_rank), strict=True)] for key in by_rank[0]
    }


def reduce(terms):
    total = 0.0
    for term in terms:
        total = oracles.round_to(Fraction(total) + Fraction(term))
    return oracles.round_to(total, 8)


def expected(name, rows, biases, nodes, expand, multiple):
    experts, choices, _ = ROUTES[name]
    per_rank = experts // RANKS
    levels = [per_rank] * (multiple or not expand) + [experts // nodes] * (multiple and nodes > 1)
    result = torch.zeros(len(choices), WIDTH)
    for token, column in itertools.product(range(len(choices)), range(WIDTH)):
        # (master slot, expert, value), in ascending order of master slot
        parts = [
            (slot, expert, rows[token, slot, column].item())
            for slot, expert in enumerate(choices[token].tolist())
            if expert >= 0
        ]
        for size in levels:
            groups = [[part for part in parts if part[1] // size == key] for key in {part[1] // size for part in parts}]
            parts = sorted((*group[-1][:2], reduce(part[2] for part in group)) for group in groups)
        result[token, column] = reduce([*(bias[token, column].item() for bias in biases), *(part[2] for part in parts)])
    return result.bfloat16()


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: "nodes={} expand={} multiple={}".format(*mode))
def test_forward_and_backward(results, mode, name):
    combined, token_gradients, score_gradients = results[*mode, name]
    assert oracles.bits(combined) == oracles.bits(expected(name, values(name, 5), biases_of(name), *mode))
    assert oracles.bits(token_gradients) == oracles.bits(expected(name, values(name, 3), [], *mode))
    assert score_gradients.equal(values(name, 4)[..., 0].float() * (ROUTES[name][1] >= 0))


def test_one_two_and_three_levels_of_rounding(results):
    modes = [(2, True, False), (2, False, False), (2, True, True)]
    assert [results[*mode, "levels"][0][0, 0].item() for mode in modes] == [260, 258, 256]
