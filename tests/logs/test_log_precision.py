"""Each value counts to its last printed place."""

import numpy as np
import pytest

from program import SMOKE_BASELINE, answer, judge
from written_logs import ROWS, STEPS, first_of, moved, table


@pytest.mark.parametrize(
    ("name", "place"),
    [("swift", 1e-6), ("old trainer", 1e-4), ("trainer", 1e-3), ("torchtitan", 1e-5), ("nanogpt", 1e-4)],
)
def test_the_last_printed_place_counts(log, name, place):
    for other in (name, "loss file"):
        assert first_of(judge(log(name, moved(1, 8, 1.01 * place)), log(other))) == (8, "loss")


def test_formats_with_one_last_place_must_agree_in_it(log):
    decimals = log(table(STEPS, [f"{row[1]:.3f}" for row in moved(1, 8, 1e-3)]))
    assert first_of(judge(decimals, log("trainer"))) == (8, "loss")


def test_a_round_rate_is_not_taken_for_a_rounded_one(log):
    sides = [log(table(STEPS, [f"{row[1]},{rate}" for row in ROWS], "step,loss,lr")) for rate in (0.001, 0.0012)]
    assert first_of(judge(*sides)) == (1, "group.0")


def test_a_run_is_held_against_an_exact_log(log, baseline):
    losses = baseline.of_kind("loss")["value"].to_pylist()
    assert judge(SMOKE_BASELINE, log(table(range(10), losses)))["verdict"] == "identical"
    losses[3] = float(np.nextafter(np.float32(losses[3]), np.float32(0)))
    assert first_of(judge(SMOKE_BASELINE, log(table(range(10), losses)))) == (4, "loss")


def test_a_short_loss_is_a_rounded_one_and_a_short_rate_is_explained(log):
    def written(loss_form, rate_form, by=0.0):
        rows = [f"{0.6931 - step / 47 + by:{loss_form}},{1.1234e-3 * step:{rate_form}}" for step in range(1, 5)]
        return log(table(range(1, 5), rows, "step,loss,lr"))

    assert judge(written(".3f", ".4e"), written(".4f", ".4e"))["passed"]
    coarse = written(".2f", ".4e"), written(".4f", ".4e")
    assert "--atol 0.005" in answer("compare", *coarse, expect=2)["reason"]
    assert answer("compare", *coarse, "--atol", 0.005)["passed"]
    assert first_of(judge(written(".2f", ".4e"), written(".4f", ".4e", by=0.011))) == (1, "loss")
    assert "If they are rounded" in " ".join(judge(written(".4f", ".1e"), written(".4f", ".4e"))["notes"])
