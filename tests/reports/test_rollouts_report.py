"""What the reports and the page say of a run's rollouts."""

import html
import json
import math
import re

import pytest

from accuracy_kit.reports import rollouts
from browser import rendered
from program import SMOKE_BASELINE, answer, find, status_of, variant

HOSTILE = "</script><img src=x onerror=document.title='ran'>/*DATA*//*ROLLOUTS*/"
NO_CAUSE = dict.fromkeys(("weights", "tokens", "sampling", "routing", "dropout", "rounding", "unexplained"), 0.0)
MEASURED = "which can explain a mean of 0.05 (measured)"
# What a user does: point at the right end of each picture, and look at the title's colour.
PROBE = """<script>
for (const svg of document.querySelectorAll("#rollouts svg")) svg.onmousemove({ clientX: 1e4 });
document.body.dataset.colour = getComputedStyle(find("h1 b")).backgroundColor;
</script>"""
RED, GREEN, GREY = "rgb(180, 35, 24)", "rgb(6, 118, 71)", "rgb(71, 84, 103)"


def step_of(step, mean, **causes):
    sizes = {"tokens": 64, "mean": mean, "largest": mean and 10 * mean, "rounding": 0.05}
    return {"step": step, **sizes, "lag": 0, "causes": NO_CAUSE | causes}


STEPS = [step_of(1, 0.0), step_of(2, 0.01, rounding=0.01), step_of(3, None), step_of(4, 1.0, weights=0.9, rounding=0.1)]
ACCOUNT = {
    "tried": "1,024 sampled tokens",
    "unjudged": [],
    "tokens": 1024,
    "gap": "rounding",
    "mean": 0.012,
    "largest": 0.2,
    "rounding": 0.05,
    "rounding_is_measured": True,
    "lag": 0,
    "age": 0,
    "causes": NO_CAUSE | {"rounding": 0.012},
    "steps": STEPS,
    "positions": [{"position": at, "tokens": 8, "mean": at / 1000, "largest": at / 10} for at in (0, 1, 10, 100)],
    "worst": [
        {"step": 4, "rank": 0, "sample": 3, "position": 5, "token": 17, "sampler": -1.2, "trainer": -2.0},
        {"step": 3, "rank": 1, "sample": 0, "position": 2, "token": 9, "sampler": None, "trainer": -0.5},
    ],
}


def checked(**facts):
    return {"rollouts": ACCOUNT | facts}


def lines_of(baseline, **facts):
    return rollouts.lines(variant(baseline, checked=checked(**facts)).metadata)


def section_of(page, name):
    return page.partition(f'id="{name}"')[2].partition("</section>")[0]


def heights_of(section, name):
    group = section.partition(f'data-name="{name}"')[2].partition("</g>")[0]
    return [float(height) for height in re.findall(r'cy="(.*?)"', group)]


def colour_of(page):
    return re.search(r'data-colour="(.*?)"', page)[1]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, [f"the gap is rounding, {MEASURED}"]),
        ({"rounding": None}, ["the gap is rounding"]),
        (
            {"rounding_is_measured": False},
            ["the gap is rounding, which can explain a mean of 0.05 (only estimated)"],
        ),
        ({"gap": "identical", "mean": 0.0, "largest": 0.0, "causes": NO_CAUSE}, ["the two are identical"]),
        (
            {"gap": "identical", "mean": 0.5, "causes": NO_CAUSE | {"weights": 0.5}},
            ["by cause: weights 0.5 (100%)", "with the same weights, the two are identical"],
        ),
        (
            {"mean": 0.4, "causes": NO_CAUSE | {"weights": 0.3, "rounding": 0.1}},
            [
                "by cause: weights 0.3 (75%), rounding 0.1 (25%)",
                f"with the same weights, the gap is rounding, {MEASURED}",
            ],
        ),
        (
            {"gap": "beyond rounding", "mean": 0.4, "causes": NO_CAUSE | {"tokens": 0.1, "sampling": 0.3}},
            ["by cause: sampling 0.3 (75%), tokens 0.1 (25%)", f"the gap is beyond rounding, {MEASURED}"],
        ),
        (
            {"gap": "not judged", "mean": math.nan, "causes": NO_CAUSE | {"tokens": 0.1, "unexplained": None}},
            ["by cause: unexplained unknown, tokens 0.1", "whether the gap is rounding was not judged"],
        ),
    ],
)
def test_only_a_gap_that_is_all_rounding_is_called_so(baseline, facts, expected):
    assert lines_of(baseline, **facts)[1:-1] == expected


def test_the_lag_is_a_number_and_what_was_not_judged_is_said(baseline):
    assert lines_of(baseline, lag=2, age=1, unjudged=["why not"])[-2:] == [
        "lag 2 steps; a rollout was trained on up to 1 update after it was sampled",
        "why not",
    ]
    bare = variant(baseline, checked={"rollouts": {"tried": None, "unjudged": ["why not"]}}).metadata
    assert rollouts.lines(bare) == [
        "no sampled token was judged",
        "lag unknown, as the engine's weights were not seen",
        "why not",
    ]
    assert rollouts.pictures(bare) == {}


def test_show_and_compare_report_the_runs_rollouts_and_not_the_references(baseline, tmp_path, capsys):
    run = variant(baseline, tmp_path / "run", checked=checked()).path
    totals = {key: value for key, value in ACCOUNT.items() if key not in ("steps", "positions")}
    for command in (["show", run], ["compare", run, SMOKE_BASELINE]):
        assert answer(*command)["rollouts"] == totals
        assert status_of(*command) == 0
        assert re.search(r"Rollouts +1,024 sampled tokens.*mean 0.012, largest 0.2\n", capsys.readouterr().out)
    assert answer("compare", SMOKE_BASELINE, run)["rollouts"] is None
    assert status_of("show", SMOKE_BASELINE) == 0
    assert "Rollouts" not in capsys.readouterr().out


def test_the_page_of_one_run_draws_the_gap_on_a_log_scale_with_room_for_zero(baseline, tmp_path):
    steps = [*STEPS[:3], step_of(4, 1.0, weights=0.9, **{HOSTILE: 0.1})]
    run = variant(baseline, tmp_path / "run", source="run", checked=checked(steps=steps, unjudged=[HOSTILE])).path
    assert status_of("show", run, "--html", tmp_path / "page.html") == 0
    page = rendered(tmp_path / "page.html", PROBE)
    assert ("<title>RUN " in page, colour_of(page), "<th>Settings</th>" in page) == (True, GREY, True)
    assert f"{html.escape(HOSTILE, quote=False)}</td>" in page
    assert ("<img" in re.sub(r'data-name=".*?"', "", page), "NaN" in page) == (False, False)
    by_step, by_position = section_of(page, "gap-by-step"), section_of(page, "gap-by-position")
    ticks = {text: float(y) - 4 for y, text in re.findall(r'y="([\d.]+)" text-anchor="end">(.*?)<', by_step)}
    assert heights_of(by_step, "mean") == pytest.approx([ticks[text] for text in ("0", "1e-2", "unknown", "1e+0")])
    assert heights_of(by_step, "weights")[-1] == pytest.approx(
        ticks["1e+0"] - math.log10(0.9) * (ticks["1e-1"] - ticks["1e+0"])
    )
    assert ticks["0"] > max(height for text, height in ticks.items() if text != "0")
    assert ('data-name="sampling"' in by_step, "the mean that rounding can explain<" in by_step) == (False, True)
    assert "Step 4, 64 tokens, lag 0: mean 1, largest 10; by cause: weights 0.9 (90%)" in by_step
    assert "From position 100, 8 tokens: mean 0.1, largest 10" in by_position
    rows = [re.findall(r"<t[hd]>(.*?)<", row) for row in section_of(page, "worst-tokens").split("<tr>")[2:]]
    assert rows == [
        ["4", "0", "3", "5", "17", "-1.2", "-2", "0.8"],
        ["3", "1", "0", "2", "9", "unknown", "-0.5", "unknown"],
    ]


def test_the_page_of_a_faulty_or_unfinished_run_is_red(baseline, tmp_path):
    finding = {"code": "non-finite", "message": "a NaN", "step": 1}
    allowing = baseline.metadata.profile | {"allow_findings": ["non-finite"]}
    cases = {
        "FAULTY": (False, {"observations": [finding]}),
        "UNFINISHED": (False, {"finished": False, "failure": "it was killed"}),
        "RUN": (None, {"observations": [finding], "profile": allowing}),
    }
    for word, (passed, metadata) in cases.items():
        run = variant(baseline, tmp_path / word, source="run", **metadata).path
        assert status_of("show", run, "--html", tmp_path / "page.html") == 0
        data = json.loads(re.search(r'application/json">(.*?)</script>', (tmp_path / "page.html").read_text())[1])
        assert (data["title"].split()[0], data["passed"]) == (word, passed)


def test_show_leaves_no_old_page_and_replaces_no_other_file(tmp_path, capsys):
    page, precious = tmp_path / "page.html", tmp_path / "model.pt"
    for arguments in ([tmp_path / "missing"], [], [SMOKE_BASELINE, "--step", 999]):
        page.write_text("IDENTICAL")
        assert status_of("show", *arguments, "--html", page) == 2
        assert '"title":"NO-VERDICT' in page.read_text()
    assert "show RUN --html FILE" in capsys.readouterr().err
    precious.write_text("precious")
    assert status_of("show", SMOKE_BASELINE, "--html", precious) == 2
    assert precious.read_text() == "precious"


@pytest.mark.sweep
@pytest.mark.parametrize(("status", "colour", "steps"), [(0, GREEN, STEPS[:1]), (1, RED, STEPS)], ids=["green", "red"])
def test_a_comparisons_page_draws_the_gap_whatever_its_verdict(baseline, tmp_path, status, colour, steps):
    def nudge(rows):
        find(rows, 2, "loss")["digest"] = "0" * 32

    run = variant(baseline, tmp_path / "run", nudge if status else None, checked=checked(steps=steps)).path
    assert status_of("compare", run, SMOKE_BASELINE, "--html", tmp_path / "page.html") == status
    page = rendered(tmp_path / "page.html", PROBE)
    assert (colour_of(page), "NaN" in page, "<th>Rollouts</th>" in page) == (colour, False, True)
    assert len(heights_of(section_of(page, "gap-by-step"), "mean")) == len(steps)
    assert len(heights_of(section_of(page, "gap-by-position"), "largest")) == 4
