"""The pytest fixture, in a project of its own."""

import subprocess
import sys

import pytest

import warm

TESTS = """
import os, sys

def test_nothing_is_loaded_at_the_start():
    assert {"torch", "pyarrow", "typer", "numpy"}.isdisjoint(sys.modules)

def test_profile(accuracy):
    accuracy.check("train.toml", {"steps": 1, "seed": int(os.environ["SEED"])})

def test_loop(accuracy):
    import torch
    torch.manual_seed(int(os.environ["SEED"]))
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with accuracy.recording(model, optimizer):
        model(torch.ones(2)).backward()
        optimizer.step()
"""


@pytest.mark.sweep
def test_it_fails_closed_and_blesses_only_when_asked(project):
    (project.root / "test_mine.py").write_text(TESTS)

    def run(seed, *flags):
        env = warm.environment(project.env | {"SEED": seed, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
        # -rN: where CI is set, pytest's closing summary would repeat each report in full.
        command = [sys.executable, "-m", "pytest", "-p", "accuracy_kit", "-rN", *flags]
        return subprocess.run(command, cwd=project.root, env=env, capture_output=True, text=True, check=False).stdout

    output = run("0")
    assert "2 failed, 1 passed" in output
    assert ("has no baseline" in output, "--accuracy-bless" in output, (project.root / "baselines").exists()) == (
        True,
        True,
        False,
    )
    assert "3 passed" in run("0", "--accuracy-bless", "The first")
    assert sorted(path.name for path in (project.root / "baselines").iterdir()) == ["test_mine.test_loop", "train"]
    output = run("1")
    assert "2 failed, 1 passed" in output
    assert output.count("First     step 0, weight") == 2
    (project.root / "test_mine.py").write_text("def test_no_with(accuracy):\n    accuracy.recording(None, None)\n")
    output = run("0")
    assert ("1 error" in output, "nothing was recorded" in output) == (True, True)
