"""Under each framework, each fault gives one incident that names its place, and the job keeps its bits."""

import subprocess

import pytest
import torch

import warm
from program import answer
from watching import endings, job, line_with, watch

SWEPT, LONG = pytest.mark.sweep, [pytest.mark.sweep, pytest.mark.long]
LAYOUTS = [
    pytest.param(1, ["plain"], id="plain"),
    pytest.param(2, ["fsdp2"], id="fsdp2", marks=SWEPT),
    pytest.param(2, ["deepspeed", "3"], id="zero3", marks=LONG),
    pytest.param(2, ["megatron", "--distributed-optimizer", "--overlap-param-gather"], id="megatron", marks=LONG),
    pytest.param(2, ["trainer"], id="trainer", marks=LONG),
    pytest.param(2, ["lightning"], id="lightning", marks=LONG),
    pytest.param(2, ["plain"], id="ddp", marks=LONG),
    pytest.param(2, ["deepspeed", "2", "bfloat16"], id="zero2", marks=LONG),
    pytest.param(2, ["megatron", "--pp", "2"], id="megatron-pp", marks=LONG),
    # Within a checkpoint's first forward pass, rounding would absorb the lowest bit before it reaches anything.
    pytest.param(2, ["fsdp2", "--reentrant", "--bit", "12"], id="fsdp2-reentrant", marks=LONG),
    pytest.param(2, ["deepspeed", "3", "--reentrant"], id="zero3-reentrant", marks=LONG),
    pytest.param(1, ["plain", "--device", "cuda"], id="cuda", marks=pytest.mark.gpu),
]
TENSOR_PARALLEL = pytest.param(2, ["megatron", "--tp", "2"], id="megatron-tp", marks=LONG)


def module_of(layout):
    return "decoder.layers" if layout[0] == "megatron" else "blocks.1" if layout[0] != "lightning" else "model.blocks.1"


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_a_corrupt_sample_a_flipped_bit_and_a_nan_are_each_one_incident(ranks, layout, tmp_path):
    faults = ["--flip", 10, "--corrupt", 27, "--forward-nan", 43, "--steps", 46]
    result, (flip, spike, nan) = watch(tmp_path, job(*layout, *faults, ranks=ranks), "--recheck-every", 10)
    assert [(found["code"], found["step"], found["rank"]) for found in (flip, spike, nan)] == [
        ("unrepeatable", 10, ranks - 1),
        ("spike", 27, ranks - 1),
        ("non-finite", 43, ranks - 1),
    ]
    assert "jobs.halve" in flip["operator"]
    assert (spike["samples"], spike["micro_batch"], spike["samples_in_micro_batch"]) == ([6], 1, [2])
    assert (nan["operator"], nan["line"]) == ("aten.log.default", line_with("# forward NaN"))
    assert nan["module"].startswith(module_of(layout))
    assert result.stderr.count("INCIDENT") == 3
    kept = torch.load(tmp_path / "watched" / "incidents" / "27" / "batch.pt")["micro_batches"]
    assert len(kept) == 2
    assert kept[1][0]["generators"]["torch"].dtype == torch.uint8


@pytest.mark.parametrize(("ranks", "layout"), [*LAYOUTS, TENSOR_PARALLEL])
def test_a_nan_of_the_backward_pass_is_traced_to_its_forward_line(ranks, layout, tmp_path):
    _, (nan,) = watch(tmp_path, job(*layout, "--backward-nan", 5, ranks=ranks))
    assert (nan["code"], nan["step"], nan["rank"], nan["in_backward"]) == ("non-finite", 5, ranks - 1, True)
    assert nan["operator"].startswith("SqrtBackward0")
    assert nan["line"] == line_with("# backward NaN")
    assert nan["module"].startswith(module_of(layout))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        *LAYOUTS,
        TENSOR_PARALLEL,
        pytest.param(2, ["megatron", "--ep", "2", "--experts", "4"], id="megatron-ep", marks=LONG),
        pytest.param(2, ["deepspeed", "1", "float16"], id="zero1", marks=LONG),
        pytest.param(1, ["plain", "--compile", "aot_eager"], id="compiled", marks=LONG),
        pytest.param(1, ["plain", "--compile", "inductor", "--device", "cuda"], id="inductor", marks=pytest.mark.gpu),
    ],
)
def test_a_job_whose_every_step_is_computed_again_keeps_its_bits(ranks, layout, tmp_path):
    command = job(*layout, "--steps", 11, ranks=ranks)
    alone = subprocess.run(command, cwd=tmp_path, env=warm.environment(), capture_output=True, text=True, check=True)
    result, found = watch(tmp_path, job(*layout, "--steps", 11, ranks=ranks), "--recheck-every", 1)
    assert endings(result.stdout) == endings(alone.stdout)
    assert found == []
    shown = answer("show", tmp_path / "watched")
    assert (shown["step"], shown["rechecks"]) == (11, 11)
    assert shown["repeating"] > 0.95
