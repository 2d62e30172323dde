"""`calibrate`, `--noise` and `bless`, as a user meets them."""

import operator
import shutil
import sys

import pytest

import oracles
from accuracy_kit import AccuracyKitError
from accuracy_kit.noise.calibrate import with_floor
from accuracy_kit.readers.registry import open_one
from browser import rendered
from program import ROOT, answer, codes, find, kit, sets, status_of, variant

EXAMPLE = ROOT / "examples" / "attention_swap.py"
RUNS = {"manual": "", "fused": "--fused", "wrong": "--fused --scale 0.2501", "in parts": "--micro-batches 4"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise")
    shutil.copy(EXAMPLE, folder)
    for name, flags in RUNS.items():
        kit("run", "--out", name, "--", sys.executable, EXAMPLE.name, *flags.split(), cwd=folder)
    shutil.copytree(folder / "manual", folder / "bare")
    assert "in a typical gradient" in kit("calibrate", "manual", cwd=folder).stdout
    return folder


def by_noise(run, reference, *flags, expect=0):
    return answer("compare", run, reference, "--noise", *flags, expect=expect)


def test_calibrating_adds_floors_and_changes_nothing_else(runs):
    before, after = (open_one(runs / name) for name in ("bare", "manual"))
    assert after.rows.drop_columns("floor").equals(before.rows.drop_columns("floor"))
    assert (before.metadata.reruns, after.metadata.reruns) == (0, 4)
    assert min(after.of_kind("grad")["floor"].to_pylist()) > 0
    same, other = (by_noise(runs / name, runs / "manual") for name in ("bare", "fused"))
    assert (same["verdict"], same["noise"]["worst_ratio"]) == ("identical", 0)
    assert same["noise"].keys() == other["noise"].keys()
    assert not list((runs / "manual").glob("calibrate-*"))


@pytest.mark.parametrize("name", ["fused", "in parts"])
def test_other_rounding_is_within_noise_and_the_smallest_visible_error_is_stated(runs, name):
    document = by_noise(runs / name, runs / "manual")
    noise = document["noise"]
    assert (document["verdict"], document["compared"]["steps"], noise["steps_left_out"]) == ("within_noise", 4, 0)
    assert 0 < noise["worst_ratio"] < noise["limit"]
    assert 1e-7 < noise["smallest_visible_error"] < 1e-4


def test_a_scale_that_is_off_by_four_in_ten_thousand_is_beyond_it(runs):
    document = by_noise(runs / "wrong", runs / "manual", expect=1)
    assert (document["verdict"], document["first"]["step"]) == ("diverged", 1)
    assert document["noise"]["first"]["ratio"] > document["noise"]["limit"]
    assert answer("compare", runs / "wrong", runs / "manual", "--only", "loss", "--rtol", 1e-5)["passed"]


def test_a_bitwise_result_stays_red_and_gives_the_opinion(runs):
    for name, words in (("fused", "within noise (at most"), ("wrong", "beyond noise from step 1")):
        assert words in kit("compare", name, "manual", cwd=runs, expect=1).stdout
    assert answer("compare", runs / "fused", runs / "bare", expect=1)["noise"] is None


def test_a_baseline_carries_the_floor_and_bless_gives_the_opinion(runs, tmp_path, capsys):
    def blessed(name):
        assert status_of("bless", runs / name, "--reason", "A test", "--baselines", tmp_path) == 0
        return capsys.readouterr().out

    def checked(name, expect):
        return answer("compare", runs / name, "--noise", "--baselines", tmp_path, expect=expect)

    blessed("bare")
    assert "make a run, `calibrate` it and `bless` it" in checked("fused", 2)["reason"]
    blessed("manual")
    assert checked("fused", 0)["verdict"] == "within_noise"
    assert checked("wrong", 1)["verdict"] == "diverged"
    flags = "--check", "--noise", "--baselines", tmp_path
    assert "WITHIN_NOISE" in kit("run", *flags, "--", sys.executable, EXAMPLE, "--fused", cwd=tmp_path).stdout
    text = blessed("wrong")
    assert "beyond noise from step 1" in text
    assert "the new baseline has none" in text


def test_the_stated_error_would_have_been_seen(runs, tmp_path):
    sight = by_noise(runs / "fused", runs / "manual")["noise"]["sights"][0]

    def enlarged(factor):
        def change(rows):
            row = find(rows, sight["step"], "grad", sight["noisiest_name"])
            row.update(digest=f"{factor:032}", norm=row["norm"] * factor, sketch=[it * factor for it in row["sketch"]])

        return variant(open_one(runs / "bare"), tmp_path / str(factor), change).path

    first = by_noise(enlarged(1 + 1.1 * sight["noisiest"]), runs / "manual", expect=1)["first"]
    assert (first["step"], first["name"]) == (sight["step"], sight["noisiest_name"])
    assert by_noise(enlarged(1 + 0.3 * sight["noisiest"]), runs / "manual")["verdict"] == "within_noise"


@pytest.mark.parametrize(("elements", "rates", "status"), [(2, 1.9, 0), (12, 1.9, 1), (1, 6, 1)])
def test_adam_may_tip_two_elements_of_a_weight_by_twice_the_rate(runs, tmp_path, elements, rates, status):
    def noisy_as_in_bfloat16(rows):
        row = find(rows, 1, "grad", "1.out.bias")
        row["floor"] = row["norm"] / 100

    def tipped(rows):
        change = oracles.sketch([rates * 1e-3] * elements)
        for row in rows:
            if row["step"] and row["name"] == "1.out.bias" and row["kind"] in ("weight", "exit_weight"):
                row.update(digest=row["digest"][::-1], sketch=list(map(operator.add, row["sketch"], change)))

    run = variant(open_one(runs / "bare"), tmp_path / "run", tipped).path
    reference = variant(open_one(runs / "manual"), tmp_path / "noisy", noisy_as_in_bfloat16).path
    assert by_noise(run, reference, expect=status)["passed"] == (status == 0)
    assert by_noise(run, runs / "manual", expect=1)["first"]["name"] == "1.out.bias"


def another_input(rows):
    row = find(rows, 4, "input")
    row.update(digest="0" * 32, pooled=row["pooled"] ^ 2**40)


def another_rate(rows):
    row = find(rows, 4, "lr")
    row.update(digest="0" * 32, value=row["value"] * (1 + 1e-5))


def widened_from(step):
    def change(rows):
        for row in rows:
            if row["step"] >= step and row["kind"] == "grad":
                row["floor"] = row["norm"] / 3

    return change


@pytest.mark.parametrize("name", ["fused", "in parts"])
@pytest.mark.parametrize(("change", "kind"), [(another_input, "input"), (another_rate, "lr")])
def test_inputs_and_rates_stay_sharp_even_where_the_floor_is_too_wide(runs, tmp_path, name, change, kind):
    run = variant(open_one(runs / name), tmp_path / "run", change).path
    wide = variant(open_one(runs / "manual"), tmp_path / "wide", widened_from(3)).path
    for reference in (runs / "manual", wide):
        document = by_noise(run, reference, expect=1)
        assert (document["first"]["step"], document["first"]["kind"]) == (4, kind)
        assert f"{kind}-differs" in codes(document)


def test_steps_with_a_wide_floor_give_no_verdict_unless_a_row_is_far_beyond_it(runs, tmp_path):
    late, early = (variant(open_one(runs / "manual"), tmp_path / str(at), widened_from(at)).path for at in (3, 1))
    assert "give --steps 2" in by_noise(runs / "fused", late, expect=2)["reason"]
    assert by_noise(runs / "fused", late, "--steps", 2)["compared"]["steps"] == 2
    assert "wider dtype" in by_noise(runs / "fused", early, expect=2)["reason"]
    assert "give --steps" not in by_noise(runs / "fused", late, "--from-step", 3, expect=2)["reason"]
    far = variant(scaled(open_one(runs / "fused"), 100, (4, "grad", "1.out.bias")), tmp_path / "far").path
    assert by_noise(far, late, expect=1)["first"]["step"] == 4


def lose_a_gradient(rows):
    rows.remove(find(rows, 2, "grad"))


def lose_a_sketch(rows):
    find(rows, 2, "grad")["sketch"] = None


def overflow(rows):
    find(rows, 2, "grad")["non_finite"] = 1


def test_a_gradient_without_its_sketch_gives_no_verdict(runs, tmp_path):
    run = variant(open_one(runs / "fused"), tmp_path / "run", lose_a_sketch).path
    assert "has no sketch" in by_noise(run, runs / "manual", expect=2)["reason"]


@pytest.mark.parametrize("change", [lose_a_gradient, overflow])
def test_a_gradient_that_cannot_be_measured_is_not_within_noise(runs, tmp_path, change):
    run = variant(open_one(runs / "fused"), tmp_path / "run", change).path
    first = by_noise(run, runs / "manual", expect=1)["first"]
    assert (first["step"], first["kind"]) == (2, "grad")


def another_loss(rows):
    row = find(rows, 2, "loss")
    row.update(digest="0" * 32, value=row["value"] * 2)


def test_there_is_no_verdict_without_a_floor_or_sketches(runs, tmp_path):
    assert "Or exchange the two" in by_noise(runs / "manual", runs / "fused", expect=2)["reason"]
    other = variant(open_one(runs / "bare"), tmp_path / "other", another_loss)
    assert by_noise(other.path, runs / "manual", "--only", "loss", expect=1)["first"]["kind"] == "loss"
    assert "--rtol" in by_noise(runs / "fused", runs / "manual", "--rtol", 1, expect=2)["reason"]
    kit("run", "--out", "plain", *sets("record.sketches=false"), "--", sys.executable, EXAMPLE, cwd=tmp_path)
    assert answer("compare", tmp_path / "plain", runs / "manual")["verdict"] == "identical"
    assert "record.sketches=true" in by_noise(tmp_path / "plain", runs / "manual", expect=2)["reason"]
    assert "record.sketches=true" in answer("calibrate", tmp_path / "plain", expect=2)["reason"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("** -0.5", "** -0.49", "Calibrate with the code and data"),
        ("torch.manual_seed(0)", "torch.seed()", "seeded"),
        ("torch.manual_seed(0)", "exit(3)", "rerun 1 failed"),
    ],
)
def test_a_change_since_the_run_never_passes_for_noise(runs, tmp_path, old, new, reason):
    shutil.copytree(runs / "bare", tmp_path / "run")
    (tmp_path / EXAMPLE.name).write_text(EXAMPLE.read_text().replace(old, new))
    assert reason in kit("calibrate", "run", "--reruns", 2, "--yes", cwd=tmp_path, expect=2).stderr
    assert (tmp_path / "run" / "records.parquet").read_bytes() == (runs / "bare" / "records.parquet").read_bytes()


def scaled(record, factor, *keys):
    def change(rows):
        for row in (find(rows, *key) for key in keys):
            row.update(digest=f"{factor:032}", norm=row["norm"] * factor, sketch=[it * factor for it in row["sketch"]])

    return variant(record, change=change)


def test_the_floor_decides_what_is_too_wide_and_not_the_spread_of_the_reruns(runs):
    run = open_one(runs / "bare")
    gradients = [(row["step"], "grad", row["name"]) for row in run.of_kind("grad").to_pylist()]
    near, far = ([scaled(run, 1 + gap, *gradients), scaled(run, 1 - gap, *gradients)] for gap in (0.15, 0.4))
    assert with_floor(run, near).metadata.reruns == 2
    with pytest.raises(AccuracyKitError, match="so far apart"):
        with_floor(run, far)


def test_a_change_that_begins_at_a_later_step_is_no_noise(runs):
    run, *reruns = (open_one(runs / name) for name in ("bare", "fused", "bare"))
    assert with_floor(run, reruns).metadata.reruns == 2
    with pytest.raises(AccuracyKitError, match=r"at step 3, grad, 1\.out\.bias"):
        with_floor(scaled(run, 1.01, (3, "grad", "1.out.bias")), reruns)


def test_the_second_moment_of_a_gradient_that_is_all_noise_is_no_change(runs):
    run, other = (open_one(runs / name) for name in ("bare", "fused"))
    smaller = scaled(run, 0.1, (1, "optimizer", "1.out.bias.exp_avg_sq"))
    assert with_floor(smaller, [other, scaled(run, -1, (1, "grad", "1.out.bias"))]).metadata.reruns == 2
    with pytest.raises(AccuracyKitError, match="exp_avg_sq"):
        with_floor(smaller, [other, run])


def test_a_command_that_was_not_run_in_this_folder_needs_consent(runs, tmp_path):
    shutil.copytree(runs / "bare", tmp_path / "run")
    (tmp_path / EXAMPLE.name).write_text("open('started', 'w')")
    assert "pass --yes" in kit("calibrate", "run", cwd=tmp_path, expect=2).stderr
    assert not (tmp_path / "started").exists()


def test_the_page_draws_each_tensor_against_its_floor(runs, tmp_path):
    red = {}
    for name, status in (("fused", 0), ("wrong", 1)):
        by_noise(runs / name, runs / "manual", "--html", tmp_path / "page.html", expect=status)
        drawing = rendered(tmp_path / "page.html").partition('id="noise"')[2].partition("</section>")[0]
        assert drawing.count("<circle") > 15
        red[name] = drawing.count('fill="#cf2e2e"')
    assert red["fused"] == 0 < red["wrong"]
