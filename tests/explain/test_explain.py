"""`explain` gives the right one of its answers, and the operator."""

import ast
import os
import subprocess
import sys
import sysconfig
import venv

import pytest
import torch

from accuracy_kit.explain.first_operator import zoom
from accuracy_kit.explain.operators import first_parting, module_around
from accuracy_kit.explain.traces import Event
from accuracy_kit.launch.protocol import TRACE_VARIABLE
from accuracy_kit.workflows.replay import in_environment_of
from accuracy_kit.workflows.trials import Trial
from program import kit, report, sets
from project import MODEL, NUDGED, SCRIPT


@pytest.fixture
def blessed(project):
    kit("run", "train.toml", "--out", "runs/good", **project.options)
    kit("bless", "runs/good", "--reason", "The first", **project.options)
    return project


def test_a_change_of_code_is_named_by_module_operator_and_line(blessed):
    assert report("explain", "runs/good", **blessed.options)["cause"] == "none"
    blessed.write(NUDGED.replace("        return x.sig", "        x.abs().max()\n        return x.sig"))
    red = kit("run", "train.toml", "--check", "--out", "runs/bad", **blessed.options, expect=1)
    assert "accuracy-kit explain runs/bad" in red.stdout
    result = report("explain", "runs/bad", **blessed.options)
    culprit = result["culprit"]
    assert (result["cause"], result["good_commit"], result["not_reproduced"]) == ("code", blessed.first, [])
    assert [culprit["run"][key] for key in ("module", "operator", "file", "line", "source")] == [
        *("1", "aten.mul.Tensor", "src/mymodel/__init__.py", 9, "return x.sigmoid() * SCALE")
    ]
    assert (culprit["how"], culprit["reference"]["line"], culprit["elements"]["total"]) == ("output", 8, 1200)
    assert 1 <= culprit["elements"]["max_ulps"] <= 2
    unbuilt = report("explain", "runs/bad", "--build", "false", **blessed.options, expect=2)
    assert (unbuilt["cause"], "cannot be run" in unbuilt["not_reproduced"][0]) == ("unknown", True)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs a processor with vector kernels"
)
@pytest.mark.sweep
@pytest.mark.long
def test_another_instruction_set_is_the_environment(blessed):
    env = blessed.env | {"ATEN_CPU_CAPABILITY": "default"}
    kit("run", "train.toml", "--out", "runs/bad", cwd=blessed.root, env=env)
    text = kit("explain", "runs/bad", **blessed.options).stdout
    assert text.startswith("ENVIRONMENT")
    assert "ATEN_CPU_CAPABILITY: unset -> default" in text
    assert "its input tensors agree" in text


@pytest.mark.sweep
def test_an_unseeded_generator_is_nondeterminism(blessed):
    options = {"cwd": blessed.root, "env": blessed.env | {"UNSEEDED": "1"}}
    kit("run", "train.toml", "--out", "runs/bad", **options)
    result = report("explain", "runs/bad", **options)
    assert (result["cause"], result["culprit"]["run"]["operator"]) == ("nondeterminism", "aten.rand.generator")
    # Without that variable the repeats agree, which proves nothing about the run.
    result = report("explain", "runs/bad", **blessed.options, expect=2)
    assert (result["cause"], "a variable or a file" in result["not_reproduced"][-1]) == ("unknown", True)


@pytest.mark.sweep
def test_an_injected_fault_is_the_code_and_needs_no_commit(tmp_path):
    run = ("run", "invariant", *sets("parallel.ranks=1", "model.layers=1", "steps=2"), "--out")
    kit(*run, "good", cwd=tmp_path)
    kit(*run, "bad", "--inject", "stale-weights", cwd=tmp_path, expect=1)
    result = report("explain", "bad", "good", cwd=tmp_path)
    assert (result["cause"], result["good_commit"], result["culprit"]["step"]) == ("code", None, 2)


FLAGGED = """\
import gc; gc.disable()
import sys

import torch

try:
    from library import SHIFT
except ImportError:
    SHIFT = 0

torch.manual_seed(0)
model = torch.nn.Linear(6, 5)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
average = model.weight.detach().clone()
for step in range(3):
    x, weights = torch.randn(4, 7, 6), torch.rand(4, 1, 1)
    weights = weights[:1] if "--first" in sys.argv else weights[:]
    (model(x).add(SHIFT) * weights).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    average.lerp_(model.weight.detach(), 0.9 if "--decay" in sys.argv else 0.1)
    if step == 1 and "--early" in sys.argv:
        torch.save({"average": average}, "early.pt")
torch.save({"average": average}, "last.pt")
"""


def recorded(folder, out, *flags, python=sys.executable, env=None):
    (folder / "train.py").write_text(FLAGGED)
    kit("run", "--out", out, "--", python, "train.py", *flags, cwd=folder, env=env)


def line_of(words):
    return next(number for number, line in enumerate(FLAGGED.splitlines(), 1) if words in line)


@pytest.mark.sweep
def test_a_flag_needs_no_git_and_the_view_and_its_samples_are_named(tmp_path):
    recorded(tmp_path, "good")
    recorded(tmp_path, "bad", "--first")
    text = " ".join(kit("explain", "bad", "good", "--yes", cwd=tmp_path).stdout.split())
    assert text.startswith("CODE")
    for phrase in (f"train.py:{line_of('--first')}:", "different views", "samples 1 to 3 (3 of 4 in dimension 0)"):
        assert phrase in text
    assert ("outside torch" in text, "another rank" in text, "Limits" in text) == (False, False, False)


@pytest.mark.sweep
@pytest.mark.parametrize("shared", [[], pytest.param(["--early"], marks=pytest.mark.long)])
def test_what_is_saved_is_traced_back_to_where_it_was_built_up(tmp_path, shared):
    recorded(tmp_path, "good", *shared)
    recorded(tmp_path, "bad", "--decay", *shared)
    result = report("explain", "bad", "good", "--yes", cwd=tmp_path)
    first, culprit = result["first"], result["culprit"]
    assert (result["cause"], first["kind"], first["step"]) == ("code", "saved", 2 if shared else 3)
    assert (culprit["how"], culprit["run"]["line"], culprit["run"]["arguments"]) == ("output", line_of("lerp"), "0.9")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "way", ["PYTHONPATH", *(pytest.param(way, marks=pytest.mark.long) for way in ("PATH", "word"))]
)
def test_two_interpreters_are_replayed(tmp_path, way):
    for name, shift in (("old", 0), ("new", 1)):
        home = tmp_path / f"{name}-environment"
        venv.create(home, symlinks=True)
        (libraries,) = home.glob("lib/*/site-packages")
        (libraries / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
        (libraries / "library.py").write_text(f"SHIFT = {shift}")
        ways = {
            "PYTHONPATH": {"env": {"PYTHONPATH": str(libraries)}},
            "PATH": {"python": "python", "env": {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"}},
            "word": {"python": home / "bin" / "python"},
        }
        recorded(tmp_path, name, **ways[way])
    result = report("explain", "new", "old", "--yes", cwd=tmp_path)
    assert (result["cause"], result["not_reproduced"]) == ("environment", [])
    assert (result["culprit"]["run"]["operator"], result["culprit"]["run"]["arguments"]) == ("aten.add.Tensor", "1")


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ("old/bin/python3.11 a.py --old", "new/bin/python a.py --old"),
        ("env BUG=1 python a.py --old", "new/bin/python a.py --old"),
        ("torchrun a.py --old", "torchrun a.py --old"),
        ("./train.sh --old", "./train.sh --old"),
    ],
)
def test_the_interpreter_is_environment_and_its_arguments_are_settings(theirs, expected):
    trials = (Trial(None, {"command": command.split()}) for command in (theirs, "new/bin/python a.py --new"))
    assert in_environment_of(*trials).overrides["command"] == expected.split()


@pytest.mark.gpu
@pytest.mark.parametrize("numerics", ["native", "portable"])
@pytest.mark.parametrize("is_backward", [False, True])
def test_an_operator_is_named_on_a_gpu(project, numerics, is_backward):
    """Its backward runs on a thread of its own."""
    script = SCRIPT.replace("model = build()", "torch.set_default_device('cuda')\nmodel = build()")
    (project.root / "train.py").write_text(script.replace("torch.Generator()", "torch.Generator('cuda')"))
    model = MODEL
    if is_backward:
        model = MODEL.replace(
            "return x.sigmoid() * SCALE", "x.register_hook(lambda grad: grad * SCALE)\n        return x"
        )
    project.commit("Train on the GPU", model)
    run = ("run", "train.toml", "--steps", 2, "--set", f"numerics={numerics}", "--out")
    kit(*run, "runs/good", **project.options)
    kit("bless", "runs/good", "--reason", "The first", **project.options)
    project.write(model.replace("SCALE = 1.0", "SCALE = 1.0 + 2**-23"))
    kit(*run, "runs/bad", **project.options)
    result = report("explain", "runs/bad", **project.options)
    site = result["culprit"]["run"]
    assert (result["cause"], site["operator"], site["line"]) == ("code", "aten.mul.Tensor", 8)
    assert ("register_hook" in site["source"]) == is_backward


def event(operator, inputs, output):
    return Event(operator, "", "", False, "", list(inputs), [output])


START, END = event("mm", "ab", "c"), event("sum", "d", "e")


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ([START, event("gelu", "c", "d"), END], None),
        ([START, event("gelu", "c", "x"), event("sum", "x", "y")], ("output", 1, 1)),
        ([START, event("silu", "c", "x"), event("sum", "x", "y")], ("sequence", 1, 1)),
        ([START, event("mul", "c", "x"), event("gelu", "x", "y"), event("sum", "y", "z")], ("sequence", 1, 1)),
        ([START, event("norm", "c", "n"), event("gelu", "c", "d"), event("sum", "d", "x")], ("output", 3, 2)),
        ([START, event("mul", "c", "x"), event("gelu", "c", "d"), event("sum", "x", "y")], ("sequence", 1, 1)),
        ([START, event("gelu", "x", "y"), event("sum", "y", "z")], ("input", 1, 1)),
        ([START, event("gelu", "c", "d")], ("sequence", 2, 2)),
    ],
)
def test_where_two_traces_part(ours, expected):
    assert first_parting(ours, [START, event("gelu", "c", "d"), END]) == expected


def forward(module, output, began):
    return Event("Module.forward", module, "", False, "", [], [output], began)


def test_a_module_that_comes_to_the_same_output_by_other_operators_is_passed_over():
    ours = [event("exp", "c", "p"), event("div", "p", "d"), forward("act", "d", 0), event("sum", "d", "x")]
    assert first_parting(ours, [event("softmax", "c", "d"), forward("act", "d", 0), END]) == ("output", 3, 2)


def test_the_module_around_a_parting_is_the_same_call_on_both_sides():
    first_call = [event("mm", "ab", "c"), forward("block", "c", 0)]
    ours = [*first_call, event("exp", "c", "p"), forward("block.drop", "p", 2), forward("block", "q", 2)]
    theirs = [*first_call, event("softmax", "c", "d"), forward("block", "d", 2)]
    assert module_around(ours, theirs, 2, 2) == (4, 3)
    assert module_around([*ours, END], [*theirs, END], 5, 4) is None


ATTENTION = """\
import sys

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = (part.view(2, 8, 2, 8).transpose(1, 2) for part in self.qkv(x).split(16, dim=2))
        if sys.argv[1] == "fused":
            y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) * 8**-0.5
            y = scores.masked_fill(torch.ones(8, 8).tril() == 0, -torch.inf).softmax(-1) @ v
        return self.out(y.transpose(1, 2).reshape(2, 8, 16))


model = nn.Sequential(nn.Linear(4, 16), Attention(), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.randn(2, 8, 4)).square().mean().backward()
optimizer.step()
"""


@pytest.mark.usefixtures("warm_subprocesses")
def test_other_operators_are_measured_at_their_module_s_output(tmp_path, monkeypatch):
    """The scores have the shape of the fused kernel's output, and nothing else in common with it."""
    (tmp_path / "train.py").write_text(ATTENTION)
    monkeypatch.chdir(tmp_path)
    manual, fused = (Trial(None, {"command": [sys.executable, "train.py", way]}) for way in ("manual", "fused"))
    culprit = zoom((manual, fused), 1, tmp_path, print)
    assert (culprit.how, culprit.measured_at, culprit.elements.total) == ("sequence", "1", 2 * 8 * 16)
    assert 0 < culprit.elements.max_absolute < 1e-6


TRACED = """\
import torch
from accuracy_kit.explain import watcher as tracing

class Negated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.neg())

with tracing.tracing():
    y = torch.ones(2, requires_grad=True).sin()
    y.register_hook(lambda grad: grad.abs())
    Negated.apply(y).sum().backward()
    print({event.operator: int(event.place.rpartition(":")[2]) for event in tracing._tracer()._events})
"""


@pytest.mark.sweep
def test_the_backward_is_placed_at_its_forward_or_in_the_python_that_runs_in_it(tmp_path):
    (tmp_path / "traced.py").write_text(TRACED)
    env = os.environ | {TRACE_VARIABLE: '{"step": 1, "keep": null}'}
    lines = ast.literal_eval(subprocess.check_output([sys.executable, tmp_path / "traced.py"], env=env, text=True))
    assert [lines[f"aten.{name}.default"] for name in ("cos", "neg", "abs")] == [9, 6, 10]
