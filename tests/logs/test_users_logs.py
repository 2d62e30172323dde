"""What real files have beside their results neither hides a difference nor makes one."""

import json

import pytest

from program import answer, judge
from written_logs import ROWS, first_of, table


def test_the_other_columns_of_a_row_for_each_value_count(log):
    def export(spread=0.125, split="train", run="a1"):
        rows = (f"{run},{step},{split},loss,{loss},{spread}\n" for step, loss, *_ in ROWS)
        return log("run_id,step,split,key,value,spread\n" + "".join(rows))

    assert answer("compare", export(run="b2"), export())["compared"]["records"] == 18
    assert answer("compare", export(spread=0.375), export(), expect=1)["first"]["name"] == "loss/spread"
    assert "--ignore loss/split" in answer("compare", export(split="test"), export(), expect=2)["reason"]


def test_a_row_that_starts_with_a_spreadsheets_error_is_no_comment(log):
    sheet = "loss,accuracy\n2.125,0.125\n{},0.375\n1.625,0.625\n"
    assert answer("compare", *(log(sheet.format(cell)) for cell in ("# a remark", "#1.875")))["passed"]
    assert "line 3" in answer("show", log(sheet.format("#DIV/0!")), expect=2)["reason"]


def test_stable_baselines_progress_has_no_loss_in_its_first_row(log):
    def progress(first=20.125, length=2048, fps=900):
        rows = [f"{first},{fps},{length},", *(f"{b},{fps},{(step + 1) * length},{a}" for step, a, b, _ in ROWS)]
        return log("\n".join(["rollout/ep_rew_mean,time/fps,time/total_timesteps,train/loss", *rows, ""]))

    assert answer("compare", progress(fps=700), progress())["compared"] == {"steps": 10, "records": 19}
    assert answer("compare", progress(first=21.125), progress(), expect=1)["first"]["step"] == 1
    assert "time/total_timesteps" in answer("compare", progress(length=1024), progress(), expect=2)["reason"]


def test_a_mean_after_a_lost_line_covers_only_its_own_steps(log):
    def export(steps, by=0.0):
        losses = [ROWS[step // 10][1] + by * (step == 40) for step in steps]
        return log(table(steps, losses, "train/global_step,red-sun-7 - train/loss"))

    whole, thinned = export(range(10, 90, 10)), [10, 20, 40, 50, 60, 70, 80]
    assert "no loss for step 30" in answer("compare", export(thinned), whole, expect=2)["reason"]
    assert answer("compare", export(thinned), whole, "--log-every", 20)["passed"]
    assert first_of(judge(export(thinned, 0.01), whole, log_every=20)) == (40, "loss")


@pytest.mark.parametrize(
    ("label", "glob", "status"),
    [
        ("metrics/mAP50(B)", "metrics/mAP50(B)", 0),
        ("train/box_loss", "train/box_loss", 0),
        ("val-core/acc", "val-core/*", 0),
        ("val/acc", "train/*", 1),
    ],
)
def test_a_label_is_ignored_as_its_file_spells_it(log, label, glob, status):
    sides = (log(table([1, 2], [f"2.125,{own}", f"1.625,{own}"], f"step,loss,{label}")) for own in (0.125, 0.375))
    answer("compare", *sides, "--ignore", glob, expect=status)


@pytest.mark.parametrize("bar", ["[===>......] - ETA: 3s", "━━━━━━━━━━ 3s 5ms/step"])
def test_a_bar_of_keras_counts_once_it_is_full(log, bar):
    def printed(drawn, by=0.0):
        lines = []
        for epoch, loss, *_ in ROWS:
            bars = [f"{batch:3}/100 {bar} - loss: {loss + (100 - batch) / 50 + by:.4f}" for batch in (*drawn, 100)]
            lines += [f"Epoch {epoch}/9", "\r".join(bars)]
        return log("\n".join([*lines, ""]))

    assert answer("compare", printed([1, 10, 62]), printed([1, 48]))["compared"]["records"] == 9
    answer("compare", printed([1], by=1e-3), printed([1]), expect=1)


def test_what_ray_and_wandb_add_to_printed_lines_is_no_result(log):
    def printed(ending="", summary=""):
        return log("".join(f"(Runner pid=7) step:{step} - loss:{loss}{ending}\n" for step, loss, *_ in ROWS) + summary)

    added = printed(" [repeated 7x across cluster]", "(Runner pid=7) wandb:     loss 0.125\n")
    assert answer("compare", added, printed())["compared"]["records"] == 9


def test_one_metric_of_mlflow_is_no_divergence_from_its_folder(tmp_path):
    (folder := tmp_path / "metrics").mkdir()
    for column, name in ((1, "loss"), (2, "accuracy")):
        (folder / name).write_text("".join(f"1772000000000 {row[column]} {row[0]}\n" for row in ROWS))
    assert "--ignore accuracy" in answer("compare", folder / "loss", folder, expect=2)["reason"]
    assert answer("compare", folder / "loss", folder, "--ignore", "accuracy")["passed"]


def test_an_epoch_that_was_written_again_is_named_as_the_cause(log):
    lines = [json.dumps({"epoch": epoch, "top1": value}) + "\n" for epoch, value, *_ in ROWS]
    sides = log("".join(lines + lines[-1:])), log("".join(lines))
    assert "each epoch once" in answer("compare", *sides, expect=2)["reason"]
