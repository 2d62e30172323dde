"""Each format against the others, as it is written, saved or damaged."""

import json

import pytest

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from program import answer, judge, status_of
from text_variants import STRAYS, VARIANTS
from written_logs import KNOWN, NEW, PATTERN, ROWS, first_of, lone_in, moved, some_of_new, text_of


@pytest.mark.parametrize("name", some_of_new("swift", "trainer"))
def test_each_format_compares_with_every_other(log, name):
    good, bad = log(name), log(name, moved(1, 6, 0.003))
    for other in map(log, KNOWN):
        result = judge(good, other, ignore=lone_in(good, other))
        assert (result["passed"], result["compared"]["steps"]) == (True, 9)
        assert first_of(judge(other, bad, ignore=lone_in(good, other))) == (6, "loss")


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


def test_json_lines_may_be_saved_as_an_array(log):
    entries = list(map(json.loads, text_of("swift").splitlines()))
    for indent in (None, 2):
        assert open_one(log(json.dumps(entries, indent=indent))).rows == open_one(log("swift")).rows


def test_golden_values_pair_with_a_log(log):
    values = {step: round(loss, 5) for step, loss, *_ in ROWS}
    golden = log(json.dumps({"lm loss": {"start_step": 1, "end_step": 9, "step_interval": 1, "values": values}}))
    assert judge(log("swift"), golden)["passed"]
    assert first_of(judge(log("swift", moved(1, 2, 2e-5)), golden)) == (2, "loss")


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
