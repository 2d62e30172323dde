"""Megatron-LM's own pretrain_gpt.py, from the checkout that MEGATRON_LM names, on a GPU if there is one."""

import json
import os
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from accuracy_kit.checks import findings_of
from accuracy_kit.readers.registry import open_one
from program import COMMAND, ROOT, codes, judge

CHECKOUT = os.environ.get("MEGATRON_LM")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="needs a checkout of Megatron-LM, named by MEGATRON_LM")

PROFILE = ROOT / "examples" / "megatron" / "pretrain_gpt.toml"
ON_GPU = torch.cuda.is_available()
RANKS = 1 if ON_GPU else 2
FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy optim_grads_params"
SET_UPS = {
    "plain": "",
    "sharded": "--use-distributed-optimizer",
    "fsdp 1": f"{FSDP} --use-distributed-optimizer",
    "fsdp 2": f"{FSDP} --megatron-fsdp-version 2 --untie-embeddings-and-output-weights",
}
OTHERS = {
    "untied": "--untie-embeddings-and-output-weights",
    "fp16": "--fp16 --initial-loss-scale 131072 --hysteresis 1",
} | ({} if ON_GPU else {"tp": "--tensor-model-parallel-size 2", "pp": "--pipeline-model-parallel-size 2"})
FAULTS = {"never_refreshed": "stale-weights", "clipping_off": "clipping-off", "wrong_parameter_norm": "norm-miscounted"}
ACCURACY = ["--set", "accuracy_mode=true"]
SETTINGS = {"correct": [], "float norm": ACCURACY, "exact norm": [*ACCURACY, "--set", "components.norm=exact"]}


def command_for(flags, fault=None):
    words = tomllib.loads(PROFILE.read_text())["command"]
    script = "pretrain_gpt.py" if ON_GPU and not fault else str(Path(__file__).with_name("pretrain_with.py"))
    arguments = [word for word in words[5:] if word != "--bf16" or "--fp16" not in flags]
    return [*words[:3], str(RANKS), script, *arguments, *flags.split()]


def launch(arguments, fault=None, flags=""):
    # Megatron demands one connection for tensor parallelism, and more than one for FSDP.
    env = {"FAULT": fault or "", "CUDA_DEVICE_MAX_CONNECTIONS": "1" if "tensor-model" in flags else "8"}
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], cwd=CHECKOUT, env=os.environ | env, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each case's folder and exit status, by its set-up and what is special about it."""
    folder = tmp_path_factory.mktemp("pretrain")

    def run(case):
        flags, fault = (SET_UPS | OTHERS)[case[0]], case[1] if case[1] in FAULTS else None
        out = folder / " ".join(case)
        arguments = ["run", "--out", out, *SETTINGS.get(case[1], []), "--", *command_for(flags, fault)]
        return out, launch(arguments, fault, flags)

    cases = [(set_up, special) for set_up in SET_UPS for special in (*SETTINGS, *FAULTS)]
    cases += [(name, "correct") for name in OTHERS]
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2 // RANKS, 1)) as pool:
        return dict(zip(cases, pool.map(run, cases), strict=True))


def codes_of(findings):
    return {finding.code for finding in findings}


def own_faults(record, set_up):
    """With Megatron-FSDP V2, release 0.20.0 sums the gradients' squares over the ranks twice."""
    is_affected = set_up == "fsdp 2" and RANKS > 1 and record.metadata.environment["megatron.core"].startswith("0.20.0")
    return {"norm-miscounted"} if is_affected else set()


def record_of(runs, *case):
    out, result = runs[case]
    assert result.returncode in (0, 1), result.stderr
    return open_one(out)


@pytest.mark.parametrize("set_up", SET_UPS | OTHERS)
def test_a_correct_run_has_everything_by_name_and_agrees_with_its_log(runs, set_up):
    record = record_of(runs, set_up, "correct")
    assert (codes_of(findings_of(record)), record.metadata.unseen) == (own_faults(record, set_up), [])
    assert record.kinds >= {"loss", "token_loss", "param_norm", "compute_weight", "cast_weight", "grad", "rng"}
    assert record.kinds >= {"grad_norm", "clip_coef"}
    assert "decoder.layers.3.mlp.linear_fc2.weight" in record.of_kind("weight")["name"].to_pylist()
    out = runs[set_up, "correct"][0]
    against_log = judge(out, out / "logs" / "command.log")
    assert (against_log["compared"]["records"] > 12, against_log["first"]) == (True, None)


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_with_no_baseline(runs, set_up, fault):
    record = record_of(runs, set_up, fault)
    expected = {FAULTS[fault]} | own_faults(record, set_up)
    assert codes_of(findings_of(record)) == expected
    against = judge(runs[set_up, fault][0], runs[set_up, "correct"][0])
    assert set(codes(against)) == expected


@pytest.mark.parametrize("set_up", SET_UPS)
def test_accuracy_mode_needs_the_exact_norm(runs, set_up):
    refused = runs[set_up, "float norm"][1]
    assert (refused.returncode, 'components.norm = "exact"' in refused.stderr) == (2, True)
    record = record_of(runs, set_up, "exact norm")
    assert (findings_of(record), record.metadata.capabilities["reproducible_norm"]) == ([], True)
    assert max(record.of_kind("clip_coef")["value"].to_pylist()) < 1
    unsharded = record_of(runs, "untied" if set_up == "fsdp 2" else "plain", "correct")
    ours, megatrons = (side.of_kind("grad_norm")["value"][0].as_py() for side in (record, unsharded))
    assert ours == pytest.approx(megatrons, rel=0.02)


@pytest.mark.parametrize(("set_up", "other"), [("sharded", "plain"), ("fsdp 1", "plain"), ("fsdp 2", "untied")])
def test_sharding_leaves_the_initial_rows_as_they_are(runs, set_up, other):
    rows = [record_of(runs, name, "correct").rows.to_pandas().query("step == 0") for name in (set_up, other)]
    assert len(rows[0]) > 100
    assert rows[0][["kind", "name", "digest"]].values.tolist() == rows[1][["kind", "name", "digest"]].values.tolist()


def test_it_repeats_and_resumes(tmp_path):
    command = json.dumps(command_for(""))
    result = launch(
        ["verify", PROFILE, "--repeat", "--resume", 3, "--out", tmp_path / "runs", "--set", f"command={command}"]
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_with_recomputation_it_repeats_is_blessed_and_goes_red_for_one_bit(tmp_path):
    length = f"--seq-length {2048 if ON_GPU else 32} --max-position-embeddings 2048"
    flags = f"{length} --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    cases = {"first": (flags, None), "second": (flags, None), "nudged": (flags, "one_bit"), "stored": (length, None)}

    def run(name):
        result = launch(["run", "--out", tmp_path / name, "--", *command_for(*cases[name])], cases[name][1])
        assert result.returncode == 0, result.stderr

    with ThreadPoolExecutor(4 if ON_GPU else 1) as pool:
        list(pool.map(run, cases))
    baselines = ["--baselines", tmp_path / "baselines"]
    assert launch(["bless", tmp_path / "first", "--reason", "A test", *baselines]).returncode == 0
    assert launch(["compare", tmp_path / "second", "--strict", *baselines]).returncode == 0
    first = judge(tmp_path / "nudged", tmp_path / "first")["first"]
    assert (first["step"], first["kind"], first["name"]) == (3, "weight", "decoder.layers.2.mlp.linear_fc2.weight")
    assert judge(tmp_path / "first", tmp_path / "stored", only=["input"])["first"] is None
