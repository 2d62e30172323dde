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


def audit(folder, *words, expect=0):
    result = kit("audit", "--format", "json", "--", sys.executable, SCRIPT, *words, cwd=folder, expect=expect)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("way", "shown"),
    [
        pytest.param("liger", ["functions", "padding"], marks=LIGER),
        pytest.param("liger-cross-entropy", ["functions"], marks=LIGER),
        pytest.param("liger-pure", ["functions", "recomputation"], marks=LIGER),
        pytest.param("torchao", [], marks=needs("torchao")),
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
    assert "LigerSiLUMulFunction" in finding["message"] and "`b` 1.1 times the slope" in finding["message"]
