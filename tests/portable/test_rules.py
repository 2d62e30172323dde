"""Every portable rule against float64, with infinities, NaNs and signed zeros, and across devices."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accuracy_kit import portable
from accuracy_kit.portable.rules import unchanged
from accuracy_kit.portable.rules.registry import RULES
from cases import CASES, POINTWISE, RANDOM, SHAPE, SMOOTH, inputs, run, run_on_each, scaled
from oracles import bits
from samples import DEVICES, spread_floats, with_specials

FUNCTIONS = "exp expm1 exp2 log log1p log2 log10 sqrt sin cos tanh sigmoid erf erfc silu"


def tolerance(name, tensors, expected):
    limits = torch.finfo(tensors[0].dtype)
    if name in POINTWISE:
        return {"rtol": 1.5 * limits.eps, "atol": limits.tiny}
    x, y, result = (tensor.double().nan_to_num(0, 0, 0).abs() for tensor in (*tensors, expected))
    # A backward starts from the rounded output, whose error the upstream gradient scales.
    bound = 2 * limits.eps * (y if name.endswith("softmax backward") else result).max()
    if name in ("matmul", "batched matmul", "linear"):
        # Each factor moves by at most 2^-20 of its row's or column's largest.
        bound += 2**-20 * SHAPE[0] * (x.max() * y.mean() + y.max() * x.mean())
    if name in SMOOTH:
        # Several roundings. A product's factors also move by 2^-20 of their row's largest, which is 8 eps in FP32.
        has_products = name.startswith(("product", "attention", "convolution", "recurrent"))
        bound = (4 * limits.eps + 2**-17 * has_products) * result.max()
    return {"rtol": 0, "atol": bound.item()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_float64(name, dtype):
    samples = [inputs(seed, dtype, special=seed % 2 and name not in SMOOTH) for seed in range(6)]
    for tensors, result in zip(samples, run_on_each(CASES[name], samples), strict=True):
        expected = CASES[name](*(tensor.double() for tensor in tensors))
        assert result.dtype == dtype
        torch.testing.assert_close(
            result.double(), expected.to(dtype).double(), equal_nan=True, **tolerance(name, tensors, expected)
        )
        if name in POINTWISE:
            assert result[expected == 0].signbit().equal(expected[expected == 0].signbit())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES | RANDOM)
def test_a_gpu_gives_the_same_bits(name, dtype):
    for seed in range(2):
        wide = [with_specials(spread_floats(SHAPE, seed + offset, -140, 60), seed).to(dtype) for offset in (0, 9)]
        samples = [inputs(seed, dtype, False), inputs(seed, dtype, True), wide]
        results = [run_on_each((CASES | RANDOM)[name], samples, device) for device in ("cpu", "cuda")]
        for here, there in zip(*results, strict=True):
            assert here.isnan().equal(there.isnan())
            assert bits(here[~here.isnan()]) == bits(there[~there.isnan()])


def test_no_rule_goes_untested():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            untested.discard(func)
            return func(*args, **kwargs or {})

    untested = {operator for operator in RULES if operator.namespace == "aten"}
    untested -= {*unchanged.OPERATORS, *unchanged.INTEGER_OPERATORS}
    untested.remove(torch.ops.aten._scaled_mm.default)  # it takes FP8, and test_tensor_core_runs.py has its oracle
    with portable(), Spy():
        for case in (CASES | RANDOM).values():
            case(*inputs(0, torch.float32, False))
    assert untested == set()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_functions_are_within_half_a_unit_over_the_whole_range(name, device):
    x = torch.cat(
        [spread_floats((50_000,), 0, -149, 126), torch.linspace(-110, 90, 50_000), torch.linspace(0.9, 1.1, 5000)]
    )
    result, expected = run(CASES[name], [x, x], device), CASES[name](x.double(), x)
    judged = expected.float().isfinite()
    assert bits(result[~judged]) == bits(expected.float()[~judged].nan_to_num(math.nan, math.inf, -math.inf))
    spacing = (expected.float().abs().nextafter(torch.tensor(math.inf)) - expected.float().abs()).double()
    assert ((result.double() - expected).abs() / spacing)[judged].max() < 0.502


@pytest.mark.parametrize("device", DEVICES)
def test_zero_sums_are_positive_and_nans_canonical(device):
    zeros, infinities = (torch.full((2, 2), -0.0, device=device), torch.tensor([[math.inf, -math.inf]], device=device))
    ones = torch.ones(2, 2, device=device)
    with portable():
        results = [
            zeros.sum(),
            zeros[:0].sum(),
            (zeros @ ones)[0, 0],
            infinities.sum(),
            (infinities @ ones)[0, 0],
            (-ones).log()[0, 0],
        ]
        narrowed = (infinities * 0).bfloat16()
    assert [bits(result) for result in results] == [0, 0, 0, 0x7FC00000, 0x7FC00000, 0x7FC00000]
    assert bits(narrowed) == [[0x7FC0, 0x7FC0]]


@pytest.mark.parametrize("device", DEVICES)
def test_ties_are_settled_by_position(device):
    x = torch.tensor([-0.0, 1.0, 0.0, 1.0, -1.0, 1.0] * 500, device=device)
    with portable():
        assert x.topk(3).indices.tolist() == [1, 3, 5]
        assert x[:5].topk(3, largest=False).indices.tolist() == [4, 0, 2]
        assert x[:1].scatter(0, torch.zeros(2999, dtype=torch.int64, device=device), x).tolist() == [-1.0]


@pytest.mark.parametrize("device", DEVICES)
def test_sums_at_indices_are_exact_in_any_order(device):
    terms = torch.tensor([2.0**30, 1.0, -(2.0**30), 2.0**-8] * 300 + [1e-30, math.inf], device=device)
    places = torch.tensor([0] * 1200 + [1, 2], device=device)
    for seed in range(3):
        order = torch.randperm(len(terms), generator=torch.Generator().manual_seed(seed)).to(device)
        with portable():
            zeros, index, source = terms.new_zeros(4), places[order], terms[order]
            sums = [zeros.index_add(0, index, source), zeros.scatter_add(0, index, source)]
            sums.append(zeros.index_put((index - 4,), source, accumulate=True))
        assert [bits(result) for result in sums] == [bits(torch.tensor([300 + 300 / 256, 1e-30, math.inf, 0]))] * 3


def test_the_scaler_acts_as_torch_s_does():
    x = inputs(0, torch.float32, False)[0]
    torch.testing.assert_close(run(scaled, [x]), scaled(x), rtol=0, atol=0)


@pytest.mark.parametrize("operation", [torch.add, torch.sub, torch.mul, torch.div])
def test_a_number_may_stand_on_the_left(operation):
    x = torch.tensor([3.0, -0.7])
    with portable():
        result = operation(2.0, x)
    assert torch.equal(result, operation(2.0, x.double()).float())
