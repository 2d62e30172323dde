"""The experiment "compiled": sound compilers pass, and compilers that are made wrong are named."""

import sys

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from accuracy_kit.audit.compiled import Compiled
from accuracy_kit.audit.tracer import Tracer
from program import codes, report

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, width, dropout, extra):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate, self.dropout, self.extra = nn.Linear(width, 4), dropout, extra
        self.register_buffer("seen", torch.zeros(width))

    def attend(self, x):
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        return (
            F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True).transpose(1, 2).flatten(2)
        )

    def forward(self, x):
        x = x + (checkpoint(self.attend, x, use_reentrant=False) if self.extra == "checkpoint" else self.attend(x))
        if self.extra == "break":
            torch._dynamo.graph_break()
            x.mul_(0.5)
            self.seen.add_(x.detach().mean((0, 1)))
        with torch.autocast(x.device.type, torch.bfloat16, self.extra == "autocast"):
            weight = self.gate(x).float().softmax(-1).max(-1, keepdim=True).values.to(x.dtype)
            return x + weight * F.dropout(self.out(x).relu().tanh(), self.dropout)


def wrong_backend(is_forward, target, factor):
    def compiler(is_wrong):
        def compile_graph(module, _):
            for node in [node for node in module.graph.nodes if is_wrong and node.target is target]:
                with module.graph.inserting_before(node):
                    node.update_arg(0, module.graph.call_function(aten.mul.Tensor, (node.args[0], factor)))
            module.recompile()
            return make_boxed_func(module)

        return compile_graph

    return aot_autograd(fw_compiler=compiler(is_forward), bw_compiler=compiler(not is_forward))


def audited(backend, dtype=torch.float32, dropout=0.0, extra=None, device="cpu", width=16, **options):
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = nn.Sequential(Block(width, dropout, extra)).to(device, dtype)
    if extra == "loss":
        model.register_forward_hook(lambda module, inputs, output: 1e4 + output.mean())
    compiled, function = Compiled(lambda: {"": model}), torch.compile(model, backend=backend, **options)

    def step():
        x = torch.randn(3, width, width).to(device, dtype)
        function(x).float().square().mean().backward()
        model.zero_grad()

    step()
    with compiled.watching():
        step()
    before = {name: item.clone() for name, item in model.state_dict().items()}
    with torch.no_grad():
        outcome = compiled.outcome()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    return outcome


def only_fault(outcome):
    (fault,) = outcome.faults
    assert (outcome.result, fault.code) == ("failed", "compiled-differs")
    return fault


SOUND = [
    {"extra": "break", "dtype": torch.bfloat16},
    *(
        pytest.param(options, marks=pytest.mark.sweep)
        for options in ({"extra": "checkpoint"}, {"extra": "autocast"}, {"dynamic": True}, {"dropout": 0.1})
    ),
]


@pytest.mark.parametrize("options", SOUND, ids=str)
def test_a_sound_compiler_passes(options):
    outcome = audited("aot_eager_decomp_partition", **options)
    assert (outcome.result, outcome.faults) == ("passed", [])
    assert outcome.sensitivity < (0.25 if "dtype" in options or options.get("extra") == "autocast" else 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [*SOUND, {"mode": "reduce-overhead"}, {"dropout": 0.1, "dtype": torch.bfloat16}], ids=str
)
def test_inductor_passes_on_a_gpu(options):
    outcome = audited("inductor", device="cuda", width=256, **options)
    assert (outcome.result, outcome.faults) == ("passed", [])


def test_a_wrong_backward_is_named_by_its_weights():
    fault = only_fault(audited(wrong_backend(False, aten.native_layer_norm_backward.default, 1.01)))
    assert fault.module == "0.norm"
    assert "is about 1% off eager's" in fault.message
    assert fault.message.endswith("Its forward pass agrees")


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"dropout": 0.1}], ids=str)
def test_a_wrong_forward_is_named(options):
    assert ", output 0 is about" in only_fault(audited(wrong_backend(True, aten.tanh.default, 2.0), **options)).message


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "options"),
    [(aten.native_layer_norm_backward, {"dtype": torch.bfloat16}), (aten.native_dropout_backward, {"dropout": 0.1})],
)
def test_a_wrong_backward_shows_through_bf16_and_dropout(target, options):
    assert "forward pass agrees" in only_fault(audited(wrong_backend(False, target.default, 1.15), **options)).message


@pytest.mark.sweep
@pytest.mark.parametrize(("factor", "extra"), [(1.0, "loss"), (2.0, None)])
def test_a_compiler_with_random_numbers_of_its_own_is_judged_without_dropout(factor, extra):
    def backend(graph, inputs):
        function = wrong_backend(False, aten.tanh_backward.default, factor)(graph, inputs)
        return lambda *given: (torch.rand(1), function(*given))[1]

    outcome = audited(backend, dropout=0.1, extra=extra)
    assert outcome.result == ("passed" if factor == 1 else "failed")
    assert "judged without dropout" in outcome.notes[0]


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_value_that_was_baked_in_is_found(is_stale):
    scales = [1.0]

    def scale():
        return scales[0]

    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * scale()

    if is_stale:
        torch.compiler.assume_constant_result(scale)
    torch._dynamo.reset()
    model, compiled, tracer = torch.compile(Scaled(4, 4), backend="eager"), Compiled(), Tracer()
    model(torch.randn(2, 4))
    scales[0] = 2.0
    with compiled.watching():
        model(torch.randn(2, 4)).sum().backward()
    tracer.observers.append(compiled)
    tracer.patch()
    with torch.compiler.set_stance("force_eager"), tracer:
        model(torch.randn(2, 4))
    tracer.end()
    assert ["baked in" in fault.message for fault in compiled.outcome().faults] == [True] * is_stale


SCRIPT = """\
import sys
import torch

def backend(graph, inputs):
    for node in graph.graph.nodes:
        if node.target == "sin":
            node.target = "tanh"
    graph.recompile()
    return graph

layer = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
loss_of = torch.compile(lambda x: layer(x).sin().sum(), backend=backend)
for step in range(int(sys.argv[1])):
    loss_of(torch.randn(2, 4)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.sweep
def test_a_graph_that_was_compiled_before_the_recording_is_examined(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert codes(report("audit", "--", sys.executable, "train.py", "3", cwd=tmp_path, expect=1)) == ["compiled-differs"]


@pytest.mark.sweep
def test_a_compiled_training_of_one_step_is_no_pass(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    document = report("audit", "--", sys.executable, "train.py", "1", cwd=tmp_path, expect=2)
    (outcome,) = (item for item in document["experiments"] if item["name"] == "compiled")
    assert outcome["result"] == "unable"
    assert "Train for three steps" in outcome["reason"]
