"""Real GPU trainings, at a length at which attention's backward pass is nondeterministic by default."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from accuracy_kit.checks import findings_of
from accuracy_kit.readers.runs import open_record
from program import judge, kit, report, sets
from versions import needs

pytestmark = [pytest.mark.gpu, needs("transformers")]

SCRIPT = str(Path(__file__).with_name("gpu_trainings.py"))
NUDGED = "model.layers.1.mlp.up_proj.weight"
NEEDS = {"liger": "liger-kernel", "liger-cross-entropy": "liger-kernel", "torchao": "torchao"}
WAYS = ["eager", "compiled", "reduce-overhead", "graph-of-step", "graph-of-passes", "callables"]
WAYS += [pytest.param(way, marks=needs(package)) for way, package in NEEDS.items()]


def command_for(way):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "1"] * (way == "torchao")
    return [sys.executable, *launcher, SCRIPT, way]


def own_cache(folder):
    """A shared one would hide that the compiler chooses its kernels by chance."""
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}


def record(folder, way, *flags, **env):
    folder.mkdir()
    kit("run", "--out", "run", *flags, "--", *command_for(way), cwd=folder, env=env | own_cache(folder))
    return folder / "run"


def alone(folder, way):
    folder.mkdir()
    variables = os.environ | {"STRICT": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"} | own_cache(folder)
    result = subprocess.run(command_for(way), cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_it_repeats_is_blessed_and_goes_red_for_one_bit(way, tmp_path):
    with ThreadPoolExecutor() as pool:
        unrecorded = pool.submit(alone, tmp_path / "alone", way)
        first = record(tmp_path / "first", way)
        kit("bless", first, "--reason", "A test", cwd=tmp_path)
        nudged = pool.submit(record, tmp_path / "nudged", way, NUDGE="1")
        assert report("run", "--check", "--", *command_for(way), cwd=tmp_path)["verdict"] == "identical"
    found = report("compare", nudged.result(), cwd=tmp_path, expect=1)["first"]
    assert (found["step"], found["kind"], found["name"]) == (6, "compute_weight", NUDGED)
    recorded = open_record(first)
    assert (findings_of(recorded), recorded.metadata.nondeterministic, recorded.metadata.steps) == ([], [], 7)
    assert [gap["kind"] for gap in recorded.metadata.unseen] == ["token_loss"] * way.startswith("liger")
    last = {row["kind"] for row in recorded.rows.to_pylist() if row["step"] == 7}
    assert last >= {"input", "loss", "grad", "grad_norm", "clipped_grad", "weight", "optimizer"}
    assert (unrecorded.result() / "final.pt").read_bytes() == (first.parent / "final.pt").read_bytes()


@pytest.mark.parametrize("every", [1, 3])
def test_graphed_steps_have_the_rows_of_eager_ones(every, tmp_path):
    """The eager training has the graphs' mask. Its optimizer takes the same fused kernel."""
    ways, flags = ["masked", "graph-of-step", "graph-of-passes"], sets(f"record.every={every}")
    with ThreadPoolExecutor() as pool:
        eager, *graphed = pool.map(lambda way: record(tmp_path / way, way, *flags), ways)
    assert [judge(run, eager)["first"] for run in graphed] == [None, None]


def test_an_operator_with_no_deterministic_backward_is_named(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "from torch.nn.attention import SDPBackend, sdpa_kernel\n"
        "model = torch.nn.Conv2d(2, 2, 1).cuda().bfloat16()\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "x = model(torch.ones(1, 2, 256, 64, device='cuda', dtype=torch.bfloat16))\n"
        "with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):\n"
        "    x = torch.nn.functional.scaled_dot_product_attention(x, x, x)\n"
        "torch.nn.functional.adaptive_avg_pool2d(x, 5).sum().backward()\n"
        "optimizer.step()\n"
    )
    named = " ".join(report("run", "--", sys.executable, "train.py", cwd=tmp_path)["nondeterministic"])
    assert "adaptive_avg_pool2d_backward" in named
    assert "attention" in named.lower()


COMPILED_FUNCTION = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 256)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loss = torch.compile(lambda x: model(x).square().mean(), mode=sys.argv[1])
for _ in range(6):
    optimizer.zero_grad()
    loss(torch.randn(64, 256, device="cuda")).backward()
    optimizer.step()
with torch.no_grad():
    loss(torch.full((64, 256), float(sys.argv[2]), device="cuda"))
torch.save(model.state_dict(), "final.pt")
"""


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_function_keeps_its_bits_and_its_evaluation_counts(mode, tmp_path):
    (tmp_path / "train.py").write_text(COMPILED_FUNCTION)
    subprocess.run([sys.executable, "train.py", mode, "1"], cwd=tmp_path, check=True)
    unrecorded = (tmp_path / "final.pt").read_bytes()
    for out, value in (("a", 1), ("b", 2)):
        kit("run", "--out", out, "--", sys.executable, "train.py", mode, value, cwd=tmp_path)
    assert (tmp_path / "final.pt").read_bytes() == unrecorded
    found = judge(tmp_path / "b", tmp_path / "a")
    assert (found["first"]["step"], found["first"]["kind"], found["differing"]["records"]) == (6, "evaluation", 1)
