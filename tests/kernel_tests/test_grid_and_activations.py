"""The compiled primitives of portable numerics have the bits of their references.

tests/portable holds those against fractions and float64.
"""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accuracy_kit_kernels import activations, grid
from oracles import bits
from samples import BACKENDS, seeds, spread_floats, strided, with_specials

pytestmark = pytest.mark.parametrize(("backend", "device"), BACKENDS[1:])
dtypes = st.sampled_from([torch.float32, torch.bfloat16])
shapes = st.sampled_from([(1, 1, 1), (2, 0, 3), (3, 7, 5), (2, 33, 300), (1, 3, 9001), (1, 9001, 3)])
exponents = st.sampled_from([(-2, 4), (-30, 7), (-149, -125), (-149, 126)])


@st.composite
def tensors(draw, shape=shapes, dtype=dtypes):
    seed = draw(seeds)
    values = spread_floats(draw(shape), seed, *draw(exponents))
    return with_specials(values, seed, draw(st.sampled_from([0, 0.0002, 0.1, 1]))).to(draw(dtype))


def like(tensor):
    return tensors(st.just(tensor.shape), st.just(tensor.dtype))


def same(function, backend, device, *arguments, arrange=torch.clone):
    moved = [arrange(argument.to(device)) if isinstance(argument, torch.Tensor) else argument for argument in arguments]
    results = function(*moved, backend=backend).cpu(), function(*arguments, backend="reference")
    if results[1].dtype == torch.float64:  # only `narrow` gives NaN its bits
        results = [result.nan_to_num(math.nan, math.inf, -math.inf) for result in results]
    assert bits(results[0]) == bits(results[1])


@given(tensors(), st.sampled_from([-1, 1]), st.sampled_from([torch.clone, strided, lambda x: x.mT.contiguous().mT]))
def test_scales_snaps_and_totals(backend, device, x, dim, arrange):
    same(grid.scales, backend, device, x, dim, arrange=arrange)
    same(grid.snap, backend, device, x, dim, 20, arrange=arrange)
    same(grid.snap, backend, device, x, dim, 20, 4 * grid.scales(x, dim, backend="reference"), arrange=arrange)
    same(grid.total, backend, device, x, dim, arrange=arrange)


@settings(max_examples=30)
@given(tensors(dtype=st.just(torch.float32)), dtypes, st.data())
def test_narrowing(backend, device, x, dtype, data):
    bias = data.draw(tensors(st.just((len(x), x.shape[2])), st.just(dtype)))
    same(grid.narrow, backend, device, x, dtype)
    for added in (None, 0.0, bias):
        same(grid.narrow, backend, device, x.double() * (1 + 2**-24), dtype, added)


@settings(max_examples=30)
@given(tensors(dtype=st.just(torch.float32)))
def test_accumulation(backend, device, terms):
    def accumulated(terms, backend):
        sums, peaks = torch.ones_like(terms[:, :1].sum(1), dtype=torch.int64), terms.new_full((len(terms),), 0.5)
        grid.accumulate(sums, peaks, terms, backend=backend)
        return torch.cat([sums.flatten(), peaks.view(torch.int64)])

    same(accumulated, backend, device, terms.double())


@given(tensors(), st.booleans(), st.data())
def test_activations(backend, device, x, log, data):
    gradient = data.draw(like(x))
    same(activations.softmax, backend, device, x, log)
    same(activations.softmax_backward, backend, device, gradient, x, log)
    same(activations.silu, backend, device, x)
    same(activations.silu_backward, backend, device, gradient, x)


def test_large_inputs_on_several_threads(backend, device, set_threads):
    set_threads(3)
    x = spread_floats((3, 700, 600), 0, -3, 2)
    for function, *arguments in [
        (grid.snap, 1, 20),
        (grid.total, 2),
        (activations.softmax, False),
        (activations.silu,),
    ]:
        same(function, backend, device, x, *arguments)
    same(grid.narrow, backend, device, x.double(), torch.float32, x[:, 0])


def test_operands_of_other_forms_are_not_misread(backend, device):
    ones = torch.ones(1, 2, 2, dtype=torch.float64, device=device)
    for bias in (torch.full((1, 2), 1.5, device=device), 1.5):
        assert grid.narrow(ones, torch.bfloat16, bias, backend=backend).tolist() == [[[2.5, 2.5]] * 2]
    values = torch.tensor([[1.3, 0.7]] * 2, device=device)
    for scale in (torch.ones(2, 1, device=device), ones[0, :1, :1]):
        assert grid.snap(values, 1, 3, scale, backend=backend).tolist() == [[1.25, 0.75]] * 2
