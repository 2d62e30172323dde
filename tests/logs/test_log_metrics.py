"""Which of a log's labels are results, and what becomes of those that one side lacks."""

import dataclasses
import json
import shlex

import numpy as np
import pytest

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.logs.metric_names import is_result
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records.schema import Metadata
from program import answer, codes, judge, status_of, variant
from written_logs import (
    ROWS,
    STEPS,
    first_of,
    moved,
    passes,
    table,
    text_of,
)


def test_a_column_is_the_loss_only_when_it_is_named_so(log):
    export = log("Wall time,Step,Value\n" + "".join(f"1772.5,{step},{loss}\n" for step, loss, *_ in ROWS))
    assert judge(export, export)["passed"]
    assert "--rename '^value$=loss'" in answer("compare", export, log("swift"), expect=2)["reason"]
    assert answer("compare", export, log("nanogpt"), "--rename", "^value$=loss")["passed"]
    answer("compare", export, log("swift", moved(1, 2, 1e-3)), "--rename", "^value$=loss", expect=1)
    others = [log(table(STEPS, [f"0.1,{step}" for step in STEPS], f"step,lr,{name}")) for name in ("cost", "error")]
    assert not passes(*others)


def test_other_results_count_and_timings_do_not(log):
    def with_columns(accuracy, speed):
        return log(
            table(STEPS, [f"{row[1]},{accuracy},{speed},{speed}" for row in ROWS], "step,loss,acc,tokens/s,step_time")
        )

    assert judge(with_columns(0.5, 1), with_columns(0.5, 2))["passed"]
    assert first_of(judge(with_columns(0.5, 1), with_columns(0.75, 1))) == (1, "acc")
    (omitted,) = judge(with_columns(0.5, 1), log("nanogpt"))["coverage"]["left_out"]
    assert (omitted["ground"], omitted["run"], omitted["reference"]) == ("not_held", 9, 0)


def test_a_column_that_one_side_lacks_never_passes_unless_it_is_ignored(log):
    whole = log(table(STEPS, [f"{row[1]},1.2345" for row in ROWS], "step,loss,eval_loss"))
    lines = log("".join(json.dumps({"step": step, "loss": loss}) + "\n" for step, loss, *_ in ROWS))
    for other, status in ((log(table(STEPS, [row[1] for row in ROWS])), 1), (lines, 2)):
        assert status_of("compare", whole, other) == status_of("compare", other, whole) == status
        assert status_of("compare", whole, other, "--ignore", "eval_loss") == 0


@pytest.mark.parametrize(("label", "values"), [("sample", ("cat", "dog")), ("epoch", (1, 2))])
def test_other_text_or_counters_give_no_verdict(log, label, values):
    first, second = (log(table(STEPS, [f"{row[1]},{x}" for row in ROWS], f"step,loss,{label}")) for x in values)
    assert f"--ignore {label}" in answer("compare", first, second, expect=2)["reason"]
    assert answer("compare", first, second, "--ignore", label)["passed"]
    assert judge(log(first.read_text().replace(label, label.upper())), first)["passed"]


@pytest.mark.parametrize("name", ["json lines", "trainer"])
def test_a_final_score_without_a_step_counts(log, name):
    def ending_with(score, place):
        last = {"test_f1": score, "output_dir": place, "test_runtime": len(place)}
        return log(f"{text_of(name)}{json.dumps(last) if name == 'json lines' else last}\n")

    assert judge(ending_with(0.5, "again"), ending_with(0.5, "a"))["passed"]
    for other in (ending_with(0.75, "a"), log(name)):
        assert "test_f1" in answer("compare", other, ending_with(0.5, "a"), expect=2)["reason"]


def test_an_older_baseline_passes_without_the_results_that_it_took_for_timings(log, tmp_path):
    def saved(names):
        return log(table(STEPS, [f"{row[1]}{',1' * len(names)}" for row in ROWS], ",".join(["step,loss", *names])))

    record = open_one(saved([]))
    stored = {key: value for key, value in dataclasses.asdict(record.metadata).items() if key != "made_in_format"}
    stored["traits"] = stored.pop("details") | {"is_printed": stored.pop("holds") == "curves"}
    stored["traits"]["description"] = stored.pop("description")
    old = variant(dataclasses.replace(record, metadata=Metadata.from_json(stored)), tmp_path / "old").path
    assert judge(saved(["time_to_collision"]), old)["not_compared"] == {"run": 9, "reference": 0}
    assert first_of(judge(saved(["wer"]), old)) == (1, "wer")


def test_evaluations_are_apart_from_the_loss_and_none_may_be_missing(log):
    for name, line in (
        ("nanogpt", "step {}: train loss 9.0000, val loss {}\n"),
        ("torchtitan", "validate step:  {}  loss:  {}  memory:  2.11GiB\n"),
    ):
        first = text_of(name) + line.format(4, "9.1234")
        good = log(first + line.format(8, "8.1234"))
        assert judge(good, log("loss file"))["passed"]
        assert first_of(judge(log(first + line.format(8, "8.1235")), good)) == (8, "eval_loss")
        with pytest.raises(AccuracyKitError, match=r"no eval_loss for step 8"):
            judge(log(first), good)


def test_a_nan_is_a_fault_unless_it_is_a_norm_that_recovers(log):
    for rows, found in (
        (moved(1, 5, np.nan), ["non-finite"]),
        (moved(2, 9, np.inf), ["non-finite"]),
        (moved(2, 5, np.inf), []),
    ):
        for name in ("swift", "old trainer", "torchtitan"):
            assert codes(judge(log(name, rows), log(name, rows))) == found
            assert judge(log(name, rows), log(name))["verdict"] == "diverged"


@pytest.mark.parametrize(
    ("labels", "are_results"),
    [
        ("val_energy_mae val_ms_ssim val_duration val_energy train_speed_rmse eval_memory_accuracy cpu_loss", True),
        ("time_to_collision memory_bank_drift reward_per_token survival_time energy speed time_step run_length", True),
        ("train_wall wall_clock fps stepTime peakMemory vram_gb data_load_s reward_time timing_s/reward", False),
        ("eval_runtime eval_samples_per_second eval_mem_gpu_alloc_delta epoch_duration memory(GiB) iter_ms", False),
    ],
)
def test_a_result_may_be_named_like_a_measurement(labels, are_results):
    assert [label for label in labels.split() if is_result(label) != are_results] == []


def test_an_advised_flag_works_as_it_is_typed(log):
    def advice(*sides, flag):
        return flag, shlex.split(answer("compare", *sides, expect=2)["reason"].split(flag)[1])[0].rstrip(".,")

    odd = log(table(STEPS, [row[1] for row in ROWS], "step,ce_(it's_$(id))"))
    assert answer("compare", odd, log("nanogpt"), *advice(odd, log("nanogpt"), flag="--rename"))["passed"]
    sides = [log(text_of("json lines") + json.dumps({"step": step, "val_acc[top1]": 0.5}) + "\n") for step in (4, 8)]
    assert answer("compare", *sides, *advice(*sides, flag="--ignore"))["passed"]
