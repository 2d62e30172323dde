"""Every portable rule against float64, with infinities, NaNs and signed zeros, and across devices."""

import math

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from accuracy_kit import portable
from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable.rules import RULES, unchanged
from oracles import bits
from samples import DEVICES, generator, spread_floats, with_specials

aten = torch.ops.aten
SHAPE = (12, 12)


def targets(x):
    return torch.tensor([3, -100, 0, 11, 5, 5, 7, 1, -100, 2, 9, 4], device=x.device)


def index(x):
    return torch.tensor([[4, 0, 7]] * 12, device=x.device)


def gradient_of(function):
    def differentiate(x, upstream):
        x = x.detach().requires_grad_()
        result = function(x)
        return torch.autograd.grad(result, x, upstream[(0,) * (upstream.ndim - result.ndim)])[0]

    return differentiate


# Each result is good to a few units in its own last place.
POINTWISE = {
    "add": lambda x, y: x + y,
    "add scalar": lambda x, y: aten.add.Scalar(x, 0.5),
    "subtract": lambda x, y: x - y,
    "subtract scalar": lambda x, y: aten.sub.Scalar(x, 0.5),
    "subtract from": lambda x, y: 0.5 - x,
    "subtract from tensor": lambda x, y: torch.rsub(x, y),
    "multiply": lambda x, y: x * y,
    "multiply by scalar": lambda x, y: aten.mul.Scalar(x, 0.3),
    "divide": lambda x, y: x / y,
    "divide by scalar": lambda x, y: aten.div.Scalar(x, 0.3),
    "add in place": lambda x, y: x.clone().add_(y),
    "subtract in place": lambda x, y: x.clone().sub_(0.5),
    "multiply in place": lambda x, y: x.clone().mul_(0.3),
    "divide in place": lambda x, y: x.clone().div_(3),
    "cast": lambda x, y: x.double().to(x.dtype),
    "copy": lambda x, y: torch.empty_like(x).copy_(y.double()),
    "exp": lambda x, y: x.exp(),
    "log": lambda x, y: x.log(),
    "sqrt": lambda x, y: x.sqrt(),
    "sqrt in place": lambda x, y: x.clone().sqrt_(),
    "rsqrt": lambda x, y: x.rsqrt(),
    "silu": lambda x, y: functional.silu(x),
    "softmax": lambda x, y: x.softmax(1),
    "softmax down": lambda x, y: x.softmax(0),
    "negative log likelihood": lambda x, y: functional.nll_loss(x, targets(x), reduction="none"),
    "scatter": lambda x, y: x.scatter(1, index(x), y),
    "scatter in place": lambda x, y: x.clone().scatter_(1, index(x), y),
    "ranges": lambda x, y: torch.cat([torch.arange(3), torch.arange(2, 5), torch.arange(9.0, 0, -4)]).to(x),
}
# Terms may cancel, so these are good to a few units in the last place of the largest result.
CANCELLING = {
    "add with alpha": lambda x, y: torch.add(x, y, alpha=0.3),
    "subtract with alpha": lambda x, y: x.clone().sub_(y, alpha=0.3),
    "matmul": lambda x, y: x @ y,
    "batched matmul": lambda x, y: x.view(3, 4, 12) @ y.view(3, 12, 4),
    "linear": lambda x, y: functional.linear(x, y, y[0]),
    "sum": lambda x, y: x.sum(),
    "sums": lambda x, y: x.view(3, 4, 12).sum((0, 1), keepdim=True),
    "mean": lambda x, y: x.mean(),
    "means": lambda x, y: x.mean(-1),
    "log softmax": lambda x, y: x.log_softmax(1),
    "cross entropy": lambda x, y: functional.cross_entropy(x, targets(x)),
    "top k": lambda x, y: x.topk(3).values + 0.0,
    "silu backward": gradient_of(functional.silu),
    "softmax backward": gradient_of(lambda x: x.softmax(1)),
    "log softmax backward": gradient_of(lambda x: x.log_softmax(1)),
    "cross entropy backward": gradient_of(lambda x: functional.cross_entropy(x, targets(x))),
}
CASES = POINTWISE | CANCELLING


def inputs(seed, dtype, special):
    pair = [torch.randn(SHAPE, generator=generator(seed + offset)) * 3 for offset in (0, 1000)]
    if special:
        pair = [with_specials(tensor, seed + offset, 0.04) for offset, tensor in enumerate(pair)]
        # Beside huge values others round to zero, and zero times infinity is NaN.
        pair = [
            torch.where(tensor.isfinite() & ((tensor.abs() > 1e30) | (tensor.abs() < 1e-30)), tensor * 0, tensor)
            for tensor in pair
        ]
    return [tensor.to(dtype) for tensor in pair]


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
    return {"rtol": 0, "atol": bound.item()}


def run(name, tensors, device="cpu"):
    moved = [tensor.to(device) for tensor in tensors]
    with portable():
        result = CASES[name](*moved)
    return result.cpu()


@pytest.mark.parametrize("special", [False, True], ids=["ordinary", "special"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_float64(name, dtype, special):
    for seed in range(4):
        tensors = inputs(seed, dtype, special)
        result, expected = run(name, tensors), CASES[name](*(tensor.double() for tensor in tensors))
        assert result.dtype == dtype
        torch.testing.assert_close(
            result.double(), expected.to(dtype).double(), equal_nan=True, **tolerance(name, tensors, expected)
        )
        if name in POINTWISE:
            assert result[expected == 0].signbit().equal(expected[expected == 0].signbit())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_same_bits(name, dtype):
    for seed in range(4):
        wide = [with_specials(spread_floats(SHAPE, seed + offset, -140, 60), seed).to(dtype) for offset in (0, 9)]
        for tensors in (inputs(seed, dtype, False), inputs(seed, dtype, True), wide):
            here, there = run(name, tensors), run(name, tensors, "cuda")
            assert here.isnan().equal(there.isnan())
            assert bits(here[~here.isnan()]) == bits(there[~there.isnan()])


def test_no_rule_goes_untested():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            untested.discard(func)
            return func(*args, **kwargs or {})

    untested = {operator for operator in RULES if RULES[operator] is not operator}
    assert untested.isdisjoint(unchanged.OPERATORS)
    with Spy():
        for case in CASES.values():
            case(*inputs(0, torch.float32, False))
    assert untested == set()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "silu"])
def test_functions_are_within_half_a_unit_over_the_whole_range(name, device):
    x = torch.cat(
        [spread_floats((50_000,), 0, -149, 126), torch.linspace(-110, 90, 50_000), torch.linspace(0.9, 1.1, 5000)]
    )
    result, expected = run(name, [x, x], device), CASES[name](x.double(), x)
    judged = expected.float().isfinite()
    assert bits(result[~judged]) == bits(expected.float()[~judged].nan_to_num(math.nan, math.inf, -math.inf))
    spacing = (expected.float().abs().nextafter(torch.tensor(math.inf)) - expected.float().abs()).double()
    assert ((result.double() - expected).abs() / spacing)[judged].max() < 0.501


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


def test_an_operator_without_a_rule_is_named():
    x = torch.ones(3)
    with portable(), pytest.raises(PortabilityError, match=r"aten\.lgamma"):
        x.lgamma()
    with portable(), pytest.raises(PortabilityError, match="float64"):
        x.double().exp()
