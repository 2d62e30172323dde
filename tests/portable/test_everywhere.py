"""The examples' models and every rule give the committed bits, on any instruction set and device."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import everywhere
from accuracy_kit import portable
from accuracy_kit.readers.runs import open_record
from accuracy_kit.reports.comparison import describe
from accuracy_kit.verdicts import compare
from program import ROOT
from versions import needs

EXPECTED = Path(__file__).parent / "expected"
ALL_RUNS = everywhere.RUNS + everywhere.VISION_RUNS
MACHINES = {
    "this cpu": ("cpu", {}),
    "avx2": ("cpu", {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "AVX2"}),
    "sse": ("cpu", {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}),
    "gpu": ("cuda", {}),
}


@pytest.mark.parametrize(
    ("machine", "runs"),
    [
        ("this cpu", ["gpt2", "llama-autocast", "resnet-autocast", "unet"]),
        pytest.param("sse", ["mixtral-bfloat16", "resnet", "vit"], marks=pytest.mark.sweep),
        *(
            pytest.param(machine, ALL_RUNS, marks=[pytest.mark.sweep, pytest.mark.long])
            for machine in ("this cpu", "avx2", "sse")
        ),
        pytest.param("gpu", everywhere.VISION_RUNS, marks=pytest.mark.gpu),
        *(
            pytest.param("gpu", everywhere.RUNS[start::2], marks=[pytest.mark.gpu, needs("transformers", pinned=True)])
            for start in range(2)
        ),
    ],
)
def test_the_bits_are_the_committed_ones(machine, runs, tmp_path):
    device, variables = MACHINES[machine]
    if variables:
        paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        variables = os.environ | variables | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, everywhere.__file__, device, tmp_path, *runs], env=variables, check=True)
    else:
        everywhere.main(device, tmp_path, runs)
    made, expected = (json.loads((folder / "rules.json").read_text()) for folder in (tmp_path, EXPECTED))
    differing = [name for name in made | expected if made.get(name) != expected.get(name)]
    for name in runs:
        record = open_record(tmp_path / name)
        result = compare(record, open_record(EXPECTED / name / "portable.parquet"))
        steps = everywhere.VISION["STEPS"] if name in everywhere.VISION_RUNS else 20
        assert (record.metadata.steps, record.metadata.environment["key"]) == (steps, "portable")
        if result.verdict != "identical" or result.findings:
            differing.append((name, describe(result)))
    assert differing == [], "the models' bits are those of the transformers that requirements.txt pins"


@pytest.mark.parametrize(("autocast", "loss_error", "gradient_error"), [(False, 2e-7, 2e-5), (True, 1e-3, 2e-2)])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral"])
def test_the_first_step_agrees_with_float64(name, autocast, loss_error, gradient_error):
    with portable():
        model, _ = everywhere.language_models()["build"](name, "cpu")
        batch = everywhere.language_models()["batch"]("cpu")
    model.eval()  # torch would draw other dropout masks
    wide = copy.deepcopy(model).double()
    if name == "mixtral":
        wide.set_experts_implementation("eager")  # the grouped product has no FP64 kernel
    with portable():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
    expected = wide(**batch).loss
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=loss_error)
    errors = {
        key: ((ours.grad - theirs.grad).norm() / theirs.grad.norm()).item()
        for (key, ours), theirs in zip(model.named_parameters(), wide.parameters(), strict=True)
    }
    assert max(errors.values()) < gradient_error, errors
