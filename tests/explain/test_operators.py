"""Real traces: why an operator was given other values, which parting has an effect, and where tensors differ."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from accuracy_kit import digest
from accuracy_kit.compare import extents
from accuracy_kit.explain.operators import first_parting, origin_of, parting_behind
from accuracy_kit.explain.traces import DIGITS
from accuracy_kit.explain.watcher import _Tracer
from accuracy_kit.reports.distances import of_where


def traced(compute):
    """Both sides' events, and their results' digests."""
    sides, results = [], []
    for is_run in (True, False):
        x = torch.arange(24.0).view(4, 6).sqrt()
        with _Tracer(1, None) as tracer:
            result = compute(x, is_run)
        sides.append(tracer._events)
        results.append(digest(result)[:DIGITS])
    return *sides, [results]


def shifted(x, is_run):
    y = x.exp()
    y = y[:, 1:] if is_run else y[:, :-1]
    return y.t().sin()


def misplaced(x, is_run):
    y = torch.zeros(2, 4, 6)
    y[int(is_run)].copy_(x)
    return y.sin()


def exchanged(x, is_run):
    a, b = x.exp(), x.cos()
    return (a if is_run else b).sin()


def past_torch(x, is_run):
    y = x.exp()
    y.numpy()[0] += is_run
    return y.sin()


@pytest.mark.parametrize(
    ("compute", "how", "operators"),
    [
        (shifted, "view", ["aten.slice.Tensor"] * 2),
        (lambda x, is_run: (x[0] if is_run else x).sin(), "view", ["aten.select.int", None]),
        (misplaced, "view", ["aten.select.int"] * 2),
        (exchanged, "operand", ["aten.exp.default", "aten.cos.default"]),
        (past_torch, "input", [None, None]),
    ],
)
def test_why_an_operator_was_given_other_values(compute, how, operators):
    ours, theirs, results = traced(compute)
    parting = parting_behind(ours, theirs, results)
    assert (parting.how, ours[parting.run].operator) == (how, "aten.sin.default")
    assert [found and found.operator for found in origin_of(ours, theirs, *parting[1:])[1:]] == operators


def test_only_what_a_collective_had_is_from_another_rank():
    def compute(x, is_run):
        dist.all_reduce(y := x.exp())
        y.numpy()[0] += is_run  # as another rank's share would
        return y.sin()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert parting_behind(*traced(compute)).how == "received"
    finally:
        dist.destroy_process_group()


def test_a_parting_that_comes_to_nothing_is_passed_over():
    def compute(x, is_run):
        (x.tanh() if is_run else x.erf()).sum()
        return (x.exp() * (2 + is_run)).sin()

    ours, theirs, results = traced(compute)
    assert ours[first_parting(ours, theirs).run].operator == "aten.tanh.default"
    parting = parting_behind(ours, theirs, results)
    assert (parting.how, ours[parting.run].operator, theirs[parting.reference].arguments) == (
        *("output", "aten.mul.Tensor", "2"),
    )


def test_a_value_that_the_other_side_has_by_chance_does_not_end_the_search():
    def compute(x, is_run):
        x.tanh() if is_run else x.erf()
        count = (x[:, 1:] if is_run else x).ne(0.5).sum()
        if is_run:
            x.gt(-1).sum()
        return count + 100

    ours, theirs, results = traced(compute)
    parting = parting_behind(ours, theirs, results)
    assert (parting.how, ours[parting.run].operator) == ("view", "aten.ne.Scalar")


@pytest.mark.parametrize(
    ("shape", "index", "expected"),
    [
        ((4, 7, 32), np.s_[[1, 3], 5:], [("sample", [(1, 1), (3, 3)]), ("position", [(5, 6)])]),
        ((7, 4, 32), np.s_[:, 2], [("sample", [(2, 2)])]),
        ((4, 3, 7, 8), np.s_[:, 1], [("head", [(1, 1)])]),
        ((4, 7, 3, 8), np.s_[:, :, 2], [("head", [(2, 2)])]),
        ((12, 7, 7), np.s_[1::3], [("slice", [(1, 1), (4, 4), (7, 7), (10, 10)]), ("head", [(1, 1)])]),
        ((28, 5), np.s_[14:21], [("row", [(14, 20)]), ("sample", [(2, 2)])]),
        ((9, 32), np.s_[:, 8:16], [("column", [(8, 15)])]),
        ((9,), np.s_[0], [("element", [(0, 0)])]),
        ((9, 32), np.s_[:], []),
        ((), (), []),
    ],
)
@pytest.mark.parametrize("rounding", [0, 1e-6])
def test_where_two_tensors_differ(shape, index, expected, rounding):
    theirs = np.array(np.random.default_rng(0).normal(size=shape))
    ours = np.array(theirs + rounding)
    ours[index] += 1
    found = extents.where(ours, theirs, extents.Batch.of([[], [4, 7]]))
    assert [(extent.name, extent.spans) for extent in found.extents] == expected
    assert (found.above is not None) == bool(rounding and expected)
    assert ("block 1 of 4" in " ".join(of_where(found))) == (expected == [("column", [(8, 15)])])


def test_equal_nans_do_not_differ_and_other_zeros_do():
    theirs, batch = np.array([np.nan, 0.0, 1.0]), extents.Batch()
    assert extents.where(theirs, theirs.copy(), batch) is None
    assert extents.where(np.array([np.nan, -0.0, 1.0]), theirs, batch).extents[0].spans == [(1, 1)]
    assert extents.where(np.array([np.nan, 0.0, np.nan]), theirs, batch).extents[0].spans == [(2, 2)]
