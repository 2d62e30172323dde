"""One training as many tools would log it. Each line follows the format string in that tool's source."""

import dataclasses
import itertools
import json
import shlex

import numpy as np
import pandas as pd
import pytest

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.logs.metric_names import is_result
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records.schema import Metadata
from program import SMOKE_BASELINE, answer, codes, judge, status_of, variant
from text_variants import STRAYS, VARIANTS

STEPS = range(1, 10)
ROWS = [(step, float(np.float32(10.4 - step / 7)), float(np.float32(1 + step / 7)), step / 7e3) for step in STEPS]
PATTERN = r"it=(?P<step>\d+) L=(?P<loss>\S+) g=(?P<grad_norm>\S+)"


def logs(loss, norm, rate):
    return {"loss": loss, "grad_norm": norm, "learning_rate": rate}


def swift(step, *values):
    rounded = {key: round(value, 8) for key, value in logs(*values).items()}
    return json.dumps(
        rounded | {"epoch": 0.1, "global_step/max_steps": f"{step}/9", "train_speed(s/it)": np.random.rand()}
    )


def old_trainer(step, loss, *others):
    return str(logs(round(loss, 4), *others) | {"epoch": round(step / 9, 2)})


def titan(step, loss, norm, _):
    return (
        f"[titan] 2026-03-02 10:00:01,120 - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss:8.5f}  "
        f"\x1b[38;2;180;60;0mgrad_norm: {norm:7.4f}  \x1b[36mmemory:  2.11GiB(2.66%)  \x1b[34mtps: 81,201\x1b[39m"
    )


def megatron(step, loss, norm, rate):
    return (
        f" iteration {step:8d}/{9:8d} | learning rate: {rate:.6E} | lm loss: {loss:.6E} | grad norm: {norm:.3f} |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |"
    )


# The header, and the line of a step, a loss, a norm and a rate.
FORMATS = {
    "swift": ("", swift),
    "old trainer": ("", old_trainer),
    "trainer": ("", lambda _, *values: str({key: f"{x:.4g}" for key, x in (logs(*values) | {"epoch": 1}).items()})),
    "json lines": ("", lambda step, loss, _, rate: json.dumps({"step": step - 1, "train/loss": loss, "lr": rate})),
    "torchtitan": ("", titan),
    "nanogpt": ("", lambda step, loss, *_: f"iter {step - 1}: loss {loss:.4f}, time 211.40ms, mfu -100.00%"),
    "wandb": (
        '"Step","red-sun-7 - loss","red-sun-7 - loss__MIN","red-sun-7 - loss__MAX"\n',
        lambda step, loss, *_: f'"{step - 1}","{loss}","{loss}","{loss}"',
    ),
    "mlflow": (
        "run_id,key,value,step,timestamp\n",
        lambda step, loss, norm, _: f"7e1,loss,{loss},{step},1772\n7e1,grad_norm,{norm},{step},1772",
    ),
    "tsv": ("Iteration\tTrain Loss\tLR\n", lambda step, loss, _, rate: f"{step}\t{np.float32(loss)!s}\t{rate:.2e}"),
    "spreadsheet": (
        "Run 7;;\n;;\nSTEP;Loss;Grad Norm\n",
        lambda step, loss, norm, _: f"{step};{loss:.6g};{norm:.3f}".replace(".", ","),
    ),
    "megatron": ("", megatron),
    "loss file": ("", lambda step, loss, *_: f"{step} {loss}"),
    "own": ("", lambda step, loss, norm, _: f"I it={step} L={loss:.3f} g={norm:.2e} 41 tok/s"),
}
KNOWN = [name for name in FORMATS if name != "own"]
NEW = [name for name in KNOWN if name not in ("megatron", "loss file")]


def some_of_new(*usual):
    """The others only repeat the point, and run with `-m long`."""
    marks = [pytest.mark.sweep, pytest.mark.long]
    return [name if name in usual else pytest.param(name, marks=marks) for name in NEW]


def text_of(name, rows=ROWS):
    header, line = FORMATS[name]
    return header + "".join(f"{line(*row)}\n" for row in rows)


@pytest.fixture
def log(tmp_path):
    numbers = itertools.count()

    def write(content, rows=ROWS):
        path = tmp_path / str(next(numbers))
        content = text_of(content, rows) if content in FORMATS else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def moved(column, step, by):
    return [tuple(x + by if (index, row[0]) == (column, step) else x for index, x in enumerate(row)) for row in ROWS]


def table(steps, values, header="step,loss"):
    return f"{header}\n" + "".join(f"{step},{value}\n" for step, value in zip(steps, values, strict=True))


def first_of(result):
    assert result["verdict"] == "diverged"
    return result["first"]["step"], result["first"]["name"]


def lone_in(*paths):
    ours, theirs = (set(open_one(path).rows["name"].to_pylist()) for path in paths)
    return sorted(ours ^ theirs)


def passes(run, reference, **scope):
    try:
        return judge(run, reference, **scope)["passed"]
    except AccuracyKitError:
        return False


@pytest.mark.parametrize("name", some_of_new("swift", "trainer"))
def test_each_format_compares_with_every_other(log, name):
    good, bad = log(name), log(name, moved(1, 6, 0.003))
    for other in map(log, KNOWN):
        result = judge(good, other, ignore=lone_in(good, other))
        assert (result["passed"], result["compared"]["steps"]) == (True, 9)
        assert first_of(judge(other, bad, ignore=lone_in(good, other))) == (6, "loss")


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


@pytest.mark.parametrize("name", NEW)
def test_the_way_that_it_was_saved_changes_nothing(log, name):
    clean = open_one(log(name)).rows
    for mess, change in VARIANTS.items():
        messy = log(change(text_of(name)))
        try:
            assert open_one(messy).rows == clean, mess
        except AccuracyKitError as error:
            assert mess in ("utf-16 without a mark", "stray bytes"), error  # noqa: PT017


@pytest.mark.parametrize("name", ["swift", "old trainer", "torchtitan", "nanogpt", "mlflow"])
def test_a_stray_byte_or_a_cut_in_a_value_is_an_error(log, name):
    content = text_of(name).encode()
    for broken in [
        *(content.replace(b"9.11", b"9.1" + stray + b"1") for stray in STRAYS),
        content[: content.index(b"9.11") + 3],
    ]:
        with pytest.raises(AccuracyKitError, match=r"line \d+"):
            open_one(log(broken))


def test_a_run_is_held_against_an_exact_log(log, baseline):
    losses = baseline.of_kind("loss")["value"].to_pylist()
    assert judge(SMOKE_BASELINE, log(table(range(10), losses)))["verdict"] == "identical"
    losses[3] = float(np.nextafter(np.float32(losses[3]), np.float32(0)))
    assert first_of(judge(SMOKE_BASELINE, log(table(range(10), losses)))) == (4, "loss")


def test_json_lines_may_be_saved_as_an_array(log):
    entries = list(map(json.loads, text_of("swift").splitlines()))
    for indent in (None, 2):
        assert open_one(log(json.dumps(entries, indent=indent))).rows == open_one(log("swift")).rows


def test_golden_values_pair_with_a_log(log):
    values = {step: round(loss, 5) for step, loss, *_ in ROWS}
    golden = log(json.dumps({"lm loss": {"start_step": 1, "end_step": 9, "step_interval": 1, "values": values}}))
    assert judge(log("swift"), golden)["passed"]
    assert first_of(judge(log("swift", moved(1, 2, 2e-5)), golden)) == (2, "loss")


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


def test_a_pattern_reads_any_other_log(log, tmp_path, capsys):
    own, bad, flag = log("own"), log("own", moved(2, 4, 0.02)), ("--pattern", PATTERN)
    assert "--pattern" in answer("show", own, expect=2)["reason"]
    assert answer("show", own, *flag)["records"] == {"loss": 9, "grad_norm": 9}
    assert answer("compare", log("swift"), own, *flag)["compared"]["records"] == 18
    named = "--name", "own", "--baselines", tmp_path
    assert status_of("bless", own, *named, *flag, "--reason", "The first") == 0
    assert answer("compare", log("torchtitan"), *named)["passed"]
    assert first_of(answer("compare", bad, *named, *flag, expect=1)) == (4, "grad_norm")
    assert status_of("compare", bad, own, *flag) == 1
    assert "--step 4 --pattern" in " ".join(capsys.readouterr().out.split())
    like_a_prefix = log("".join(f"{step}: {loss}\n" for step, loss, *_ in ROWS))
    assert answer("compare", like_a_prefix, log("swift"), "--pattern", r"^(?P<step>\d+): (?P<loss>\S+)")["passed"]


@pytest.mark.parametrize(
    ("name", "pattern", "cause"),
    [
        ("own", "(?P<loss>", "is not valid"),
        ("own", r"it=(?P<step>\d+) L=(\S+)", "no named group for a result"),
        ("own", r"cost (?P<loss>\S+)", "matches no line"),
        ("swift", r"cost (?P<loss>\S+)", "matches no line"),
        ("own", r"L=(?P<loss>\d+\.\d)", "only part of a number"),
        ("own", r"g=(?P<loss>[\d.]+)", "only part of a number"),
        ("own", r"(?P<loss>\d\.\d+) g", "only part of a number"),
        ("own", r"(?P<loss>L\S+)", "not one number"),
    ],
)
def test_a_wrong_pattern_is_refused(log, name, pattern, cause):
    assert cause in answer("compare", log(name), log(name), "--pattern", pattern, expect=2)["reason"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("step,loss\n", "no rows"),
        ("step,time\n1,2\n", "no result"),
        ("step,loss,loss\n1,2,3\n", "two columns called loss"),
        ("step,loss\n1,8,25\n", "line 2.*has 3 cells"),
        ("step;loss\n1;8,250\n2;7,125\n", "decimals or thousands"),
        ("step,loss\n1,8.5\n2,#DIV/0!\n", "line 3.*not one number"),
        ("step,loss\n1,8.5\nAverage,8.5\n", "line 3.*not a whole number"),
        ("step,loss\n1,8.5\n1,8.25\n", "line 3.*one rank and one run"),
        ("step,loss,grad_norm\n1,8.5,1\n2,8.4,2\n3,8.3,\n", "no grad_norm for step 3"),
        ("Step,a - loss,b - loss\n1,2,3\n", "columns of 2 runs"),
        ("Step,a - loss,a - loss__MIN\n1,2,1\n", "several steps or runs"),
        ('{"step": 1, "loss": 2}\n{"loss": 1}\n', "line 2.*a step in some entries"),
        ('{"step": 1, "loss": 2}\n{"st', "line 2.*cut short"),
        ('{"text": "a"}\n{"text": "b"}\n', "none with a step or a loss"),
        ('{"log_history": []}', "empty log_history"),
        ('{"log_history": 3}', "not a list"),
        ('{"global_step": 9, "log_history": [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}]}', "for steps 3 to 9"),
        ("settings: {'step': 5, 'gamma': 0.1}\ncost 3.5\n", "no known format"),
    ],
)
def test_no_verdict_even_against_itself(log, content, cause):
    with pytest.raises(AccuracyKitError, match=cause):
        judge(log(content), log(content))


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


def test_an_advised_flag_works_as_it_is_typed(log):
    def advice(*sides, flag):
        return flag, shlex.split(answer("compare", *sides, expect=2)["reason"].split(flag)[1])[0].rstrip(".,")

    odd = log(table(STEPS, [row[1] for row in ROWS], "step,ce_(it's_$(id))"))
    assert answer("compare", odd, log("nanogpt"), *advice(odd, log("nanogpt"), flag="--rename"))["passed"]
    sides = [log(text_of("json lines") + json.dumps({"step": step, "val_acc[top1]": 0.5}) + "\n") for step in (4, 8)]
    assert answer("compare", *sides, *advice(*sides, flag="--ignore"))["passed"]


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


def test_logs_that_were_guessed_to_count_differently_say_so(log):
    whole, resumed = log(table(range(6), [9.1, 8.2, 7.3, 6.4, 5.5, 4.6])), log(table([3, 4, 5], [6.3, 5.4, 4.4]))
    for sides, by in (((resumed, whole), 1), ((whole, resumed), -1)):
        assert f"--shift {by}." in answer("compare", *sides, "--from-step", 4, expect=2)["reason"]
        assert answer("compare", *sides, "--from-step", 4, "--shift", by, expect=1)["first"]["step"] == 4
