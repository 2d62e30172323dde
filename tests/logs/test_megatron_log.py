"""Megatron's printed log, against other logs, golden values and runs."""

import json

import numpy as np
import pytest

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from program import codes, judge, kit, report, variant
from text_variants import STRAYS, VARIANTS, each_line

STEPS = range(1, 13)
LOSSES = {step: float(np.float32(11 - step / 7)) for step in STEPS}
NORMS = {step: 1 + step / 7 for step in STEPS}
# The first one is printed as 8.333334E-04, because it passes through FP32.
RATES = {step: step / 7e5 for step in STEPS} | {1: 1e-3 * 5 / 6}


def line(step, first=None, losses=LOSSES, norms=NORMS, time=411.3, skipped=0, more=""):
    """Print as Megatron-LM's training_log does, with the losses summed in FP32 since the step `first`."""
    covered = range(first or step, step + 1)
    total = float(sum((np.float32(losses[index]) for index in covered), np.float32(0)))
    mean, rate = total / len(covered), float(np.float32(RATES[step]))
    loss = f" lm loss: {mean:.6E} | z_loss: {mean / 1024:.6E} |" if mean >= 0 else ""
    return (
        f" [2026-03-02 10:00:01.123456] iteration {step:8d}/{12:8d} | consumed samples: {step * 16:12d} |"
        f" elapsed time per iteration (ms): {time} | throughput per GPU (TFLOP/s/GPU): {time} |"
        f" learning rate: {rate:.6E} | global batch size:    16 |{loss}{more} loss scale: 1.0 |"
        f" grad norm: {norms[step]:.3f} | params norm: {100 + step / 7:.3f} |"
        f" number of skipped iterations: {skipped:3d} | number of nan iterations:   0 |\n"
    )


def lines(steps=STEPS, **options):
    return [line(step, **options) for step in steps]


def every_fourth(**options):
    return [line(1, **options), *(line(step, step - 3, **options) for step in (4, 8, 12))]


def moved(values, step, by):
    return values | {step: values[step] + by}


@pytest.fixture
def log(tmp_path):
    def write(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.log"
        path.write_text("".join(["training ...\n", *content, "[after training is done]\n"]))
        return path

    return write


@pytest.fixture
def run(baseline, tmp_path):
    """The rows that the Megatron adapter records. The log's rate is the next step's, and not the group's."""
    template = baseline.of_kind("loss").to_pylist()[0]
    rows = [
        template | {"step": step, "kind": kind, "name": name, "value": value, "digest": repr(value)}
        for step in STEPS
        for kind, name, value in [
            ("loss", "loss", LOSSES[step]),
            ("loss", "z_loss", LOSSES[step] / 1024),
            ("grad_norm", "grad_norm", NORMS[step]),
            ("lr", "group.0", (step - 1) / 7e5),
            ("lr", "logged", RATES[step]),
            ("param_norm", "param_norm", 100 + step / 7),
        ]
    ]
    return variant(baseline, tmp_path / "run", lambda _: rows, steps=12).path


def golden(path, steps=STEPS, losses=LOSSES):
    metrics = {
        "lm loss": losses,
        "z_loss": {step: LOSSES[step] / 1024 for step in STEPS},
        "learning-rate": RATES,
        "num-zeros": dict.fromkeys(STEPS, 7),
    }
    extent = {"start_step": steps[0], "end_step": 12, "step_interval": steps.step}
    document = {
        name: extent | {"values": {step: round(values[step], 5) for step in steps}} for name, values in metrics.items()
    }
    path.write_text(json.dumps(document))
    return path


def first_of(result):
    assert result["verdict"] == "diverged"
    return result["first"]["step"], result["first"]["name"]


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("lm loss: 9.714286E+00", "lm loss: 9.714287E+00", "loss"),
        ("z_loss: 9.486607E-03", "z_loss: 9.486608E-03", "z_loss"),
        ("1.285714E-05", "1.285715E-05", "group.0"),
        ("grad norm: 2.286", "grad norm: 2.287", "grad_norm"),
        ("params norm: 101.286", "params norm: 101.285", "param_norm"),
    ],
)
def test_each_value_counts_to_its_last_printed_place(log, run, old, new, name):
    good, text = log(lines()), "".join(lines(time=9.9))
    assert old in text
    for other in (good, run):
        result = judge(log(text), other)
        assert (result["verdict"], result["passed"], result["compared"]["steps"]) == ("within_tolerance", True, 12)
        bad = log(text.replace(old, new))
        assert first_of(judge(bad, other)) == first_of(judge(other, bad)) == (9, name)
        assert judge(bad, other, atol=2e-3)["passed"]


def test_every_field_but_the_timings_counts(log):
    text = "".join(lines())
    assert first_of(judge(log(text.replace("scale: 1.0", "scale: 2.0")), log(text))) == (1, "loss-scale")
    assert first_of(judge(log(lines(more=" drift: 3.5 |")), log(lines(more=" drift: 4.5 |")))) == (1, "drift")
    with pytest.raises(AccuracyKitError, match="differ in their global_batch_size"):
        judge(log(text.replace("size:    16", "size:    32")), log(text))


def test_validations_count(log, run):
    def validated(*losses):
        form = " validation loss at iteration 12{} | lm loss value: {:.6E} | lm loss PPL: 2.000000E+00 | \n"
        return log([*lines(), *map(form.format, ("", " on validation set", " on test set"), losses)])

    good = validated(1, 2, 3)
    assert judge(validated(1, 2, 3), good)["passed"]
    assert judge(run, good)["passed"]
    for losses, name in (((4, 2, 3), "eval_loss"), ((1, 4, 3), "eval_loss#2"), ((1, 2), "test_loss")):
        assert first_of(judge(validated(*losses), good)) == (12, name)


def test_golden_values_pair_with_a_log_and_with_the_logged_rate_of_a_run(log, run, tmp_path):
    for ours in (log(lines()), run):
        with pytest.raises(AccuracyKitError, match=r"prints group\.0 only to within 5e-06"):
            judge(ours, golden(tmp_path / "good"))
        result = judge(ours, golden(tmp_path / "good"), atol=5e-6)
        assert (result["passed"], result["compared"]["records"]) == (True, 36)
        assert first_of(judge(ours, golden(tmp_path / "bad", losses=moved(LOSSES, 9, 2e-5)))) == (9, "loss")


def test_the_losses_of_micro_batches_are_not_taken_for_other_losses(log, run, tmp_path):
    def twice(rows):
        return [row | {"name": "loss#2"} if row["name"] == "z_loss" else row for row in rows]

    with pytest.raises(AccuracyKitError, match="each rank or micro-batch"):
        judge(variant(open_one(run), tmp_path / "twice", twice).path, log(lines()))


def test_a_mean_is_held_against_the_same_mean(log, run, tmp_path):
    good, bad = log(every_fourth()), log(every_fourth(losses=moved(LOSSES, 10, 1e-4)))
    for other in (run, log(lines()), golden(tmp_path / "golden"), good):
        assert judge(good, other, only=["loss"])["passed"]
        assert judge(other, good, from_step=7, only=["loss"])["passed"]
        assert first_of(judge(other, bad)) == (12, "loss")
    assert any("mean" in note for note in judge(run, good)["notes"])


def test_a_mean_that_the_other_side_cannot_form_gives_no_verdict(log, tmp_path):
    for other in (golden(tmp_path / "sampled", range(4, 13, 4)), log([line(6, 1), line(12, 7)])):
        with pytest.raises(AccuracyKitError, match="cover different steps"):
            judge(log(every_fourth()), other)
        assert judge(log(every_fourth()), other, only=["lr"], atol=5e-6)["passed"]


def test_the_second_line_may_still_hold_the_first_step(log, run):
    unreset = [line(1), line(2, 1), *lines(STEPS[2:])]
    for other in (run, log(lines())):
        assert judge(log(unreset), other)["passed"]
    unreset[1] = line(2, 1, losses=moved(LOSSES, 2, 1e-4))
    for other in (run, log(lines())):
        assert first_of(judge(log(unreset), other)) == (2, "loss")


def test_a_restarted_log_is_one_training(log, run):
    loaded = "  successfully loaded checkpoint from /saves [ t 1/1, p 1/1 ] at iteration {}\n".format
    for content in (
        [*lines(STEPS[:8]), line(6), line(7, 6), *lines(STEPS[7:])],
        [*lines(STEPS[:5]), loaded(5), line(6), line(7, 6), *lines(STEPS[7:])],
        [line(1), line(4, 1), loaded(5), line(6), line(8, 6), line(12, 9)],
        [line(1), line(4, 1), line(8, 5), line(5), line(8, 5), line(12, 9)],
        ["  log_interval ....... 4\n", line(4, 1), loaded(6), line(8, 7), line(12, 9)],
        [copy for each in every_fourth() for copy in (each, each)],
    ):
        assert judge(log(content), run)["passed"]
    with pytest.raises(AccuracyKitError, match=r"iteration 6 has the loss .* in line 7 it has"):
        judge(log([*lines(STEPS[:8]), *lines(STEPS[5:], losses=moved(LOSSES, 6, 1e-4))]), run)


def test_a_nan_is_red_although_megatron_leaves_its_loss_out(log, run):
    broken = log(lines(losses=moved(LOSSES, 12, np.nan), norms=moved(NORMS, 12, np.nan)))
    result = judge(broken, broken)
    assert (result["passed"], codes(result)) == (False, ["non-finite"])
    assert first_of(judge(broken, run)) == (12, "loss")


def test_a_skipped_step_has_no_loss_and_may_overflow(log, run):
    skipping = lines()
    skipping[4] = line(5, losses=LOSSES | {5: 0.0}, norms=NORMS | {5: np.inf}, skipped=1)
    assert judge(log(skipping), log(skipping))["passed"]
    assert judge(log(skipping), run)["passed"]
    assert first_of(judge(log(skipping), log(lines()))) == (5, "skipped-iterations")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lines(STEPS[:8]), "is shorter"),
        ([*lines(STEPS[:4]), *lines(STEPS[5:])], "for step 5"),
        ([line(1), line(2, 1), line(4, 3), line(8, 7), line(10, 9), line(12, 11)], "for steps 5 to 7"),
        (lines(losses=LOSSES | {5: -1.0}), "no loss for step 5"),
        ([*lines(STEPS[:11]), line(12)[:230]], "line 13.*cut short"),
        ([*lines(STEPS[:11]), line(12)[60:]], "line 13.*cut short"),
        ([*lines(STEPS[:11]), line(12).replace("grad norm: 2", "grad norm: [rank1]: 2")], "line 13.*one number"),
        ([*lines(STEPS[:11]), line(12, more=" lm loss: 1.0 |")], "line 13.*name of its own"),
    ],
)
def test_a_log_with_something_missing_gives_no_verdict(log, run, content, cause):
    for sides in ((log(content), run), (run, log(content))):
        with pytest.raises(AccuracyKitError, match=cause):
            judge(*sides)


MESSY = VARIANTS | {"srun": each_line("15: {}"), "no-break spaces": lambda text: text.replace(" ", "\xa0").encode()}


@pytest.mark.parametrize("name", [name for name in MESSY if name != "utf-16 without a mark"])
def test_the_way_that_it_was_saved_changes_nothing(log, name, tmp_path):
    (tmp_path / "messy").write_bytes(MESSY[name]("".join(lines())))
    result = judge(tmp_path / "messy", log(lines()))
    assert (result["passed"], result["compared"]["records"]) == (True, 84)


@pytest.mark.parametrize("stray", STRAYS)
def test_a_stray_byte_in_a_value_is_an_error(log, stray, tmp_path):
    (tmp_path / "bad").write_bytes("".join(lines()).encode().replace(b"2.286", b"2.2" + stray + b"86"))
    with pytest.raises(AccuracyKitError, match="line 9"):
        judge(tmp_path / "bad", log(lines()))


def test_a_blessed_log_keeps_its_precision_and_its_means(log, run, tmp_path):
    kit("bless", log(every_fourth()), "--name", "gpt", "--reason", "The release", cwd=tmp_path)
    assert report("compare", run, "--name", "gpt", cwd=tmp_path)["passed"]
    bad = log(lines(losses=moved(LOSSES, 10, 1e-4)))
    assert first_of(report("compare", bad, "--name", "gpt", cwd=tmp_path, expect=1)) == (12, "loss")
