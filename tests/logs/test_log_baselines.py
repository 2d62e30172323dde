"""A baseline keeps what was said of its log, and those that an earlier release stored give the same verdicts."""

import json
from pathlib import Path

import numpy as np
import pytest

from program import answer, status_of
from written_logs import PATTERN, ROWS, first_of, moved, table, text_of

STORED = Path(__file__).parent / "format_3"


def means(rows):
    return table([3, 6, 9], [np.mean([row[1] for row in rows[step - 3 : step]]) for step in (3, 6, 9)])


def late_rates(rows):
    return table(range(1, 10), [f"{row[1]},{(row[0] + 1) / 7e3}" for row in rows], "step,loss,lr")


TOLD = {
    "pattern": (lambda rows: text_of("own", rows), ["--pattern", PATTERN]),
    "shift": (lambda rows: table(range(1, 9, 2), [row[1] for row in rows[1::2]]), ["--shift", 1, "--log-every", 2]),
    "lines": (lambda rows: "".join(f'{{"loss": {row[1]}}}\n' for row in rows[2::3]), ["--log-every", 3]),
    "means": (means, ["--averaged"]),
    "rates": (late_rates, ["--next-rate", "reference"]),
}


@pytest.mark.parametrize("name", TOLD)
def test_a_later_comparison_needs_no_flag_again(log, name, tmp_path, capsys):
    write, flags = TOLD[name]
    named, other = ("--name", "old", "--baselines", tmp_path), "json lines" if name == "rates" else "loss file"
    assert status_of("compare", log(other), log(write(ROWS))) == 2
    assert status_of("bless", log(write(ROWS)), *named, *flags, "--reason", "The first") == 0
    assert status_of("show", "old", "--baselines", tmp_path) == 0
    assert f"read with {flags[0]}" in capsys.readouterr().out
    for good, bad in ((write(ROWS), write(moved(1, 6, 0.01))), (text_of(other), text_of(other, moved(1, 6, 0.01)))):
        assert answer("compare", log(good), *named)["passed"]
        assert first_of(answer("compare", log(bad), *named, expect=1)) == (6, "loss")
    # To name the side that logs the next rate is to say that the other does not.
    answer("compare", log(write(ROWS)), *named, *flags, expect=int(name == "rates"))


def test_another_option_makes_another_baseline_and_a_misplaced_one_is_refused(log, tmp_path, capsys):
    arguments = "--name", "old", "--baselines", tmp_path, "--reason", "The first"
    for flags, word in (((), "BLESSED"), (("--step-loss", "sum"), "BLESSED"), (("--step-loss", "sum"), "UNCHANGED")):
        assert status_of("bless", log("tsv"), *arguments, *flags) == 0
        assert capsys.readouterr().out.startswith(word)
    assert answer("show", "old", "--baselines", tmp_path)["traits"]["options"]["step_loss"] == "sum"
    assert "Drop it" in answer("show", log("torchtitan"), "--shift", 1, expect=2)["reason"]


def golden(rows):
    return json.dumps({"lm loss": {"step_interval": 1, "values": {row[0]: round(row[1], 5) for row in rows}}})


EARLIER = {
    **{name: lambda rows, name=name: text_of(name, rows) for name in ("swift", "trainer", "megatron", "own")},
    "epochs": lambda rows: table(range(9), [f"{row[1]:.4f},best" for row in rows], "epoch,loss,note"),
    "golden": golden,
}


@pytest.mark.parametrize("name", EARLIER)
def test_a_baseline_of_an_earlier_release(log, name):
    named = "--name", name, "--baselines", STORED
    for write in (EARLIER[name], lambda rows: text_of("loss file", rows)):
        assert answer("compare", log(write(ROWS)), *named)["compared"]["steps"] == 9
        assert first_of(answer("compare", log(write(moved(1, 6, 0.01))), *named, expect=1)) == (6, "loss")
