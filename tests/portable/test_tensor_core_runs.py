"""Whole trainings under tensor-core numerics give the records that an H100's tensor cores gave."""

import os
import runpy
import subprocess
import sys

import pytest
import torch

import tensor_core_runs
from accuracy_kit import digest, portable
from accuracy_kit.readers.runs import open_record
from accuracy_kit.reports.comparison import describe
from accuracy_kit.verdicts import compare
from accuracy_kit_kernels.tensor_core import VARIABLE
from program import ROOT, kit
from tensor_core_runs import ALONE, ON_RANKS
from test_everywhere import EXPECTED, MACHINES
from versions import needs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PLACES = MACHINES | {"emulated": ("cuda", {VARIABLE: "emulated"})}
SWEPT, LONG = pytest.mark.sweep, [pytest.mark.sweep, pytest.mark.long]


def differences(made, name):
    result = compare(open_record(made), open_record(EXPECTED / name / "tensor-core.parquet"))
    assert open_record(made).metadata.environment["key"] == "tensor-core"
    return [] if result.verdict == "identical" and not result.findings else [(name, describe(result))]


@pytest.mark.parametrize(
    ("place", "runs"),
    [
        ("this cpu", ["llama-autocast"]),
        pytest.param("this cpu", [name for name in ALONE + ON_RANKS if name != "llama-autocast"], marks=SWEPT),
        pytest.param("sse", ALONE + ON_RANKS, marks=LONG),
        *(
            pytest.param(place, runs, marks=[pytest.mark.gpu, needs("transformers", pinned=True)])
            for place in ("gpu", "emulated")
            for runs in (ALONE[:3], ALONE[3:], ON_RANKS)
        ),
    ],
)
def test_the_bits_are_the_gpus(place, runs, tmp_path):
    device, variables = PLACES[place]
    if variables:
        paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        variables = (
            os.environ | variables | {"PYTHONPATH": paths} | ({"NUMBA_CPU_NAME": "generic"} if place == "sse" else {})
        )
        subprocess.run([sys.executable, tensor_core_runs.__file__, device, tmp_path, *runs], env=variables, check=True)
    else:
        tensor_core_runs.main(device, tmp_path, runs)
    assert [found for name in runs for found in differences(tmp_path / name, name)] == []


@pytest.mark.sweep
@pytest.mark.long
def test_a_step_of_the_pretrained_gpt2_has_the_gpus_bits(tmp_path):
    source = os.environ.get("PRETRAINED_GPT2", "openai-community/gpt2")  # a folder, without a network
    command = [sys.executable, ROOT / "examples" / "tensor_core_gpt2.py", source]
    variables = {"OMP_NUM_THREADS": str(os.cpu_count())}
    kit("run", "--set", "numerics=tensor-core", "--out", "run", "--", *command, cwd=tmp_path, env=variables)
    assert differences(tmp_path / "run", "tensor_core_gpt2") == []


@pytest.mark.parametrize("numerics", ["portable", "tensor-core"])
def test_fp8_products_are_within_rounding_of_float64(numerics):
    generator = torch.Generator().manual_seed(0)
    left, right = (
        torch.randn(32, 64, generator=generator).to(dtype) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    )
    scales, bias = (torch.rand(32, 1) + 1, torch.rand(1, 32) + 1), torch.randn(32)
    with portable(numerics):
        found = torch._scaled_mm(left, right.T, *scales, bias=bias, out_dtype=torch.float32)
    expected = left.double() @ right.T.double() * scales[0] * scales[1] + bias
    assert (found - expected).abs().max() < 2**-21 * expected.abs().max()


@needs("torchao")
@pytest.mark.parametrize("numerics", ["portable", "tensor-core"])
@pytest.mark.parametrize("emulate", [False, True])
def test_torchaos_fp8_layer_takes_the_cpus_autocast_as_it_takes_cudas(emulate, numerics, monkeypatch):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    layer = convert_to_float8_training(torch.nn.Linear(32, 48), config=Float8LinearConfig(emulate=emulate))
    x = torch.randn(16, 32, requires_grad=True)

    def results(autocast=True, as_on_a_gpu=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast), monkeypatch.context() as patch:
            if as_on_a_gpu:  # the two questions that torchao asks
                patch.setattr(torch, "is_autocast_enabled", lambda device="cuda": device == "cuda")
                patch.setattr(torch, "get_autocast_gpu_dtype", lambda: torch.bfloat16)
            output = layer(x)
        return [digest(item) for item in (output, *torch.autograd.grad(output.square().sum(), [x, layer.weight]))]

    with portable(numerics):
        assert results() == results(as_on_a_gpu=True) != results(autocast=False)


@pytest.mark.parametrize("numerics", ["portable", "tensor-core"])
def test_a_linear_layer_has_the_same_bits_with_gradients_and_without(numerics):
    layer, x = torch.nn.Linear(40, 24).bfloat16(), torch.randn(7, 3, 40).bfloat16().transpose(0, 1)
    with portable(numerics):
        trained = layer(x)
        with torch.no_grad():
            assert digest(layer(x).relu_()) == digest(trained.relu())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cudas_shortcuts_have_the_rules_bits(dtype):
    wide = torch.randn(2, 100_000) * torch.randint(-140, 60, (2, 100_000)).float().exp2()

    def results(device):
        x, other = wide[0].to(dtype).to(device), wide[1].to(device)
        with portable("tensor-core"):
            found = [
                x * 0.1,
                x + 0.1,
                x - 3,
                0.7 - x,
                x * other,
                x + other,
                x - other,
                x * other[0],
                x[0] * other,
                x**2,
            ]
            found += [x.abs().rsqrt(), other.to(dtype), x.bfloat16(), x.half(), other.to(torch.float8_e4m3fn).float()]
        return [digest(item.nan_to_num(7)) for item in found]

    assert results("cuda") == results("cpu")


@pytest.mark.sweep
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora", [False, True])
def test_trls_trainer_scores_each_token_with_the_samplers_very_bits(lora, device, tmp_path):
    make = runpy.run_path(str(ROOT / "examples" / "trl_grpo.py"))["trainer"]
    sampled, scored = [], []

    def keep(_, args, kwargs, output):
        if kwargs.get("fused_lm_head"):
            is_scored = kwargs["labels"][:, 1:] >= 0
            scored.append((kwargs["input_ids"], kwargs["attention_mask"], output.log_probs.detach(), is_scored))

    def generate(**options):
        output = original(**options, output_scores=True, return_dict_in_generate=True)
        logs = torch.stack(output.scores, 1).log_softmax(-1)
        sampled.append((output.sequences, logs.gather(2, output.sequences[:, -logs.shape[1] :, None])[..., 0]))
        return output.sequences

    with portable("tensor-core"):
        options = {"per_device_train_batch_size": 48, "max_completion_length": 12, "gradient_checkpointing": False}
        options["pad_to_multiple_of"] = 16
        trainer = make(str(tmp_path), lora=lora, bf16=True, max_steps=2, use_cpu=device == "cpu", **options)
        original, trainer.model.generate = trainer.model.generate, generate
        trainer.model.register_forward_hook(keep, with_kwargs=True)
        trainer.train()
    tokens = 0
    for (sequences, drawn), (ids, mask, logprobs, is_scored) in zip(sampled, scored, strict=True):
        assert not mask[:, 0].all()
        for row in range(len(ids)):  # the trainer shuffles them
            width = min(ids.shape[1], sequences.shape[1])  # TRL may pad the completions further
            twin = (sequences[:, :width] == ids[row, :width]).all(1).nonzero()[0, 0]
            theirs = logprobs[row, is_scored[row]]
            assert torch.equal(drawn[twin, : len(theirs)], theirs)
            tokens += len(theirs)
    assert tokens > 200
