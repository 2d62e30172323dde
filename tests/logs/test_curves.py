"""Golden values and loss files, against each other and against a run."""

import json

import numpy as np
import pytest

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.logs.model import SCALAR_KINDS
from accuracy_kit.readers.registry import open_one
from program import SMOKE_BASELINE, judge, kit, report, status_of, variant
from text_variants import STRAYS, VARIANTS

LOSSES = [float(np.float32(9 - step / 7)) for step in range(1, 11)]


def golden(path, losses=LOSSES, steps=range(1, 11), time=0.5, **metrics):
    def entry(values):
        by_step = {step: values[step - 1] for step in steps}
        return {"start_step": 1, "end_step": max(steps), "step_interval": 1, "values": by_step}

    rounded = [loss if loss == "nan" else round(loss, 5) for loss in losses]
    document = {"lm loss": rounded, "iteration-time": [time] * 10, "mem-allocated-bytes": [time] * 10, **metrics}
    path.write_text(json.dumps({metric: entry(values) for metric, values in document.items()}, indent=1) + "\n")
    return path


def loss_file(path, losses=LOSSES, form="{!r}"):
    path.write_text("".join(f"{step} {form.format(loss)}\n" for step, loss in enumerate(losses, 1)))
    return path


def test_golden_values_are_never_identical_and_their_last_decimal_counts(tmp_path):
    reference = golden(tmp_path / "a")
    same = judge(golden(tmp_path / "b", time=9), reference)
    assert (same["verdict"], same["passed"], same["compared"]) == (
        "within_tolerance",
        True,
        {"steps": 10, "records": 10},
    )
    assert "rounded to 5 decimals" in same["approximations"][0]
    moved = golden(tmp_path / "c", ["nan"] * 3 + [loss + 1e-5 for loss in LOSSES[3:]])
    result = judge(moved, reference)
    assert (result["verdict"], result["first"]["step"]) == ("diverged", 4)
    assert result["steps_only_in"] == {"run": 0, "reference": 3}
    assert judge(moved, reference, atol=2e-5, from_step=4)["differing"]["within_tolerance"] == 7
    assert judge(golden(tmp_path / "d", **{"num-zeros": [1] * 10}), reference)["verdict"] == "diverged"


def test_both_layouts_and_sampled_steps_line_up(tmp_path):
    entry = {"start_step": 0, "end_step": 10, "step_interval": 5, "values": [round(LOSSES[i], 5) for i in (0, 5)]}
    (tmp_path / "old").write_text(json.dumps({"lm loss": entry}))
    result = judge(golden(tmp_path / "new"), tmp_path / "old")
    assert (result["passed"], result["compared"]["steps"], result["steps_only_in"]["run"]) == (True, 2, 8)
    assert "sampled" in result["approximations"][-1]


def test_loss_files_are_exact_unless_they_were_rounded(tmp_path):
    reference = loss_file(tmp_path / "a")
    assert judge(loss_file(tmp_path / "b"), reference)["verdict"] == "identical"
    nudged = [*LOSSES[:9], float(np.nextafter(np.float32(LOSSES[9]), np.float32(0)))]
    assert judge(loss_file(tmp_path / "c", nudged), reference)["first"]["step"] == 10
    for rounded in (loss_file(tmp_path / "d", form="{:.4f}"), golden(tmp_path / "e")):
        assert judge(rounded, reference)["verdict"] == judge(rounded, rounded)["verdict"] == "within_tolerance"
        assert judge(rounded, loss_file(tmp_path / "f", [loss + 2e-4 for loss in LOSSES]))["verdict"] == "diverged"


@pytest.mark.parametrize("form", ["{:.9g}", "{:.10f}", "{!s}", "{:g}", "{:e}"])
def test_the_way_that_losses_are_printed_is_no_divergence(form, tmp_path):
    losses = np.array([10.5 - step / 7 for step in range(10)], np.float32)
    result = judge(loss_file(tmp_path / "a", losses, form), loss_file(tmp_path / "b", losses.tolist()))
    assert result["verdict"] == ("within_tolerance" if form in ("{:g}", "{:e}") else "identical")


def test_golden_values_of_a_run_that_died_give_no_verdict(tmp_path):
    dead = golden(tmp_path / "dead", LOSSES[:3] + ["nan"] * 7, **{"learning-rate": [1] * 10})
    for reference, steps in ((golden(tmp_path / "whole"), None), (dead, 10)):
        with pytest.raises(AccuracyKitError, match="is shorter"):
            judge(dead, reference, steps=steps)


def test_a_run_is_held_against_either_and_they_can_be_blessed(baseline, tmp_path):
    losses = baseline.of_kind("loss")["value"].to_pylist()
    assert judge(SMOKE_BASELINE, loss_file(tmp_path / "losses", losses))["verdict"] == "identical"
    kit("bless", golden(tmp_path / "g", losses), "--name", "theirs", "--reason", "Theirs", cwd=tmp_path)
    result = report("compare", SMOKE_BASELINE, "--name", "theirs", cwd=tmp_path)
    assert (result["verdict"], result["not_compared"]["run"]) == ("within_tolerance", len(baseline.rows) - 10)
    kit("bless", "g", "--name", "other", "--reason", "Theirs", cwd=tmp_path)
    unblessed = variant(baseline, tmp_path / "run", name="other")
    assert "has no baseline" in kit("compare", unblessed.path, cwd=tmp_path, expect=2).stderr
    assert "--name" in kit("bless", "g", "--reason", "Theirs", cwd=tmp_path, expect=2).stderr
    assert "rounded to 5 decimals" in kit("show", "g", cwd=tmp_path).stdout


@pytest.mark.parametrize("make", [golden, loss_file])
@pytest.mark.parametrize("mess", VARIANTS)
def test_files_as_people_save_them(make, mess, tmp_path):
    clean = make(tmp_path / "clean")
    (tmp_path / "messy").write_bytes(VARIANTS[mess](clean.read_text()))
    if mess in ("stray bytes", "utf-16 without a mark"):  # a byte after a number may have been its last digit
        with pytest.raises(AccuracyKitError, match=r"invalid or control byte.*save it as UTF-8"):
            judge(tmp_path / "messy", clean)
        return
    result = judge(tmp_path / "messy", clean)
    assert (result["verdict"], result["compared"]) == (judge(clean, clean)["verdict"], {"steps": 10, "records": 10})


@pytest.mark.parametrize("make", [golden, loss_file])
@pytest.mark.parametrize("stray", STRAYS)
@pytest.mark.parametrize("before", [b"8.85", b"8.42", b"7.57"], ids=["first", "middle", "last"])
def test_a_stray_byte_in_a_number_gives_no_verdict(make, stray, before, tmp_path):
    (tmp_path / "b").write_bytes(make(tmp_path / "a").read_bytes().replace(before, before + stray))
    with pytest.raises(AccuracyKitError, match=r"line \d+: .* invalid or control byte"):
        judge(tmp_path / "b", tmp_path / "a")


def only_at(path, steps, interval=1):
    """Golden values that declare ten steps or, with no interval, a loss file."""
    if interval is None:
        path.write_text("".join(f"{step} {LOSSES[step - 1]}\n" for step in steps))
    else:
        values = {step: round(loss, 5) if step in steps else "nan" for step, loss in enumerate(LOSSES, 1)}
        entry = {"start_step": 1, "end_step": 10, "step_interval": interval, "values": values}
        path.write_text(json.dumps({"lm loss": entry}))
    return path


@pytest.mark.parametrize(
    ("steps", "interval", "cause"),
    [
        ([1, 10], 1, "no loss for steps 2 to 9"),
        ([1, 2], 1, "no loss for steps 3 to 10|is shorter"),
        ([9, 10], 1, "--from-step 9"),
        ([1, 2, 3, 4, 6, 7, 8, 9, 10], 1, "no loss for step 5"),
        ([2, 4, 6, 8, 10], 1, "no loss for step 3"),
        ([1, 2, 4, 8, 10], 2, "no loss for steps 5 to 7"),
        ([1, 10], None, "no loss for steps 2 to 9"),
        ([1, 2, 3, 5, 6, 7, 8, 9, 10], None, "no loss for step 4"),
        ([9, 10], None, "--from-step 9"),
    ],
)
def test_a_gap_that_nothing_explains_gives_no_verdict(steps, interval, cause, tmp_path):
    gapped = only_at(tmp_path / "gapped", steps, interval)
    for whole in (golden(tmp_path / "golden"), loss_file(tmp_path / "losses"), SMOKE_BASELINE):
        for sides in ((gapped, whole), (whole, gapped)):
            with pytest.raises(AccuracyKitError, match=cause):
                judge(*sides)


@pytest.mark.parametrize(
    ("steps", "interval", "scope"),
    [
        ([1, 5, 10], 5, {}),
        ([6, 7, 8, 9, 10], 1, {"from_step": 6}),
        ([6, 8, 10], 2, {"from_step": 6}),
        ([1, 2, 4, 6, 8, 10], None, {"log_every": 2}),
        ([9, 10], 1, {"from_step": 9}),
        ([1, 2, 9, 10], 1, {"steps": 2}),
        ([1, 2, 9, 10], None, {"from_step": 9}),
    ],
)
def test_sampling_a_resume_or_the_scope_explains_a_gap(steps, interval, scope, tmp_path):
    sides = only_at(tmp_path / "gapped", steps, interval), loss_file(tmp_path / "whole")
    if scope:
        assert status_of("compare", *sides) == status_of("compare", *reversed(sides)) == 2
    assert judge(*sides, **scope)["passed"]
    assert judge(*reversed(sides), **scope)["passed"]


@pytest.mark.parametrize(("steps", "interval", "status"), [([1, 2, 4, 6, 8, 10], 2, 0), ([1, 10], 1, 2)])
def test_a_baseline_of_the_first_release_is_sampled_where_its_steps_are_even(steps, interval, status, tmp_path):
    stored = variant(
        open_one(only_at(tmp_path / "a", steps, interval)),
        tmp_path / "old",
        details={"kinds": SCALAR_KINDS, "declares_end": True},
    )
    assert status_of("compare", golden(tmp_path / "whole"), stored.path) == status


def test_a_resume_starts_every_metric_and_a_gap_stays_in_a_baseline(tmp_path):
    whole = golden(tmp_path / "whole", **{"grad-norm": [1] * 10})
    late = golden(tmp_path / "late", **{"grad-norm": ["nan"] * 2 + [1] * 8})
    for other in (whole, late):
        with pytest.raises(AccuracyKitError, match="no grad_norm for steps 1 to 2"):
            judge(late, other)
    assert judge(late, whole, ignore=["grad_norm"])["passed"]
    assert judge(late, whole, only=["loss"])["passed"]
    assert judge(late, loss_file(tmp_path / "losses"))["passed"]
    stored = variant(open_one(late), tmp_path / "stored")
    assert status_of("compare", whole, stored.path) == 2


def test_a_metric_without_any_value_is_named_and_is_a_gap(tmp_path):
    empty = golden(tmp_path / "empty", **{"grad-norm": ["nan"] * 10})
    for other in (empty, golden(tmp_path / "without"), SMOKE_BASELINE):
        assert "not compared, since no step has a value: grad_norm" in judge(empty, other)["notes"]
    whole = golden(tmp_path / "whole", **{"grad-norm": [1] * 10})
    for sides in ((empty, whole), (whole, empty)):
        with pytest.raises(AccuracyKitError, match="no grad_norm for steps 1 to 10"):
            judge(*sides)
    lossless = golden(tmp_path / "lossless", ["nan"] * 10, **{"grad-norm": [1] * 10})
    with pytest.raises(AccuracyKitError, match="nothing to compare"):
        judge(lossless, lossless)


@pytest.mark.parametrize("norms", [["nan"] * 10, [1, "nan", *[1] * 8], [*[1] * 9, "nan"]])
def test_a_file_with_a_gap_is_not_blessed(norms, tmp_path, capsys):
    file, folder = golden(tmp_path / "gapped", **{"grad-norm": norms}), tmp_path / "baselines"
    assert status_of("bless", file, "--name", "theirs", "--reason", "Theirs", "--baselines", folder) == 2
    assert ("lacks grad_norm" in capsys.readouterr().err, folder.exists()) == (True, False)


@pytest.mark.parametrize(
    ("steps", "interval", "reasons"),
    [
        ([5, 10], 5, ["sampled"]),
        ([1, 4, 7], 4, ["sampled"]),
        (range(1, 11), 1, []),
    ],
)
def test_the_report_says_why_steps_were_left_out(steps, interval, reasons, tmp_path):
    said = judge(only_at(tmp_path / "part", steps, interval), loss_file(tmp_path / "whole"))["approximations"][1:]
    assert all(reason in line for reason, line in zip(reasons, said, strict=True))


def test_a_shorter_reference_needs_steps(tmp_path):
    sides = loss_file(tmp_path / "long"), golden(tmp_path / "short", steps=range(1, 8))
    with pytest.raises(AccuracyKitError, match="--steps 7"):
        judge(*sides)
    assert judge(*sides, steps=7)["passed"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{}", "nothing to compare"),
        ("", "is empty"),
        ('{"lm loss": {"values": {"1": "nan"}}}', "nothing to compare"),
        ('{"lm loss": {"values": {"11": 1}}}', "no metric at a step in common"),
        ('{"lm loss": {"values": {"1": 8.85714}}}', "is shorter"),
        ('{"lm loss": {"values": {"1": 1, "1": 2}}}', "twice"),
        ('{"lm loss": {"values": {"1": null}}}', "not one number"),
        ('{"lm loss": {"values": {"1": 8.8', "cut short"),
        ("1 8.5\n2 8.25\n", "is shorter"),
        ("1 8.5\n1 8.25\n", "line 2: step 1 has the loss 8.25"),
        ("1 8.5\n2 8,25\n3 8.0\n", "line 2"),
        (f"1 {LOSSES[0]}\n2 8.71", "cut short"),
        ("1 8.1234\n2 7.1234\n3 6.1", "cut short"),
        ("node1: 1 8.1234\n", "line 1"),
        ("some prose\n", "no known format"),
    ],
)
def test_no_verdict(content, cause, tmp_path):
    (tmp_path / "bad").write_text(content)
    with pytest.raises(AccuracyKitError, match=cause):
        judge(tmp_path / "bad", loss_file(tmp_path / "good"))
