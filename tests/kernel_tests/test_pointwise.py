"""A compiled formula gives the reference's bits, for every way of reaching an operand."""

import math

import pytest
import torch

from accuracy_kit_kernels import pointwise, splitmix
from accuracy_kit_kernels.pointwise import elementary
from accuracy_kit_kernels.pointwise.tracing import single, to_float, where
from oracles import bits
from samples import BACKENDS, random_bits, spread_floats, strided, with_specials

FUNCTIONS = ("expm1", "log1p", "sqrt", "tanh", "cos", "erf")


def every_step(x):
    return *(getattr(elementary, name)(x) for name in FUNCTIONS), single(x * 0.1), -x, x >= 1.0


def mixed(x, other, flag, number, state):
    return where(flag, x * other + number, to_float(elementary.scrambled(state) & 0xFFFF))


def swapped(first, second, number):
    return second / number, first


@pytest.mark.parametrize(("backend", "device"), BACKENDS[1:])
def test_every_kind_of_step_gives_the_reference_s_bits(backend, device):
    x = torch.cat([random_bits([20_000], torch.float32, 0), with_specials(spread_floats([20_000], 0, -20, 5), 0)])
    dtypes = [torch.float64] * (len(FUNCTIONS) + 2) + [torch.bool]
    expected = pointwise.compute_all(every_step, [x], dtypes, backend="reference")
    results = pointwise.compute_all(every_step, [x.to(device)], dtypes, backend=backend)
    assert [bits(item.nan_to_num(7)) for item in results] == [bits(item.nan_to_num(7)) for item in expected]


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("shape", [(), (131,), (3, 1, 1), (5, 1), (3, 1, 131), (2, 1, 5, 131), (2, 3, 5, 131)])
def test_operands_broadcast_as_in_torch(shape, backend, device):
    x, other = spread_floats((2, 3, 5, 131), 0, -5, 5).bfloat16(), spread_floats(shape, 1, -5, 5)
    flag, noise = x > 0, splitmix.outputs(9, torch.arange(x.numel())).view(x.shape) & 0xFFFF
    expected = torch.where(flag, x.double() * other.double() + 0.1, noise).float()
    counter = pointwise.Counter(splitmix.signed(9 + splitmix.INCREMENT), splitmix.signed(splitmix.INCREMENT))
    operands = [strided(x.to(device)), other.to(device), flag.to(device), 0.1, counter]
    assert bits(pointwise.compute(mixed, operands, torch.float32, backend=backend)) == bits(expected)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_an_update_reads_all_before_it_writes_on_any_number_of_threads(backend, device, set_threads):
    set_threads(3)
    first, second = (with_specials(spread_floats([300_001], seed), seed) for seed in (0, 1))
    targets = [first.to(device, copy=True), second.to(device, torch.bfloat16)]
    pointwise.update(swapped, targets, [3.0], backend=backend)
    expected = [(second.bfloat16().double() / 3).float(), first.bfloat16()]
    for target, wanted in zip(targets, expected, strict=True):
        assert bits(target) == bits(wanted.masked_fill(wanted.isnan(), math.nan))
