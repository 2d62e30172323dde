"""Trainings in processes that the script starts itself."""

import sys

import psutil
import pytest

from accuracy_kit.readers.runs import open_record
from program import judge, kit

SCRIPT = """
import multiprocessing, sys, torch

def train(lr=0.1, end=lambda: None):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(2):
        model(torch.ones(2)).backward()
        optimizer.step()
    end()

def fork(target, *args):
    child = multiprocessing.get_context("fork").Process(target=target, args=args)
    child.start()
    child.join()

if __name__ == "__main__":
    exec(sys.argv[1])
"""


def run(folder, code, out="run", **options):
    (folder / "train.py").write_text(SCRIPT)
    return kit("run", "--out", out, "--", sys.executable, "train.py", code, cwd=folder, quoting=True, **options)


@pytest.mark.parametrize("code", ["fork(train, 0.1, lambda: 1 / 0)", "train(); fork(train, 0.1, lambda: sys.exit(3))"])
def test_a_trainer_that_fails_at_its_end_fails_the_run(code, tmp_path):
    assert "trained and then failed" in run(tmp_path, code, expect=2).stderr


def test_a_fork_is_no_draw_and_its_training_is_recorded(tmp_path):
    for out, lr in (("a", 0.1), ("b", 0.1), ("c", 0.2)):
        run(tmp_path, f"train(); fork(lambda: 1 / 0); fork(train, {lr})", out)
    assert judge(tmp_path / "a", tmp_path / "b")["verdict"] == "identical"
    assert judge(tmp_path / "c", tmp_path / "a")["first"]["step"] == 3
    assert open_record(tmp_path / "a").of_kind("loss")["step"].to_pylist() == [1, 2, 3, 4]


@pytest.mark.sweep
def test_a_pipe_feeds_the_script_and_its_background_work_goes_on(tmp_path):
    behind = "import subprocess; open('pid', 'w').write(str(subprocess.Popen(['sleep', sys.stdin.read()]).pid))"
    run(tmp_path, f"train(); {behind}", stdin="77", cold=True)
    upload = psutil.Process(int((tmp_path / "pid").read_text()))
    assert upload.cmdline() == ["sleep", "77"]
    upload.kill()
