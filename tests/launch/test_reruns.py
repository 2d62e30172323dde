"""No command that starts a script again changes a file of the user's."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import sweeps
import warm
from file_states import state_of
from program import COMMAND, kit, report, sets
from project import Project

SCRIPT = Path(__file__).with_name("saving_script.py").read_text()

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.parametrize("guard_kind", ["python", "mounts"], indirect=True),
    pytest.mark.usefixtures("guard_kind"),
]


class Saving(Project):
    """It has trained for two steps, and the profile resumes it for two more."""

    def __init__(self, folder):
        super().__init__(folder, sys.executable)
        self.outside, self._copy = folder / "outside", folder / "copy"
        self.words = ["train.py", str(self.outside), "4"]
        command = json.dumps([sys.executable, *self.words])
        profile = f'command = {command}\n[resume]\nload = ["{{command}}"]\n'
        (self.root / "train.toml").write_text(profile)
        (self.root / "train.py").write_text(SCRIPT)
        (self.root / ".gitignore").write_text("runs/\n")
        subprocess.run([sys.executable, *self.words[:2], "2"], cwd=self.root, env=warm.environment(), check=True)
        self.good = self.commit("Train for two steps")
        shutil.copytree(self.outside, self._copy, symlinks=True)
        self.record("good")
        (self.root / "train.py").write_text(SCRIPT.replace('"none"', '"tanh"'))
        self.bad = self.commit("Approximate")
        self.record("bad")

    def record(self, name):
        kit("run", "train.toml", "--out", f"runs/{name}", cwd=self.root)
        self.put_back()

    def put_back(self):
        self.git("reset", "--hard")
        self.git("clean", "-fd")
        shutil.rmtree(self.outside)
        shutil.copytree(self._copy, self.outside, symlinks=True)

    @contextmanager
    def untouched(self):
        before = state_of(self.root, self.outside)
        yield
        assert state_of(self.root, self.outside) == before

    def report(self, *arguments, **options):
        with self.untouched():
            return report(*arguments, cwd=self.root, **options)


@pytest.fixture(scope="module")
def saving(tmp_path_factory):
    return Saving(tmp_path_factory.mktemp("reruns"))


def test_calibrate(saving):
    assert saving.report("calibrate", "runs/bad", "--reruns", 2)["reruns"] == 2


@pytest.mark.long
def test_explain(saving):
    result = saving.report("explain", "runs/bad", "runs/good")
    assert (result["cause"], "gelu" in result["culprit"]["run"]["operator"]) == ("code", True)


def test_bisect(saving):
    assert saving.report("bisect", "train.toml", "--good", saving.good)["first_bad_commit"] == saving.bad


@pytest.mark.parametrize("check", sweeps.cases(["--resume=1"], ["--against=HEAD"], ["--repeat", "--vary=UNREAD=1"]))
def test_verify(saving, check):
    """The checkpoint is fresh only in the layer."""
    # The stopped run saves in its last step only if it ends by itself.
    stop = "resume.save=" + json.dumps([sys.executable, *saving.words[:2], "3"])
    assert saving.report("verify", "train.toml", *sets(stop, "checkpoint=model.pt"), check)["verdict"] == "identical"


@pytest.mark.long
def test_two_ranks_share_their_files(saving):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    assert saving.report("verify", "--", *launcher, *saving.words)["passed"]


def test_a_checkpoint_that_the_rerun_did_not_save_is_stale(saving):
    (saving.root / "runs" / "old.pt").write_bytes((saving.root / "model.pt").read_bytes())
    result = saving.report("verify", "train.toml", "--set", "checkpoint=runs/old.pt", expect=2)
    assert "is older than this run" in result["reason"]


def test_a_kill_leaves_the_files_and_its_layer_goes_with_the_next_rerun(saving, tmp_path):
    """The script kills the kit and then itself, once it has saved."""
    command = ["sh", "-c", 'KILL=$$ exec "$@"', "sh", *COMMAND, "verify", "train.toml"]
    scratch = {"TMPDIR": str(tmp_path)}
    with saving.untouched():
        killed = subprocess.run(command, cwd=saving.root, env=warm.environment(scratch), capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    assert any("model.pt" in files for _, _, files in os.walk(tmp_path))
    said = kit("verify", "--", "true", cwd=saving.root, env=scratch, expect=2).stderr
    assert list(tmp_path.glob("ak-rerun-*")) == []
    assert ("what shell commands and other programs write" in said) == ("ACCURACY_KIT_GUARD" in os.environ)


@pytest.mark.long
def test_a_run_that_left_its_own_checkpoint_cannot_be_repeated_and_is_told_why(saving):
    kit("run", "train.toml", "--out", "runs/finished", cwd=saving.root)
    try:
        for arguments in (["calibrate", "runs/finished"], ["explain", "runs/finished", "runs/good"]):
            reason = saving.report(*arguments, expect=2)["reason"]
            assert f"{saving.outside}/step.txt, which the run itself wrote" in reason
    finally:
        shutil.rmtree(saving.root / "runs" / "finished")
        saving.put_back()
