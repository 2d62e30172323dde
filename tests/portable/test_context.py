"""What `portable()` refuses, what users can add to it, and what a record then claims."""

import contextlib
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from accuracy_kit import Recorder, portable
from accuracy_kit.errors import PortabilityError
from accuracy_kit.portable.rules import variants
from accuracy_kit.portable.rules.registry import RULES
from accuracy_kit.readers.runs import open_record
from oracles import bits
from ranks import on_ranks
from samples import DEVICES, generator
from versions import needs_torch


@pytest.fixture
def _own_rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)
    variants.derive.cache_clear()


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: torch.fft.rfft(x), "aten._fft_r2c.default"),
        (lambda x: torch.linalg.qr(x), "aten.linalg_qr.default"),
        (lambda x: x.cfloat().reciprocal(), "aten.reciprocal.default on torch.complex64"),
        (lambda x: doubled(x), "tests.doubled.default"),
        (lambda x: x.lgamma_(), "aten.lgamma_.default"),
        (lambda x: torch._foreach_lgamma([x]), "aten.lgamma.default"),
        (lambda x: x.scatter_reduce(0, x.long(), x, "prod"), "scatter_reduce with 'prod' on floats"),
        (lambda x: x.double().exp(), "not torch.float64"),
    ],
)
def test_a_refusal_names_the_operator_and_the_line(call, named):
    with portable(), pytest.raises(PortabilityError) as refusal:
        call(torch.ones(3, 3))
    assert named in str(refusal.value)
    assert str(refusal.value).endswith(f"{__file__}:{call.__code__.co_firstlineno}: {inspect.getsource(call).strip()}")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.scaled_dot_product_attention(x, x, x, x.long()),
        lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=1.5),
        lambda x: functional.binary_cross_entropy(x / 2, x * 2),
        lambda x: functional.cross_entropy(x, x[0].long(), x.flatten()),
        lambda x: functional.layer_norm(x, [3], x[0, :1]),
        lambda x: functional.linear(x.bfloat16(), x.bfloat16(), x[0]),
        lambda x: torch.addmm(x, x[:1], x),
        lambda x: x[None].bmm(x.expand(2, 3, 3)),
        lambda x: functional.celu(x, 0.0),
        lambda x: x.scatter_add(0, x.long(), x.bfloat16()),
        lambda x: x.long().exp_(),
        lambda x: x.long().mean(),
        lambda x: x.normal_(0, -1),
        lambda x: x.byte().random_(1000),
    ],
)
def test_what_torch_refuses_stays_refused(call):
    for context in (contextlib.nullcontext, portable):
        with context(), pytest.raises(RuntimeError):
            call(torch.ones(3, 3))


def test_a_second_derivative_through_attention_is_refused_not_dropped():
    x = torch.ones(3, 3, requires_grad=True)
    with portable(), pytest.raises(PortabilityError, match="second derivative"):
        torch.autograd.grad(functional.scaled_dot_product_attention(x, x, x).sum(), x, create_graph=True)


def test_integers_stay_integers_and_an_output_decides_a_sum_s_dtype():
    whole = torch.full((2, 2), 2**20 + 1)
    with portable():
        results = [functional.linear(whole, whole, whole[0]), whole.addcmul(whole, whole)]
        total = torch.sum(torch.full((1000,), 100.0).half(), 0, out=torch.empty(()))
    assert [result[0, 0].item() for result in results] == [count * (2**20 + 1) ** 2 + 2**20 + 1 for count in (2, 1)]
    assert total.item() == 100_000


@pytest.mark.parametrize("device", DEVICES)
def test_a_refusal_in_the_backward_names_its_node(device):
    loss = torch.ones(3, device=device, requires_grad=True).lgamma().sum()
    with portable(), pytest.raises(PortabilityError, match=r"(?s)digamma.*LgammaBackward0.*: loss\.backward\(\)"):
        loss.backward()


@pytest.mark.usefixtures("_own_rules")
def test_users_register_rules():
    portable.rule(doubled)(doubled)
    portable.rule(torch.ops.aten.sinh)(lambda x: (x.exp() - (-x).exp()) / 2)
    portable.rule(torch.ops.aten.cosh.default)(lambda x: x.lgamma())
    x = torch.randn(500, generator=generator(0))
    with portable():
        assert bits(doubled(x)) == bits(x * 2)
        assert bits(x.sinh()) == bits(x.clone().sinh_()) == bits((x.exp() - (-x).exp()) / 2)
        with pytest.raises(PortabilityError, match="lgamma"):
            x.cosh()
    with pytest.raises(PortabilityError, match="is not an operator"):
        portable.rule(torch.sinh)


@pytest.mark.gpu
@pytest.mark.usefixtures("_own_rules")
def test_a_triton_kernel_needs_a_rule():
    import triton
    import triton.language as tl

    globals()["tl"] = tl

    @triton.jit
    def put_seven(pointer):
        tl.store(pointer, 7.0)

    x = torch.zeros(1, device="cuda")
    with portable(), pytest.raises(PortabilityError, match="put_seven"):
        put_seven[(1,)](x)
    portable.rule(doubled)(lambda x: put_seven[(1,)](x) and x.clone())
    with portable():
        assert doubled(x).item() == 7


@pytest.mark.parametrize("device", DEVICES)
def test_nesting_inference_and_compiling_change_no_bit_and_nothing_stays(device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu").to(device).eval()
    x = torch.randn(2, 5, 16).to(device)
    native = bits(layer(x))
    with portable():
        expected = bits(layer(x))
        for context in (portable, torch.no_grad, torch.inference_mode):
            with context():
                assert bits(layer(x)) == expected
        assert bits(torch.compile(layer)(x)) == expected
        assert nn.Linear(3, 4, device="meta")(torch.ones(2, 3, device="meta")).lgamma().shape == (2, 4)
    assert bits(layer(x)) == native != expected


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_has_one_policy(device):
    x = torch.ones(2, 2, device=device)
    with portable(), torch.autocast(device, torch.bfloat16):
        low = functional.linear(x, x)
        results = [low, low.softmax(0), low**2, low.sum(), functional.pad(low, [1, 1]), low.tanh()]
        results.append(functional.prelu(low, x[0]))
    assert [result.dtype == torch.float32 for result in results] == [False, True, True, True, False, False, False]


def use_collectives():
    mine = torch.full((3,), dist.get_rank() + 0.1)
    unfit = [mine.to_sparse(), mine.to(torch.float8_e4m3fn)]
    with portable():
        gathered, count = torch.empty(9), torch.ones(1, dtype=torch.int64)
        dist.all_gather_into_tensor(gathered, mine)
        dist.all_reduce(count)
        dist.barrier()
        for tensor in unfit:
            with pytest.raises(PortabilityError, match=r"the sum across ranks of .* has no portable rule"):
                dist.all_reduce(tensor)
        with pytest.raises(RuntimeError, match=r"needs 9 of them, not 3 of torch\.float32"):
            dist.reduce_scatter_tensor(mine, mine)
    dist.all_reduce(count)  # torch's own methods are back
    return gathered.tolist(), count.item()


@needs_torch("2.11")
def test_collectives_move_floats_add_integers_and_refuse_what_they_cannot_add_exactly():
    expected = torch.tensor([0.1, 1.1, 2.1]).repeat_interleave(3).tolist()
    assert on_ranks(3, use_collectives) == [(expected, 9)] * 3


@pytest.mark.parametrize("native_part", [None, "forward", "backward", "clip", "update"])
def test_a_record_claims_portable_numerics_only_if_all_training_had_them(native_part, tmp_path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Recorder(model, optimizer, out=tmp_path):
        for step in range(3):

            def part(name, step=step):
                return contextlib.nullcontext() if (name, step) == (native_part, 1) else portable()

            with part("forward"):
                loss = model(torch.ones(2))
            with part("backward"):
                loss.backward()
            with part("clip"):
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            with part("update"):
                optimizer.step()
    assert (open_record(tmp_path).metadata.environment["key"] == "portable") == (native_part is None)
