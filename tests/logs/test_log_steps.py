"""Which steps, means and rates a log's lines stand for, and which are missing."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

from accuracy_kit.errors import AccuracyKitError
from program import answer, judge, status_of
from written_logs import (
    ROWS,
    STEPS,
    first_of,
    moved,
    passes,
    some_of_new,
    table,
    text_of,
)


@pytest.mark.parametrize("name", some_of_new("trainer", "json lines", "torchtitan"))
def test_a_log_that_lacks_a_line_or_is_a_step_off_never_passes(log, name):
    ahead = [(step, *later[1:]) for step, later in zip(STEPS, [*ROWS[1:], ROWS[0]], strict=True)]
    renumbered = [] if "trainer" in name else [[(step + 2, *values) for step, *values in ROWS]]
    others = [log(name), log("loss file")]
    for rows in [*(ROWS[:index] + ROWS[index + 1 :] for index in (0, 1, 4, 7, 8)), ahead, *renumbered]:
        faulty = log(name, rows)
        for other in others:
            assert not passes(faulty, other)
            assert not passes(other, faulty)


def test_a_missing_line_of_a_short_log_is_not_sampling(log):
    for index in range(5):
        assert not passes(log("torchtitan", ROWS[:index] + ROWS[index + 1 : 5]), log("swift", ROWS[:5]))


def test_a_shift_is_named_and_never_assumed(log):
    # Its steps 1, 3, 5 and 7 count from 0, which nothing shows.
    sampled, whole = log(table(range(1, 9, 2), [row[1] for row in ROWS[1::2]])), log("torchtitan")
    for sides in ((sampled, whole), (whole, sampled)):
        assert "--shift 1" in answer("compare", *sides, expect=2)["reason"]
        sides += ("--shift", 1, "--only", "loss")
        assert "--log-every 2" in answer("compare", *sides, expect=2)["reason"]
        assert answer("compare", *sides, "--log-every", 2)["compared"]["steps"] == 4
    ahead = log("torchtitan", [(step, *later[1:]) for step, later in zip(STEPS, [*ROWS[1:], ROWS[0]], strict=True)])
    assert "match if 1 is added" in " ".join(answer("compare", ahead, whole, expect=1)["notes"])
    assert "Drop it" in answer("compare", ahead, whole, "--shift", 1, expect=2)["reason"]


def test_the_next_steps_rate_is_named_and_never_assumed(log):
    late = [(*row[:3], (row[0] + 1) / 7e3) for row in ROWS]
    sides = log("megatron", late), log("swift")
    assert "--next-rate run" in answer("compare", *sides, expect=2)["reason"]
    assert answer("compare", *sides, "--next-rate", "run")["compared"]["records"] == 26
    answer("compare", *sides, "--next-rate", "reference", expect=1)
    constant = [(*row[:3], 0.5) for row in ROWS]
    assert first_of(judge(log("swift", [(*ROWS[0][:3], 0.25), *constant[1:]]), log("swift", constant))) == (
        1,
        "group.0",
    )


def test_log_every_numbers_lines_and_explains_a_single_stride(log):
    means = [
        (step, np.mean([row[1] for row in ROWS[step - 3 : step]]).item(), *ROWS[step - 1][2:]) for step in (3, 6, 9)
    ]
    for sampled, every in ((log("old trainer", means), 3), (log("torchtitan", [ROWS[0], ROWS[8]]), 9)):
        assert "--log-every N" in answer("compare", sampled, log("swift"), expect=2)["reason"]
        assert answer("compare", sampled, log("swift"), "--log-every", every)["passed"]
        answer("compare", sampled, log("swift", moved(1, 9, 0.01)), "--log-every", every, expect=1)


def test_an_evaluation_cannot_stand_in_for_losses_at_different_steps(log):
    def every(steps):
        return log(table(steps, [f"{ROWS[step - 1][1]}," for step in steps], "step,loss,val_loss") + "8,,9.5\n")

    with pytest.raises(AccuracyKitError, match="no step in common for loss"):
        judge(every([3, 6, 9]), every([4, 8]))


def test_a_resumed_log_needs_from_step(log):
    for name in ("swift", "trainer"):
        sides = log(name, ROWS[2:]), log("torchtitan")
        answer("compare", *sides, expect=2)
        assert answer("compare", *sides, "--from-step", 3)["compared"]["steps"] == 7


def test_the_steps_after_a_trainers_last_line_show_in_its_train_loss(log):
    def state(overall, last_step=10):
        history = [{"step": step, "loss": loss} for step, loss, *_ in ROWS[2::3]]
        history.append({"step": last_step, "train_loss": overall})
        return log(json.dumps({"global_step": last_step, "logging_steps": 3, "log_history": history}))

    def printed(overall):
        return log(text_of("trainer", ROWS[2::3]) + str({"train_runtime": "1", "train_loss": overall}) + "\n")

    assert any("no loss after step 9" in note for note in judge(state(9.51234), state(9.51234))["notes"])
    assert judge(printed("9.512"), state(9.51234), only=["loss"])["passed"]
    for other in (state(9.51244), state(float("nan")), printed("9.513")):
        assert "--ignore train_loss" in answer("compare", other, state(9.51234), expect=2)["reason"]
        assert answer("compare", other, state(9.51234), "--ignore", "train_loss", "--only", "loss")["passed"]
    assert not passes(state(4.5, last_step=9), state(9.5, last_step=9))


@pytest.mark.parametrize("form", ["csv", "json"])
@pytest.mark.parametrize(
    ("column", "blank", "others", "cause"),
    [
        ("loss", slice(7, None), ["lr"], "no loss for steps 8 to 9"),
        ("loss", slice(7, None), [], "no loss for steps 8 to 9"),
        ("grad_norm", slice(None), ["grad_norm"], "no grad_norm for steps 1 to 9"),
    ],
)
def test_a_nan_that_pandas_saved_as_a_blank_never_passes(log, tmp_path, form, column, blank, others, cause):
    def saved(frame):
        return log(frame.to_csv(index=False) if form == "csv" else frame.to_json(orient="records", lines=True))

    frame = pd.DataFrame(ROWS, columns=["step", "loss", "grad_norm", "lr"])[["step", "loss", *others]]
    healthy = saved(frame)
    frame.loc[blank, column] = np.nan
    for sides in itertools.permutations((saved(frame), healthy)):
        assert cause in answer("compare", *sides, expect=2)["reason"]
    assert status_of("bless", saved(frame), "--name", "a", "--baselines", tmp_path / "b", "--reason", "First") == 2


def test_logs_that_were_guessed_to_count_differently_say_so(log):
    whole, resumed = log(table(range(6), [9.1, 8.2, 7.3, 6.4, 5.5, 4.6])), log(table([3, 4, 5], [6.3, 5.4, 4.4]))
    for sides, by in (((resumed, whole), 1), ((whole, resumed), -1)):
        assert f"--shift {by}." in answer("compare", *sides, "--from-step", 4, expect=2)["reason"]
        assert answer("compare", *sides, "--from-step", 4, "--shift", by, expect=1)["first"]["step"] == 4
