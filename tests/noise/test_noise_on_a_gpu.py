"""A CPU and a GPU round differently, and a bug is told from that."""

import runpy
import sys

import pytest

from accuracy_kit import tap
from program import ROOT, answer, kit
from versions import needs

pytestmark = pytest.mark.gpu


def test_a_floor_from_the_gpu_passes_the_cpu_and_not_a_wrong_scale(tmp_path):
    for name, flags in {"gpu": "--device cuda", "cpu": "", "wrong": "--scale 0.2501"}.items():
        command = [sys.executable, ROOT / "examples" / "attention_swap.py", *flags.split()]
        kit("run", "--out", name, "--", *command, cwd=tmp_path)
    kit("calibrate", "gpu", cwd=tmp_path)
    assert answer("compare", tmp_path / "cpu", tmp_path / "gpu", "--noise")["verdict"] == "within_noise"
    assert answer("compare", tmp_path / "wrong", tmp_path / "gpu", "--noise", expect=1)["noise"]["first"]["step"] == 1


@needs("transformers")
@pytest.mark.parametrize("slip", [None, "scale"])
def test_a_port_on_the_gpu_is_held_against_an_original_on_the_cpu(slip, tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "ported_gpt2.py"))
    original = example["original_gpt2"]()
    for name, model in {"original": original, "port": example["Port"](original, slip).cuda()}.items():
        with tap(model, out=tmp_path / name):
            example["one_pass"](model)
    document = answer("parity", tmp_path / "port", tmp_path / "original", expect=int(bool(slip)))
    assert document["first"]["name"].startswith("stages.1.mixer") if slip else document["verdict"] == "within_noise"
