"""Logs by epoch, dashboards' exports and lines of pairs open with no flag, and every result in them counts."""

import json
import re

import pytest
from torch.utils.tensorboard import SummaryWriter

from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import limits
from program import answer, judge, status_of
from written_logs import ROWS, first_of, moved, passes, table

HEADER = ["epoch", "time", "train/box_loss", "metrics/mAP50(B)"]
# The header, and the line of a step from 0, a result, another and a time.
LAYOUTS = {
    "ultralytics": (",".join(f"{label:>23}" for label in HEADER), "{0:>23},{3:>23},{1:>23},{2:>23}"),
    "keras": ("epoch,loss,val_accuracy,val_loss", "{0},{1},{2},NA"),
    "epochs in json": ("", '{{"epoch": {0}, "top1": {1}, "top5": {2}, "time": {3}}}'),
    "steps within epochs": ("epoch,iter,loss,acc", "{0},50,{1},{2}"),
    "monitor": ('#{"t_start": 1772.5, "env_id": "Pole-v1"}\nr,l,t', "{1},{2},{3}"),
    "a title in json": ('{"seed": 7}\nstep,reward,length', "{0},{1},{2}"),
    "two runs": (
        '"Step","a - loss","a - loss__MIN","a - _runtime","b - loss"',
        '"{0}","{1}","{1}","{3}","{2}"',
    ),
    "bounds": ("Step,group - loss,group - loss__MIN", "{0},{1},{2}"),
    "verl": (
        "",
        "(Runner pid={3:.0f}) step:{0} - actor/pg_loss:{1} - perf/mfu/actor:{3} - score/mean@1:np.float64({2})",
    ),
    "modded-nanogpt": ("step = 0", "step:{0}/9 train_loss:{1} val_loss:{2} train_time:{3}ms step_avg:nanms"),
    "llm.c": ("", "step {0:4}/9 | loss {1} (+nanz)| norm {2} (+{3}z)| {3} ms | {3}% bf16 MFU | {3} tok/s"),
    "llm.c's file": ("", "s:{0} trl:{1} norm:{2}"),
    "prose": ("", "INFO train.py:{3:.0f} Epoch [{0}/9], Loss: {1}, took {3} s\nval accuracy: {2}%"),
}


def written(name, rows=ROWS, time=2.5):
    header, line = LAYOUTS[name]
    return "\n".join([header, *(line.format(step - 1, f"{a:.4f}", f"{b:.4f}", time) for step, a, b, _ in rows), ""])


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_result_counts_and_no_timing_does(log, name):
    good = log(written(name))
    assert sorted(open_one(good).rows["value"].to_pylist()) == sorted(round(x, 4) for row in ROWS for x in row[1:3])
    assert judge(log(written(name, time=17.25)), good)["compared"] == {"steps": 9, "records": 18}
    assert judge(log(written(name, time=17.25)), good)["passed"]
    for column in (1, 2):
        assert first_of(judge(log(written(name, moved(column, 6, 1e-4))), good))[0] == 6
    for index in (0, 4, 8):
        short = log(written(name, ROWS[:index] + ROWS[index + 1 :]))
        assert not passes(short, good)
        assert not passes(good, short)


def test_what_a_line_does_not_name_still_counts(log):
    sides = [log("".join(f"step: {step} loss: {loss} ({mean})\n" for step, loss, *_ in ROWS)) for mean in (8.5, 8.6)]
    assert "--ignore other_words" in answer("compare", *sides, expect=2)["reason"]
    assert answer("compare", *sides, "--ignore", "other_words")["passed"]


def test_epochs_meet_steps_in_order_or_by_their_length(log):
    epochs = log(table(range(3), [row[1] for row in ROWS[2::3]], "epoch,loss"))
    assert judge(epochs, log("loss file", ROWS[2::3]))["passed"]
    assert "length of an epoch" in answer("compare", epochs, log("loss file"), expect=2)["reason"]
    assert answer("compare", epochs, log("loss file"), "--log-every", 3)["compared"]["steps"] == 3
    answer("compare", epochs, log("loss file", moved(1, 6, 1e-3)), "--log-every", 3, expect=1)


@pytest.mark.parametrize("header", ["Step,red-sun-7 - loss", "step,loss"])
def test_uneven_steps_pass_against_the_same_and_are_never_taken_for_sampling(log, header, tmp_path):
    def at(steps, by=0.0):
        return log(table(steps, [ROWS[step - 1][1] + by * (step == 6) for step in steps], header))

    steps, whole = [1, 3, 4, 6, 7, 9], log("loss file")
    assert answer("compare", at(steps), at(steps))["verdict"] == "within_tolerance"
    assert first_of(judge(at(steps, 1e-3), at(steps))) == (6, "loss")
    assert not passes(at([1, 3, 5, 6, 7, 9]), at(steps))
    assert "--log-every 2" in answer("compare", at(steps), whole, expect=2)["reason"]
    assert answer("compare", at(steps), whole, "--log-every", 2)["compared"]["steps"] == 6


def test_an_export_of_several_runs_or_of_their_mean_names_the_way_on(log):
    sides = log(written("two runs")), log("nanogpt")
    assert "--rename '^a/loss$=loss'" in answer("compare", *sides, expect=2)["reason"]
    assert answer("compare", *sides, "--rename", "^a/loss$=loss", "--ignore", "b/*")["passed"]
    grouped = log("Step,a - loss,a - loss__MIN\n1,2,1\n")
    assert "several steps or runs" in answer("compare", grouped, log("1 2\n"), expect=2)["reason"]


def test_tensorboards_exports_match_each_other_and_a_named_one_is_the_loss(log, tmp_path):
    points = [[1772.5, step, loss] for step, loss, *_ in ROWS]
    (named := tmp_path / "run-a-tag-train_loss.json").write_text(json.dumps(points))
    as_csv = log("Wall time,Step,Value\n" + "".join(f"{time},{step},{loss}\n" for time, step, loss in points))
    for other in (log(json.dumps(points, indent=1)), as_csv, log("loss file")):
        assert judge(named, other)["verdict"] == judge(other, named)["verdict"] == "identical"
    assert first_of(judge(named, log("loss file", moved(1, 3, 1e-3)))) == (3, "loss")
    assert "entry 2" in answer("show", log("[[1772.5, 1, 2.5], [1772.5, 2]]"), expect=2)["reason"]


def test_mlflows_files_and_folders(log, tmp_path):
    def saved(name, rows=ROWS):
        (folder := tmp_path / name / "metrics" / "train").mkdir(parents=True)
        for column, label in ((1, "loss"), (2, "grad_norm")):
            (folder / label).write_text(
                "".join(f"{1772000000000 + len(name)} {row[column]} {row[0]}\n" for row in rows)
            )
        return tmp_path / name

    good, bad = saved("good"), saved("bad", moved(2, 4, 1e-3))
    assert judge(good, saved("again") / "metrics")["compared"]["records"] == 18
    assert judge(good, log("torchtitan"))["passed"]
    assert first_of(judge(bad, good)) == (4, "grad_norm")
    assert judge(file := good / "metrics/train/loss", log("loss file"))["verdict"] == "identical"
    assert judge(log(re.sub(r" \d\n", " 0\n", file.read_text())), file)["passed"]
    assert "line 9" in answer("show", log(file.read_text()[:-8]), expect=2)["reason"]


def test_a_restart_writes_steps_again(log, tmp_path):
    def events(name, first, second=ROWS[4:], purge_step=None):
        for suffix, rows, purged in ((".a", first, None), (".b", second, purge_step)):
            with SummaryWriter(tmp_path / name, purge_step=purged, filename_suffix=suffix) as writer:
                for step, loss, *_ in rows:
                    writer.add_scalar("loss", loss, step)
        for file in (tmp_path / name).iterdir():  # their names order them only to the second
            file.rename(file.with_name(f"events.out.tfevents{file.suffix}"))
        return tmp_path / name

    whole, strayed = log("loss file"), moved(1, 6, 0.1)[:7]
    assert judge(events("repeated", ROWS[:7]), whole)["verdict"] == "identical"
    assert judge(events("purged", strayed, purge_step=5), whole)["verdict"] == "identical"
    restarted = events("restarted", strayed)
    assert judge(restarted, events("again", strayed))["passed"]
    for other in (whole, events("otherwise", moved(1, 6, 0.2)[:7])):
        assert "--ignore abandoned" in answer("compare", restarted, other, expect=2)["reason"]
        assert answer("compare", restarted, other, "--ignore", "abandoned")["passed"]
    assert first_of(judge(events("bad", ROWS[:7], moved(1, 6, 0.1)[4:]), whole)) == (6, "loss")


@pytest.mark.parametrize("start", ['{\n "log_history": [\n', '[{"step": 1, "loss": 2}, ', "[[1772.5, 1, 2], "])
def test_a_json_file_past_the_limit_is_refused_by_its_size(log, start):
    with (huge := log(start)).open("a") as file:
        file.truncate(limits.JSON_BYTES + 1)
    assert "the limit for a JSON file" in answer("show", huge, expect=2)["reason"]


def test_a_report_on_many_columns_fits_a_screen(log, capsys):
    def wide(value, prefix="m"):
        labels = ",".join(f"Layer {index}/{name}" for index in range(150) for name in (prefix, "time/s"))
        return log(table([1, 2], [f"{value},{value}" + f",{value}" * 299] * 2, f"step,loss,{labels}"))

    for other, status in ((wide(1.125), 0), (wide(1.375), 1), (wide(1.125, "n"), 1)):
        assert status_of("compare", other, wide(1.125)) == status
        assert len(capsys.readouterr().out.splitlines()) < 30
