import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracles
from accuracy_kit_kernels.sum_squares import DTYPES, ELEMENTS, root, roots, rounded, sum_squares
from samples import BACKENDS, seeds, spread_floats, strided, with_specials

pytestmark = pytest.mark.parametrize(("backend", "device"), BACKENDS)
exponents = st.tuples(st.integers(-149, 70), st.integers(0, 220)).map(lambda e: (e[0], min(sum(e), 70)))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], 0.0),
        ([-0.0], 0.0),
        ([3, 4], 25),
        ([4096, 1], 16777216),
        ([4096, 1, 1, 1], 16777220),
        ([4096, 1, 2.0**-70], 16777218),
        ([2.0**-70], 2.0**-140),
        ([3e38], math.inf),
        ([1.5e19, 1.5e19], math.inf),
        ([math.inf, math.nan], math.nan),
    ],
)
def test_known_sums(backend, device, values, expected):
    total = sum_squares([torch.tensor(values, dtype=torch.float32, device=device)], backend=backend)
    assert oracles.same_float(rounded(total, backend=backend).item(), expected)


@given(seeds, st.integers(0, 300), exponents, st.sampled_from(DTYPES))
def test_matches_exact_fractions(backend, device, seed, size, exponents, dtype):
    values = spread_floats((size,), seed, *exponents).to(dtype)
    total = sum_squares([values.to(device)], backend=backend)
    assert oracles.same_float(root(total, backend=backend).item(), oracles.norm(values.tolist()))
    assert total[ELEMENTS] == size


@given(seeds, st.lists(st.integers(0, 9000), min_size=1, max_size=4), exponents, st.booleans(), st.data())
def test_accumulator_has_the_bits_of_the_reference(backend, device, seed, sizes, exponents, special, data):
    tensors = [spread_floats((size, 3), seed + size, *exponents) for size in sizes]
    tensors = [tensor.to(data.draw(st.sampled_from(DTYPES))) for tensor in tensors]
    tensors = [with_specials(tensor, seed, 0.001) if special else tensor for tensor in tensors]
    moved = [tensor.to(device) for tensor in tensors]
    expected = sum_squares(tensors, backend="reference").tolist()
    assert sum_squares(moved, backend=backend).tolist() == expected
    assert sum_squares([strided(tensor) for tensor in moved], backend=backend).tolist() == expected


def test_partial_sums_add_in_any_order(backend, device):
    values = spread_floats((5000,), 0, -30, 10).to(device)
    parts = [sum_squares([part], backend=backend) for part in values.flip(0).split(777)]
    assert root(sum(parts), backend=backend).item() == oracles.norm(values.tolist())


@pytest.mark.parametrize("threads", [1, 3])
def test_large_input_whose_scale_jumps(backend, device, threads, set_threads):
    set_threads(threads)
    scales = torch.tensor([1.0, 1e-12, 0.0, 1e15, 1e-21, 1.0]).repeat_interleave(400_001)
    values = spread_floats(scales.shape, 1, -2, 2) * scales
    values[::500_000] = 1e-20
    tensors = [values, values[::2], values[5:].bfloat16()]
    result = sum_squares([tensor.to(device) for tensor in tensors], backend=backend)
    assert result.tolist() == sum_squares(tensors, backend="reference").tolist()


def test_refuses_float64(backend, device):
    with pytest.raises(TypeError, match="float64"):
        sum_squares([torch.ones(2, dtype=torch.float64, device=device)], backend=backend)


def test_each_of_several_tensors_has_the_root_that_it_has_alone(backend, device):
    tensors = [spread_floats((size,), size, -70, high).to(device) for size, high in ((5, 0), (0, 0), (70_000, 40))]
    alone = [root(sum_squares([tensor.cpu()], backend="reference"), backend="reference") for tensor in tensors]
    assert roots(tensors, backend=backend).cpu().equal(torch.stack(alone))
