"""The page of one run: what it reads off a record, and what a real browser then shows."""

import html
import json
import math
import re
import subprocess

import numpy as np
import pytest
import torch

from accuracy_kit import Recorder
from accuracy_kit.checks import review_of
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import large, store
from accuracy_kit.reports import course, course_rows, page
from accuracy_kit.reports.course import Course, Mark, Series
from browser import BROWSER, rendered
from program import status_of, variant

HOSTILE = "</script><img src=x onerror=document.title='ran'>"
# `point` does what a reader does: it moves the mouse to a place in a picture, and reads the caption.
PROBE = """<script>
const part = (name, selector) => find(`[data-name="${name}"] ${selector}`);
const texts = (name, selector) => [...part(name, "svg").querySelectorAll(selector)].map((text) => text.textContent);
function point(name, step, down, kind = "mousemove") {
  const svg = part(name, "svg"), box = svg.getBoundingClientRect(), { first, last } = data.course;
  const across = 190 + (894 * (step - first)) / (last - first), zoom = box.width / 1100;
  svg.dispatchEvent(new MouseEvent(kind, { clientX: box.left + across * zoom, clientY: box.top + down * zoom }));
  return part(name, "output").textContent;
}
const seen = {};
%s
add(document.body, "pre", JSON.stringify(seen));
</script>"""


def probed(path, script):
    shown = rendered(path, PROBE % script)
    return shown, json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", shown)[1]))


def data_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])


def train(out, steps=12, nan_at=None, while_recording=lambda: None, **options):
    """Gives each step's loss, gradient norm, rate and ratios, as plain torch has them."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(40, 60), torch.nn.Tanh(), torch.nn.Linear(60, 50))
    optimizer, truth = torch.optim.SGD(model.parameters(), lr=0.1), {}
    with Recorder(model, optimizer, out, **options):
        for step in range(1, steps + 1):
            optimizer.param_groups[0]["lr"] = rate = 0.1 / step
            before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
            loss = model(torch.randn(8, 40)).square().mean() * (math.nan if step == nan_at else 1)
            optimizer.zero_grad()
            loss.backward()
            norm = math.hypot(*(weight.grad.norm().item() for weight in model.parameters()))
            optimizer.step()
            ratios = {name: ((now - before[name]).norm() / now.norm()).item() for name, now in model.named_parameters()}
            truth[step] = {"loss": loss.item(), "gradient norm": norm, "learning rate": rate, **ratios}
        while_recording()
    return truth


def course_of(path):
    record = open_one(path)
    return course.of_record(record, review_of(record))


def test_the_course_is_that_of_plain_torch_however_the_record_is_read(tmp_path, monkeypatch):
    truth = train(tmp_path / "run")
    found = course_of(tmp_path / "run")
    assert (list(found.curves), len(found.layers), found.marks) == (["loss", "gradient norm", "learning rate"], 4, [])
    for name, series in found.curves.items():
        assert dict(zip(*series[:2], strict=True)) == pytest.approx({s: own[name] for s, own in truth.items()}, 1e-5)
    shares = [v / truth[s][name] for name, series in found.layers.items() for s, v in zip(*series[:2], strict=True)]
    assert (len(shares), min(shares) > 0.5, max(shares) < 1.5) == (48, True, True)
    assert np.median(np.abs(np.log(shares))) < math.log(1.25)

    monkeypatch.setattr(store, "_GROUP_ROWS", 37)
    monkeypatch.setattr(large, "ROWS", 10)
    record = open_one(variant(open_one(tmp_path / "run").whole(), tmp_path / "large").path)
    in_parts = course.of_record(record, review_of(record))
    assert (in_parts.layers, record.is_unread) == (found.layers, True)
    assert in_parts.curves["gradient norm"].values == pytest.approx(found.curves["gradient norm"].values)

    monkeypatch.setattr(course_rows, "width_of", lambda *_: 8)
    for name, (steps, values, _) in course_of(tmp_path / "large").layers.items():
        whole = found.layers[name].values
        assert values == [max(whole[:7]), max(whole[7:])] == [whole[step - 1] for step in steps]


@pytest.mark.sweep
def test_the_page_says_what_its_updates_are(tmp_path):
    for name, options, words in (("sparse", {"every": 4}, "over 4 steps"), ("bare", {"sketches": False}, "sketches=")):
        train(tmp_path / name, **options)
        assert status_of("show", tmp_path / name, "--html", tmp_path / "page.html") == 0
        data = data_of(tmp_path / "page.html")
        assert words in dict(data["sections"])["Updates"][0]
        assert (data["course"]["layers"] or {}).get("ends") == ([4, 8, 12] if name == "sparse" else None)


def test_a_log_has_its_curves(tmp_path):
    (tmp_path / "log.csv").write_text("step,loss,grad_norm,eval_loss\n1,3.5,2,9\n2,2.5,4,9\n3,nan,8,9\n")
    assert status_of("show", tmp_path / "log.csv", "--html", tmp_path / "page.html") == 0
    drawn = data_of(tmp_path / "page.html")["course"]
    assert dict(drawn["curves"]) == {
        "loss": [[1, 3.5], [2, 2.5], [3, "NaN"]],
        "gradient norm": [[1, 2], [2, 4], [3, 8]],
    }
    assert [mark[:2] for mark in drawn["marks"]] == [[3, "non-finite"]]


def test_a_run_under_way_shows_its_nan(tmp_path):
    path = tmp_path / "page.html"
    train(tmp_path / "run", nan_at=9, while_recording=lambda: status_of("show", tmp_path / "run", "--html", path))
    script = """
    seen.captions = [point("loss", 9, 27), point("layers", 10, 27)];
    seen.logs = ["loss", "gradient norm", "updates"].map((name) => part(name, "input").checked);
    seen.steps = texts("loss", ".step");
    """
    shown, seen = probed(path, script)
    assert "<title>UNFINISHED" in shown
    assert seen["captions"] == ["step 9: loss NaN · non-finite at step 9", "step 10: 0.weight not finite"]
    assert (seen["logs"], seen["steps"][:3]) == ([False, True, True], ["2", "4", "6"])
    assert (shown.count('class="mark"'), shown.count('class="broken"')) == (5, 4)


@pytest.mark.sweep
def test_one_step_stands_out_among_many_steps_and_layers(tmp_path):
    steps, sparse = np.arange(1, 200_001), np.array([*range(1, 200_000, 9_000), 199_999])
    losses, norms = 2 + np.sin(steps) / 10, np.ones(len(steps))
    losses[[123_456, 50_000, 60_000, 70_000]] = 900, 0, -1, math.inf
    highs = np.where(steps == 77_777, 250, norms)
    layers = {f"layer.{n}.weight": Series(sparse, np.full(len(sparse), 1e-3)) for n in range(5_000)}
    layers[HOSTILE] = Series(sparse, np.full(len(sparse), 1e-3), np.where(sparse == 99_001, 0.5, 0))
    curves = {
        "loss": Series(steps, losses),
        "gradient norm": Series(steps, norms, highs),
        "learning rate": Series([], []),
    }
    marks = [Mark(step, HOSTILE, HOSTILE) for step in range(1_000)]
    page.write_document(tmp_path / "page.html", "RUN  x", None, [], **course.pictures(Course(curves, layers, marks)))
    assert (tmp_path / "page.html").stat().st_size < 1.3e6
    script = """
    part("loss", "input").click();
    seen.ticks = texts("loss", ".tick");
    seen.captions = [point("loss", 123457, 40), point("loss", 60001, 177), point("loss", 70001, 27)];
    seen.captions.push(point("gradient norm", 77777, 25), point("updates", 99001, 25));
    part("layers", "input").value = "<img"; part("layers", "input").oninput();
    seen.captions.push(point("layers", 99001, 27));
    point("layers", 99001, 27, "click");
    seen.lines = part("updates", "svg").querySelectorAll(".line").length;
    """
    shown, seen = probed(tmp_path / "page.html", script)
    assert seen["captions"] == [
        "step 123,457: loss 900",
        "step 60,001: loss -1",
        "step 70,001: loss infinity",
        "step 77,777: gradient norm 1, and up to 250 in its stretch",
        *[f"step 99,001: {HOSTILE} 0.5"] * 2,
    ]
    assert (seen["ticks"], seen["lines"]) == (["10", "100", "1000"], 3)
    assert ("<img" in shown, "800 more" in shown, re.search(r'="[^"]*(NaN|Infinity)', shown)) == (False, True, None)


@pytest.mark.sweep
@pytest.mark.parametrize("values", [[0.0], [math.nan] * 3, [-1e308, 1e308, 5e-324], [1.0, 1.0 + 1e-5, 1.0], []])
def test_odd_values_are_drawn(tmp_path, values):
    series = Series(range(5, 5 + len(values)), values)
    shown = course.pictures(Course({"loss": series, "gradient norm": series}, {"w": series}, []))
    page.write_document(tmp_path / "page.html", "RUN  x", None, [], **shown)
    drawn = rendered(tmp_path / "page.html")
    assert (drawn.count("<svg"), re.search(r'="[^"]*(NaN|Infinity)', drawn)) == (4 * bool(values), None)


@pytest.mark.sweep
@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_live_page_reloads_and_keeps_the_choices(tmp_path):
    series, path = Series([1, 2], [1.0, 2.0]), tmp_path / "page.html"
    shown = course.pictures(Course({"loss": series}, {"a": series, "b": series}, []), is_live=True)
    page.write_document(path, "RUN  x", None, [], **shown)
    script = """
    if (performance.getEntriesByType("navigation")[0].type === "reload") {
      seen.kept = [part("loss", "input").checked, part("layers", "output").textContent.slice(0, 6)];
      find("#reload").click();
    } else {
      part("loss", "input").click();
      part("layers", "input").value = "b"; part("layers", "input").oninput();
    }
    """
    path.write_text(path.read_text() + PROBE % script)
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path / 'browser'}"]
    command = [BROWSER, *flags, "--virtual-time-budget=8000", "--dump-dom", path.as_uri()]
    assert '<pre>{"kept":[true,"1 of 2"]}' in subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
