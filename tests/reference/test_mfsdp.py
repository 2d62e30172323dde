"""Flat buffers, their refresh, and collectives that disagree."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accuracy_kit.errors import CollectiveError
from accuracy_kit.parallel.collectives import World
from accuracy_kit.parallel.grid import Grid
from accuracy_kit.parallel.mfsdp import PLACEMENTS, FlatGroup, Layout, refresh
from ranks import on_ranks
from samples import generator

LAYOUT = Layout([(5, 3), (1, 4), (7, 1)], slices=4)
DTYPES = [torch.bfloat16, torch.float32]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5), st.integers(1, 8))
def test_slices_hold_every_row_once_and_split_none(shapes, slices):
    layout = Layout(shapes, slices)
    size = layout.size // slices
    spans = [range(size * index, size * (index + 1)) for index in range(slices)]
    used = []
    for index, (rows, width) in enumerate(shapes):
        assert [row for span in spans for row in layout.rows_within(index, span)] == list(range(rows))
        for span in spans:
            for row in layout.rows_within(index, span):
                elements = range(layout.offsets[index] + row * width, layout.offsets[index] + (row + 1) * width)
                assert set(elements) <= set(span)
                used += elements
    assert len(used) == len(set(used))


def weights(seed):
    return torch.randn(LAYOUT.size, generator=generator(seed))


def gradient(rank, micro_batch):
    return torch.randint(1000, (LAYOUT.size,), generator=generator(10 * rank + micro_batch))


def _exercise():
    labels = []
    world, results = World(labels.append), {}
    for sharding, dtype in itertools.product(PLACEMENTS, DTYPES):
        grid = Grid(inner=2, outer=2) if sharding.startswith("h") else Grid(inner=4, outer=1)
        group = FlatGroup(
            "g", LAYOUT, weights(0), dtype, sharding, world.group(grid, "outer"), world.group(grid, "inner")
        )
        span = slice(group.main_span.start, group.main_span.stop)
        group.main.copy_(weights(1)[span])
        labels.clear()
        refresh([group])
        results[sharding, dtype] = (
            group.compute is group.main,
            labels.count("refresh of g"),
            group.main_span,
            len(group.compute),
        )
        assert group.unshard().equal(weights(1).to(dtype))
        for micro_batch in range(3):
            group.accumulate(group.gradient_buffer(torch.int64).add_(gradient(world.rank, micro_batch)))
        assert group.take_gradient().equal(
            sum(itertools.starmap(gradient, itertools.product(range(4), range(3))))[span]
        )

    across, along = world.group(Grid(a=2, b=2), "a"), world.group(Grid(a=2, b=2), "b")
    mine = torch.full((3,), world.rank)
    for name, disagree in {
        "swapped data": lambda: across.gather(mine, "first" if world.rank % 2 else "second"),
        "deadlock": lambda: (across if world.rank in (0, 3) else along).gather(
            mine, "a" if world.rank in (0, 3) else "b"
        ),
        "sizes": lambda: world.everyone.gather(mine[: world.rank], "same"),
    }.items():
        with pytest.raises(CollectiveError) as caught:
            disagree()
        results[name] = str(caught.value)
    return results


@pytest.fixture(scope="module")
def by_rank():
    return on_ranks(4, _exercise)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sharding", "gathers", "main_slices", "compute_slices"),
    [
        ("none", 0, [0, 0, 0, 0], 1),
        ("zero1", 1, [0, 1, 2, 3], 1),
        ("zero2", 1, [0, 1, 2, 3], 1),
        ("zero3", 0, [0, 1, 2, 3], 4),
        ("hsdp", 0, [0, 1, 0, 1], 2),
        ("hfsdp", 1, [0, 2, 1, 3], 2),
    ],
)
def test_placements_and_the_kind_of_refresh(by_rank, dtype, sharding, gathers, main_slices, compute_slices):
    size = LAYOUT.size // len(set(main_slices))
    aliased = dtype == torch.float32 and not gathers
    for results, index in zip(by_rank, main_slices, strict=True):
        assert results[sharding, dtype] == (
            aliased,
            gathers,
            range(index * size, (index + 1) * size),
            LAYOUT.size // compute_slices,
        )


def test_disagreements_are_errors_on_every_rank(by_rank):
    for results in by_rank:
        assert "ranks [0, 2] are at 'second'; ranks [1, 3] are at 'first'" in results["swapped data"]
        assert "ranks [0, 3] are at 'a'; ranks [1, 2] are at 'b'" in results["deadlock"]
        assert "[0, 8, 16, 24] bytes" in results["sizes"]
