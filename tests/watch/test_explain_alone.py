"""`explain` takes a run with no baseline, and `run` notes its spike."""

import pytest

from program import kit, report
from watching import job, line_with

HALF_WAY = """
import os, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1, 6):
    (model(torch.randn(8, 4)).sum() / (step != int(os.environ["BAD"]))).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_spike_is_noted_and_its_sample_is_named(tmp_path):
    recorded = report("run", "--out", "run", "--", *job("plain", "--corrupt", 22, "--steps", 24), cwd=tmp_path)
    assert [note for note in recorded["notes"] if "leaps" in note and "step 22" in note]
    found = report("explain", "run", "--yes", cwd=tmp_path)["incident"]
    assert (found["code"], found["step"], found["samples"], found["module"]) == ("spike", 22, [6], "head")


@pytest.mark.sweep
def test_a_nan_is_traced_on_its_rank(tmp_path):
    kit("run", "--out", "run", "--", *job("plain", "--backward-nan", 3, ranks=2), cwd=tmp_path, expect=1)
    found = report("explain", "run", "--yes", cwd=tmp_path)["incident"]
    assert (found["code"], found["step"], found["rank"]) == ("non-finite", 3, 1)
    assert found["line"] == line_with("# backward NaN")


@pytest.mark.sweep
def test_a_nan_that_no_repeat_has_is_not_blamed_on_an_operator(tmp_path):
    (tmp_path / "train.py").write_text(HALF_WAY)
    kit("run", "--out", "run", "--", *job(script="train.py"), cwd=tmp_path, env={"BAD": "3"}, expect=1)
    found = report("explain", "run", "--yes", cwd=tmp_path, env={"BAD": "0"})["incident"]
    assert (found["code"], found["step"], found["operator"]) == ("unrepeatable", 3, None)


@pytest.mark.sweep
def test_a_healthy_run_has_nothing_to_explain(tmp_path):
    assert report("run", "--out", "run", "--", *job("plain", "--steps", 24), cwd=tmp_path)["notes"] == []
    assert "no NaN and no spike" in kit("explain", "run", "--yes", cwd=tmp_path, expect=2).stderr
