"""`accuracy-kit run`, as users call it."""

import os
import pty
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
import xxhash
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import oracles
import sweeps
from accuracy_kit.records.kinds import AFTER_A_STEP, KINDS
from program import COMMAND, codes, kit, report, sets

OTHER_MACHINES = {
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2"},
    "scalar": {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"},
}


@pytest.fixture(scope="module")
def table(smoke):
    return pd.read_parquet(smoke.path)


def test_smoke_matches_the_committed_baseline(smoke, tmp_path):
    result = report("compare", smoke.path.parent, cwd=tmp_path)
    assert (result["verdict"], result["first"], result["findings"]) == ("identical", None, [])
    assert result["compared"] == {"steps": 10, "records": len(smoke.rows)}
    assert (smoke.metadata.ranks, smoke.metadata.environment["kernels"]) == (4, "numba")


@pytest.mark.parametrize("machine", sweeps.cases(["scalar"], long=["avx2"]))
def test_the_baseline_holds_on_other_instruction_sets(machine, tmp_path):
    assert "IDENTICAL" in kit("run", "smoke", "--check", cwd=tmp_path, env=OTHER_MACHINES[machine]).stdout
    used = report("show", "runs/smoke-1", cwd=tmp_path)["environment"]["cpu"]
    assert used.endswith(OTHER_MACHINES[machine]["ATEN_CPU_CAPABILITY"].upper())


def test_the_baseline_holds_on_the_reference_kernels(tmp_path):
    result = report("run", "smoke", "--check", *sets("kernels=reference"), cwd=tmp_path)
    assert {"key": "kernels", "reference": "numba", "run": "reference"} in result["environment"]


@pytest.mark.gpu
def test_the_baseline_holds_on_a_gpu(tmp_path):
    result = report("run", "smoke", "--check", "--device", "cuda", cwd=tmp_path)
    assert "device" in [change["key"] for change in result["environment"]]


def test_the_training_is_real(table):
    losses = table[table.kind == "loss"].value.tolist()
    assert len(losses) == 10
    assert losses[-1] < 0.7 * losses[0]
    assert (table[table.kind == "clip_coef"].value < 1).all()


def test_rows_are_logical_and_in_the_order_of_a_step(table):
    assert table["rank"].isna().all()
    assert table[table.step == 0].kind.unique().tolist() == ["weight", "cast_weight"]
    assert table[table.step == 10].kind.unique().tolist() == [
        kind for kind in KINDS if kind not in ("rollout", "activation", "buffer", *AFTER_A_STEP)
    ]
    step = table[table.step == 1]
    forward, backward = (step[step.kind == kind].name.tolist() for kind in ("compute_weight", "grad"))
    assert (forward[0], backward) == ("embedding.weight", forward[::-1])
    assert step[step.kind == "token_loss"].name.tolist() == [f"sequence.{index}" for index in range(10)]


def test_loss_hashes_cover_their_exact_values(table):
    for row in table[table.kind.isin(["loss", "token_loss"])].itertuples():
        values = row.value if row.kind == "loss" else row.values
        assert row.digest == xxhash.xxh3_128_hexdigest(np.array(values, "<f4").tobytes())


def test_checkpoint_rows_are_what_torch_reads_from_the_disk(smoke, table, tmp_path):
    dcp_to_torch_save(smoke.path.parent / "checkpoint", tmp_path / "whole.pt")
    saved = torch.load(tmp_path / "whole.pt")
    last = table[table.step == 10].set_index(["kind", "name"]).digest.sort_index()
    assert last["checkpoint"].to_dict() == {name: oracles.digest(tensor) for name, tensor in saved.items()}
    weights = {name.removeprefix("model."): tensor for name, tensor in saved.items() if name.startswith("model.")}
    assert last["weight"].to_dict() == {name: last["checkpoint", f"model.{name}"] for name in weights}
    assert last["cast_weight", "head.weight"] == oracles.digest(weights["head.weight"].bfloat16())
    elements = torch.cat([tensor.flatten() for tensor in weights.values()]).tolist()
    assert table[table.kind == "param_norm"].value.iloc[-1] == oracles.norm(elements)


def test_an_injected_fault_is_found_named_and_refused(tmp_path):
    assert (
        "stale-weights: the optimizer moved"
        in kit("run", "smoke", "--inject", "stale-weights", cwd=tmp_path, expect=1).stdout
    )
    result = report("compare", "runs/smoke-1", cwd=tmp_path, expect=1)
    assert result["first"] == {"step": 2, "kind": "compute_weight", "name": "embedding.weight", "rank": None}
    assert codes(result) == ["stale-weights"]
    assert (result["first_token"]["step"], result["first_token"]["index"]) == (2, [0])
    assert (
        "FAULTY"
        in kit(
            "compare",
            "runs/smoke-1",
            shutil.copytree(tmp_path / "runs/smoke-1", tmp_path / "copy"),
            cwd=tmp_path,
            expect=1,
        ).stdout
    )
    assert "injected" in kit("bless", "runs/smoke-1", "--reason", "why not", cwd=tmp_path, expect=2).stderr
    assert not (tmp_path / "baselines").exists()


def test_accuracy_mode_refuses_a_float_norm_before_step_one(tmp_path):
    result = kit("run", "smoke", *sets("components.norm=torch"), cwd=tmp_path, expect=2)
    assert "needs a reproducible norm" in result.stderr
    assert "step 1" not in result.stderr
    assert not list((tmp_path / "runs").iterdir())


def test_a_float_norm_runs_outside_accuracy_mode_but_gives_no_verdict(tmp_path):
    kit("run", "smoke", *sets("components.norm=torch", "accuracy_mode=false", "steps=1"), cwd=tmp_path)
    assert "reproducible norm" in kit("compare", "runs/smoke-1", cwd=tmp_path, expect=2).stderr


def test_native_numerics_have_a_baseline_for_each_environment(tmp_path):
    (tmp_path / "profiles").mkdir()
    (tmp_path / "profiles" / "text.txt").write_text("a stitch in time saves nine. " * 9)
    (tmp_path / "profiles" / "mine.toml").write_text(
        'steps = 2\nnumerics = "native"\n[data]\npath = "text.txt"\nglobal_batch = 3\n[parallel]\nranks = 2\n'
    )
    assert "no baseline" in kit("run", "mine", "--check", cwd=tmp_path, expect=2).stderr
    kit("bless", "runs/mine-1", "--reason", "first", cwd=tmp_path)
    fingerprint = report("doctor", cwd=tmp_path)["devices"]["cpu"]["key"]
    assert (tmp_path / "baselines" / "mine" / f"{fingerprint}.parquet").exists()
    kit("run", "mine", "--check", cwd=tmp_path)
    elsewhere = kit("run", "mine", "--check", cwd=tmp_path, env=OTHER_MACHINES["scalar"], expect=2)
    assert f"other environments: {fingerprint}" in elsewhere.stderr


@pytest.mark.usefixtures("warm_subprocesses")
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "run", "invariant", "--steps", "2"]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=theirs, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        screen = b""
        while b"2/2" not in screen:
            screen += os.read(ours, 1 << 16)
        assert b"RECORDED" in process.stdout.read()
    os.close(ours)
    assert "━" in screen.decode(errors="ignore")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["smok"], "Did you mean smoke?"),
        (["missing.toml"], "is not a file"),
        (["smoke", "--inject", "stale"], "no such fault"),
        (["smoke", *sets("data.path=nowhere.txt")], "nowhere.txt is not a file"),
        (["smoke", *sets("data.path=~no_such_user/x")], "not a usable path"),
        (["smoke", *sets("data.path=mine.txt")], "has 4 bytes"),
        (["smoke", *sets("parallel.ranks=3")], "3 does not divide by tp x gtp = 1 x 2 = 2"),
        (["smoke", "--out", "."], "not an empty folder"),
        (["smoke", "--out", "mine.txt"], "not an empty folder"),
        (
            ["invariant", "--out", "new", *sets('requires=["math:tau", "math:no_such"]')],
            "math:no_such cannot be loaded",
        ),
    ],
)
def test_bad_requests_leave_nothing_behind(arguments, message, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert message in kit("run", *arguments, cwd=tmp_path, expect=2).stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine.txt", "mine")]


def test_a_missing_gpu_is_an_error(tmp_path):
    result = kit("run", "invariant", "--device", "cuda", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}, expect=2)
    assert "sees no GPU" in result.stderr
