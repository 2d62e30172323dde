"""One floor serves other layouts, rank counts and frameworks, on the real libraries."""

import pytest

import layout_runs as runs
from accuracy_kit.compare.scope import Scope
from accuracy_kit.noise.calibrate import with_floor
from accuracy_kit.noise.report import noise_of
from accuracy_kit.readers.registry import open_one
from accuracy_kit.verdicts import compare
from ranks import on_ranks

pytestmark = pytest.mark.sweep

FP32, MOE = "--dtype float32", "--dtype float32 --experts 4"
REFERENCES = {"bf16": "", "fp32": FP32, "moe": MOE}
CORRECT = {
    "bf16 tp": "--tp 2",
    "bf16 sharded": "--distributed-optimizer",
    "fp32 tp": f"{FP32} --tp 2",
    "fp32 pp": f"{FP32} --pp 2",
    "moe ep": f"{MOE} --ep 2",
}
FAULTY = {
    "bf16 tp unreduced": ("--tp 2", runs.input_gradient_not_reduced),
    "fp32 tp unreduced": (f"{FP32} --tp 2", runs.input_gradient_not_reduced),
}


def by_noise(folder, name, reference, steps=None):
    reruns = [open_one(folder / f"{reference} {rerun}") for rerun in range(runs.RERUNS)]
    return compare(
        open_one(folder / name), with_floor(open_one(folder / reference), reruns), Scope(noise=True, steps=steps)
    )


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    references, correct = ({name: (it, runs.no_dropout) for name, it in side.items()} for side in (REFERENCES, CORRECT))
    on_ranks(1, runs.megatron, folder, references)
    on_ranks(2, runs.megatron, folder, correct | FAULTY)
    return folder


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    on_ranks(2, runs.other_frameworks, folder)
    return folder


def assert_within_noise(result, least_steps=3):
    assert (result.verdict, result.passed) == ("within_noise", True), noise_of(result) and noise_of(result).first
    assert noise_of(result).last_step >= least_steps
    assert not any(kinds.keys() & {"grad", "weight"} for kinds in noise_of(result).left_out)


@pytest.mark.parametrize("name", CORRECT)
def test_megatron_on_two_ranks_is_within_noise_of_one(megatron, name):
    steps = 1 if "bf16" in name else None
    assert_within_noise(by_noise(megatron, name, name.split()[0], steps), steps or 3)


@pytest.mark.parametrize("name", FAULTY)
def test_a_reduction_that_is_left_out_shows_at_the_next_gradient(megatron, name):
    first = noise_of(by_noise(megatron, name, name.split()[0])).first
    assert (first["step"], first["kind"]) == (1, "grad")
    assert first["name"].startswith("decoder.layers.2.mlp.linear_fc1.layer_norm")


@pytest.mark.parametrize(
    ("name", "reference"), [("zero 2", "zero 0"), ("zero 3", "zero 0"), ("fsdp1", "ddp"), ("pipeline", "alone")]
)
def test_each_adapter_is_within_noise_of_plain_training(others, name, reference):
    assert_within_noise(by_noise(others, name, reference))


def test_a_pipeline_that_drops_a_micro_batch_is_not(others):
    first = noise_of(by_noise(others, "dropped", "alone")).first
    assert (first["step"], first["kind"]) == (1, "grad")
