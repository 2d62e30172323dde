"""Each training of the zoo writes the same bytes alone and recorded."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import local_ray
import warm
from accuracy_kit.checks import findings_of
from accuracy_kit.readers.runs import open_record
from program import judge, kit, report, sets
from sweeps import cases

ZOO = str(Path(__file__).with_name("zoo.py"))
TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")


def written(folder):
    return {path.name: path.read_bytes() for path in (folder / "written").iterdir()}


def harmless(folder, case, *launcher, flags=(), expect=0, env=None, cold=False):
    """The record, once the recorded training has written what the one alone did."""
    alone, recorded, command = folder / "alone", folder / "recorded", [sys.executable, *launcher, ZOO, case]
    alone.mkdir(), recorded.mkdir()
    variables = os.environ | (env or {}) if cold else warm.environment(env)
    result = subprocess.run(command, cwd=alone, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kit("run", "--out", "run", *flags, "--", *command, cwd=recorded, expect=expect, env=env, quoting=True, cold=cold)
    assert written(recorded) == written(alone) != {}
    return open_record(recorded / "run")


def again(folder, case, *launcher, **options):
    kit("run", "--out", "again", "--", sys.executable, *launcher, ZOO, case, cwd=folder / "recorded", **options)
    return folder / "recorded" / "again", folder / "recorded" / "run"


def names(record, kind):
    return set(record.of_kind(kind)["name"].to_pylist())


def unseen(record):
    return [gap["kind"] for gap in record.metadata.unseen]


@pytest.mark.parametrize(
    "case",
    cases(
        ["patches_over_the_recorders", "modes_that_count", "worker_that_leaves_at_once", "worker_of_a_pool"],
        ["compiled_with_breaks", "traced_and_pickled"],
    ),
)
def test_the_training_runs_as_written_and_its_record_is_whole(case, tmp_path):
    record = harmless(tmp_path, case)
    assert (record.metadata.steps, findings_of(record), unseen(record)) == (4, [], [])


def test_a_replaced_loss_stays_runs_once_and_shows(tmp_path):
    record = harmless(tmp_path, "replaced_loss")
    assert json.loads(written(tmp_path / "recorded")["facts-0.json"]) == {"calls": 4, "is_kept": True}
    assert (unseen(record), len(record.of_kind("token_loss"))) == ([], 4)
    assert judge(*again(tmp_path, "plain"))["first_loss"]["step"] == 1


def test_a_loss_that_is_not_torchs_is_never_run_again_and_its_tokens_are_unseen(tmp_path):
    assert unseen(harmless(tmp_path, "loss_that_overwrites_its_logits")) == ["token_loss"]


def test_an_operator_with_no_deterministic_path_runs_and_is_named(tmp_path):
    assert harmless(tmp_path, "no_deterministic_path").metadata.nondeterministic == ["put_"]
    sides = again(tmp_path, "no_deterministic_path", env={"SCALE": "2", "WARNINGS": "ignore"})
    assert open_record(sides[0]).metadata.nondeterministic == ["put_"]
    assert "other bits in every run: put_" in kit("compare", *sides, cwd=tmp_path, expect=1).stdout


def test_memory_that_is_gone_is_not_read(tmp_path):
    record = harmless(tmp_path, "sleeping_engine")
    copies = [row["step"] for row in record.of_kind("weight").to_pylist() if row["name"] == "copy0.0.weight"]
    assert (record.metadata.steps, copies) == (4, [0, 1])


@pytest.mark.sweep
@pytest.mark.parametrize("launcher", [(), TWO_RANKS], ids=["alone", "in FP8 under FSDP2"])
def test_torchao_is_recorded_by_its_inner_tensors(launcher, tmp_path):
    record = harmless(tmp_path, "optimizer_in_8_bits", *launcher)
    assert (findings_of(record), unseen(record)) == ([], [])
    assert names(record, "optimizer") >= {f"0.weight.exp_avg/{inner}" for inner in ("codes", "scale", "qmap")}
    whole = {(row["name"], *row["shape"]) for row in record.rows.to_pylist() if row["rank"] is None}
    assert whole >= {("0.weight", 256, 64), ("0.weight.exp_avg/codes", 256, 64)}
    assert judge(*again(tmp_path, "optimizer_in_8_bits", *launcher))["passed"]


@pytest.mark.sweep
@pytest.mark.long
def test_zero_3_keeps_its_record_when_the_script_destroys_its_groups(tmp_path):
    record = harmless(tmp_path, "zero_3_with_teardown", *TWO_RANKS, flags=sets("record.every=3"))
    assert (record.metadata.adapter, record.metadata.ranks, findings_of(record)) == ("deepspeed", 2, [])
    assert sorted(set(record.of_kind("weight")["step"].to_pylist())) == [0, 3, 4]


@pytest.mark.sweep
def test_rays_workers_make_one_record_and_have_repeatable_seeds_of_their_own(tmp_path):
    options = {"cold": True, "env": local_ray.variables(tmp_path)}
    record = harmless(tmp_path, "workers_of_ray", flags=sets("record.every=3"), **options)
    assert (record.metadata.ranks, record.metadata.steps, findings_of(record)) == (2, 8, [])
    assert sorted(set(record.of_kind("weight")["step"].to_pylist())) == [0, 3, 6, 8]
    drawn = tmp_path / "recorded" / "unseeded.json"
    first = json.loads(drawn.read_text())
    again(tmp_path, "workers_of_ray", **options)
    assert json.loads(drawn.read_text()) == first
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("case", "env"), [("worker_that_is_killed", {}), ("worker_that_leaves_at_once", {"STATUS": "3"})]
)
def test_a_worker_that_fails_gives_no_verdict_though_its_parent_does_not_mind(case, env, tmp_path):
    kit("run", "--out", "run", "--", sys.executable, ZOO, case, cwd=tmp_path, expect=2, env=env)
    assert not open_record(tmp_path / "run").metadata.finished


@pytest.mark.parametrize(
    ("case", "env", "cause"),
    [
        ("unreadable_state", {}, "a Opaque holds its elements neither"),
        ("offloaded_state", {"RECORDER": "1"}, "the memory of 0.weight.extra is freed"),
        ("state_that_raises", {}, "ZeroDivisionError"),
        ("handler_that_raises", {}, "a signal's handler raised Preempted"),
    ],
)
def test_an_error_of_the_recorders_leaves_the_training_running_and_gives_no_verdict(case, env, cause, tmp_path):
    record = harmless(tmp_path, case, expect=2, env=env)
    assert not record.metadata.finished
    assert cause in record.metadata.failure
    assert "hunter2" not in record.metadata.failure


def test_a_training_whose_recorder_failed_still_stops_where_it_was_asked_to(tmp_path):
    command = ["--steps", 3, "--out", "run", "--", sys.executable, ZOO, "unreadable_state"]
    assert "the recorder failed" in report("run", *command, cwd=tmp_path, expect=2)["reason"]
    printed = (tmp_path / "run" / "logs" / "command.log").read_text()
    assert ("step 3" in printed, "step 4" in printed) == (True, False)
