"""The experiment "operators": healthy kernels pass, and kernels that are made wrong are named."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accuracy_kit import patching
from accuracy_kit.audit.operators import Operators, calls
from accuracy_kit.audit.tracer import Observer, Tracer
from accuracy_kit.capture.engine import Engine
from healthy_layers import OPTIMIZERS, step_of

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def audited(tmp_path):
    def run(step):
        tracer = Tracer()
        tracer.observers.append(operators := Operators(tracer, tmp_path))
        tracer.observers.append(counter := Observer())
        run.passes = []
        counter.before_backward = run.passes.append
        tracer.patch()
        try:
            with patching.replaced(torch.autograd.Variable, "_execution_engine", Engine(tracer.backward)), tracer:
                run.result = step()
        finally:
            tracer.end()
        assert tracer.failure is None
        return operators.outcome()

    torch.manual_seed(0)
    return run


@contextmanager
def replaced(name, kernel, device="cpu", key=None):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, key or device.upper())
        yield


def only_fault(outcome):
    (fault,) = outcome.faults
    assert (outcome.result, fault.code) == ("failed", "operator-wrong")
    return fault.message


def product(a, b):
    return torch.mm(a, b, out=a.new_empty(0))


@pytest.mark.parametrize(
    "precision",
    ["float32", "bfloat16", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("float16", "autocast"))],
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_healthy_steps_pass_and_keep_their_bits(audited, name, precision):
    outcome = audited(step_of(name, precision))
    assert (outcome.result, outcome.faults, outcome.notes) == ("passed", [], [])
    assert len(audited.passes) == 1  # the other experiments must not take ours for the training's
    assert outcome.sensitivity < (1e-3 if precision == "float32" else 0.04)
    torch.testing.assert_close(audited.result, step_of(name, precision)(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_healthy_steps_pass_on_a_gpu(audited, name, precision):
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        outcome = audited(step_of(name, precision.replace("tf32", "float32"), "cuda", (8, 511, 256)))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (outcome.result, outcome.faults) == ("passed", [])
    assert not [note for note in outcome.notes if "no reference" in note and "_thnn" not in note]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_attention_kernel_is_judged(audited, backend):
    q, k, v = torch.randn(3, 2, 12, 1000, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        outcome = audited(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True).backward(v.detach()))
    assert (outcome.result, outcome.notes) == ("passed", [])


@pytest.mark.parametrize("device", DEVICES)
def test_products_in_fp8_and_in_groups_are_judged(audited, device):
    a, b = torch.randn(64, 128, device=device).bfloat16(), torch.randn(4, 32, 128, device=device).bfloat16().mT
    scale, ends = torch.tensor(0.3, device=device), torch.tensor([16, 32, 48, 56], dtype=torch.int32, device=device)

    def step():
        torch._scaled_mm(a.to(torch.float8_e4m3fn), b[0].to(torch.float8_e4m3fn), scale, scale, out_dtype=a.dtype)
        if device == "cuda" or torch.__version__ >= "2.9":
            torch._grouped_mm(a, b, ends)

    outcome = audited(step)
    assert (outcome.result, outcome.notes) == ("passed", [])


@pytest.mark.parametrize("device", DEVICES)
def test_a_backward_kernel_that_is_wrong_in_every_dtype_is_named_once(audited, device):
    def wrong(upstream, x, approximate="none"):
        return 1.01 * aten.gelu_backward.grad_input(upstream, x, approximate=approximate, grad_input=x.new_empty(0))

    model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).to(device)
    with replaced("gelu_backward", wrong, device):
        message = only_fault(audited(lambda: model(torch.randn(4, 8, device=device)).sum().backward()))
    assert message.startswith("aten.gelu_backward.default on float32 [4, 8]")
    assert "in the backward pass of GELU" in message
    assert "by about 1%" in message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_tail_is_found_in_the_last_piece(audited, dtype, monkeypatch):
    def wrong(a, b):
        result = product(a, b)
        result[-1] *= 1.01 if dtype == torch.float32 else 1.2
        return result

    monkeypatch.setattr(calls, "_PIECE", 4096)
    a, b = torch.randn(1001, 32, dtype=dtype), torch.randn(32, 16, dtype=dtype)
    healthy = audited(lambda: (a @ b).repeat(2, 1, 1).log_softmax(-1).add_(b[0]))
    assert (healthy.result, healthy.notes) == ("passed", [])
    with replaced("mm", wrong):
        assert "of the 16,016 elements of its result, by" in (message := only_fault(audited(lambda: a @ b)))
    assert "element 16,0" in message


def test_a_large_loss_and_its_update_are_judged_in_pieces(audited, monkeypatch):
    monkeypatch.setattr(calls, "_PIECE", 256)
    outcome = audited(step_of("language", "float32"))
    assert (outcome.result, outcome.notes) == ("passed", [])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [2.0**8, 2.0**40])
def test_loss_scaling_passes_with_and_without_an_overflow(audited, device, scale):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4)).to(device)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(device, scale)

    def step():
        with torch.autocast(device, torch.float16):
            loss = model(torch.randn(32, 16, device=device)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    outcome = audited(step)
    assert (outcome.result, outcome.faults, outcome.notes) == ("passed", [], [])


def test_what_is_written_through_out_is_judged(audited):
    a, b, out = torch.randn(4, 4), torch.randn(4, 4), torch.empty(0)
    assert audited(lambda: (torch.mm(a, b, out=out), torch.add(a, out, out=a))).notes == []
    with replaced("mm.out", lambda a, b, out: out.copy_(torch.bmm(a[None], b[None])[0] * 1.01)):
        assert "elements of its out" in only_fault(audited(lambda: torch.mm(a, b, out=out)))


def test_an_update_that_skips_one_layout_is_named(audited):
    def wrong(self, one, other, value=1):
        return torch.addcdiv(self, one, other, value=value, out=self) if self.is_contiguous() else self

    weights = [nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(6, 4).T)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    with replaced("addcdiv_", wrong):
        message = only_fault(audited(torch.optim.Adam(weights).step))
    assert message.startswith("aten.addcdiv_.default on float32 [4, 6] with strides [1, 4]")


def test_a_foreach_kernel_that_forgets_its_last_tensor_is_named(audited):
    def wrong(tensors, scalar):
        for tensor in tensors[:-1]:
            tensor.mul_(scalar)

    with replaced("_foreach_mul_.Scalar", wrong):
        assert "its self 2" in only_fault(audited(lambda: torch._foreach_mul_(list(torch.randn(3, 5)), 0.99)))


def test_indices_are_exact_but_for_ties(audited):
    def last_of_equals(x, k, dim=-1, largest=True, sorted=True):
        values, indices = x.flip(dim).sort(dim=dim, descending=True, stable=True)
        return values[..., :k].clone(), x.shape[dim] - 1 - indices[..., :k]

    x = torch.randint(3, (50, 8)).float()
    with replaced("topk", last_of_equals):
        assert audited(lambda: x.topk(2)).result == "passed"
    with replaced("topk", lambda *args: (last_of_equals(*args)[0], last_of_equals(*args)[1].roll(1, 0))):
        assert "its result 1" in only_fault(audited(lambda: x.topk(2)))


def test_a_sum_in_bf16_is_a_note_until_it_stalls(audited):
    def added(rows):
        places = torch.zeros(len(rows), dtype=torch.long)
        return audited(lambda: aten.embedding_dense_backward(rows.bfloat16(), places, 2, -1, False))

    assert "aten.embedding_dense_backward" in only_fault(added(torch.rand(4000, 64)))
    slight = added(torch.randn(400, 64))
    assert slight.result == "passed"
    assert "keeps its sums in low precision" in slight.notes[0]


def test_dropout_is_held_against_its_mask_and_its_rate(audited):
    def dropout(rate, scale):
        def kernel(x, p, train):
            mask = torch.rand_like(x) > rate
            return x * mask * scale, mask

        with replaced("native_dropout", kernel):
            return audited(lambda: aten.native_dropout(torch.randn(10000), 0.2, True))

    assert dropout(0.2, 1.25).result == "passed"
    assert "leaving out 1 with random numbers" in dropout(0.2, 1.25).reason
    assert "by about 20%" in only_fault(dropout(0.2, 1))
    assert "should keep 80.0%" in only_fault(dropout(0.3, 1.25))


def test_a_kernel_with_no_decomposition_is_held_against_the_slope_of_its_forward(audited):
    def wrong(upstream, x, weight, *rest):
        return None, 1.1 * torch.einsum("nol,nilk->oik", upstream, x.unfold(2, 3, 1)), None

    layer = nn.Conv1d(2, 2, 3, bias=False)
    with replaced("convolution_backward", wrong):
        message = only_fault(audited(lambda: layer(torch.randn(2, 2, 9)).sum().backward()))
    assert message.startswith("aten.convolution.default")
    assert "off its slope" in message


def test_custom_operators_are_held_against_themselves_or_counted(audited):
    kernels = {
        "right": lambda x: x.softmax(-1),
        "stalls": lambda x: sum(x.unbind()),
        "random": lambda x: x * torch.rand_like(x),
        "narrow": lambda x: x @ torch.ones(8, 8).bfloat16(),
    }
    with torch.library._scoped_library("audited", "DEF") as library:
        for name, kernel in kernels.items():
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, kernel, "CPU")
        x = torch.rand(1000, 8).bfloat16()
        outcome = audited(lambda: [getattr(torch.ops.audited, name)(x) for name in kernels])
    assert only_fault(outcome).startswith("audited.stalls.default")
    assert outcome.notes[0].endswith("calls of audited.narrow.default, audited.random.default")


KERNEL = """\
import torch
def wrong(a, b):
    return torch.mm(a, b, out=a.new_empty(0)) * (1 if b.is_contiguous() else 1.01)
library = torch.library.Library("aten", "IMPL")
library.impl("mm", wrong, "CPU")
"""


@pytest.mark.sweep
def test_the_script_fails_while_the_fault_lasts(audited, tmp_path):
    (tmp_path / "faulty_kernel.py").write_text(KERNEL)
    with replaced("mm", lambda a, b: product(a, b) * (1 if b.is_contiguous() else 1.01)):
        (fault,) = audited(lambda: torch.randn(5, 7) @ torch.randn(3, 9)[:, :7].T).faults
    command = [sys.executable, fault.script]
    faulty, mended = (
        subprocess.run(command + more, cwd=tmp_path, capture_output=True, text=True) for more in (["faulty_kernel"], [])
    )
    assert (faulty.returncode, mended.returncode) == (1, 0)
    assert "15 of the 15 elements that were kept are wrong" in faulty.stdout
