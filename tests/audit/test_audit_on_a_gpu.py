"""Real Triton kernels, Inductor and FP8, on a Llama at 4 x 1,024 tokens."""

import json
import sys
from pathlib import Path

import pytest

from program import kit
from versions import needs

pytestmark = [pytest.mark.gpu, needs("transformers")]
SCRIPT = Path(__file__).with_name("gpu_llama.py")
LIGER = needs("liger-kernel")


def audit(folder, *words, flags=(), expect=0):
    result = kit("audit", "--format", "json", *flags, "--", sys.executable, SCRIPT, *words, cwd=folder, expect=expect)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("way", "shown"),
    [
        pytest.param("liger", ["functions", "padding"], marks=LIGER),
        pytest.param("liger-cross-entropy", ["functions"], marks=LIGER),
        pytest.param("liger-pure", ["functions", "recomputation"], marks=LIGER),
        ("inductor", ["compiled"]),
        ("reduce-overhead", ["compiled"]),
        ("flex", []),
        ("fp16", ["padding"]),
    ],
)
def test_a_correct_llama_passes(way, shown, tmp_path):
    passed = {own["name"] for own in audit(tmp_path, way)["experiments"] if own["result"] == "passed"}
    assert passed >= {"future", "samples", "gradients", "operators", "decoding", *shown}


@LIGER
def test_a_wrong_factor_in_one_triton_backward_is_named(tmp_path):
    (finding,) = audit(tmp_path, "liger", "--bug", expect=1)["findings"]
    assert (finding["code"], finding["module"].endswith(".mlp")) == ("gradient-wrong", True)
    assert "LigerSiLUMulFunction" in finding["message"]
    assert "`b` 1.1 times the slope" in finding["message"]


@needs("torchao")
def test_fp8_passes_but_rounds_too_much_to_judge_its_decoding(tmp_path):
    results = {own["name"]: own["result"] for own in audit(tmp_path, "torchao", expect=2)["experiments"]}
    assert [name for name, result in results.items() if result in ("failed", "unable")] == ["decoding"]
    assert audit(tmp_path, "torchao", flags=["--skip", "decoding"])["passed"]
