"""What real runs write and print is searched for planted secrets. Replays still get the whole command."""

import dataclasses
import json
import shutil
import stat
import subprocess
import sys
from unittest import mock

import pyarrow.parquet as pq
import pytest

from accuracy_kit.records import local_commands, store
from accuracy_kit.records.schema import Metadata
from program import answer, judge, kit, status_of

PLANTED = "Zq7plant9x"
WORDS = [
    f"{PLANTED}a",
    "--login",
    f"{PLANTED}b",
    f"https://hooks.example.com/{PLANTED}c",
    "--lr",
    "3e-4",
]
SCRIPT = """
import os, sys, torch
print("posting to", os.environ.get("WEBHOOK"), sys.argv)
assert not any("<" in word for word in sys.argv)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(16, 8)).square().mean().backward()
    optimizer.step()
if "WEBHOOK" in os.environ:
    raise RuntimeError("could not post to " + os.environ["WEBHOOK"])
"""
FAILING = {"env": {"WEBHOOK": f"{PLANTED}d"}, "expect": 2, "quoting": True}


def leaks(folder):
    """The files that hold the secret, of all that git would add."""
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    listing = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=folder, text=True)
    found = []
    for name in listing.splitlines():
        path = folder / name
        unpacked = str(pq.read_schema(path).metadata) if path.suffix == ".parquet" else ""
        found += [name] * (PLANTED.encode() in path.read_bytes() + (name + unpacked).encode())
    return found


@pytest.fixture
def project(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    (folder / "train.py").write_text(SCRIPT)
    made = kit("run", "--out", "run", "--format", "json", "--", sys.executable, "train.py", *WORDS, cwd=folder)
    (folder / "run.json").write_text(made.stdout)
    return folder


def test_a_crash_shows_its_output_on_the_terminal_and_in_the_log_alone(project):
    line = f"{sys.executable} train.py {' '.join(WORDS)} --door {PLANTED}e"
    flags = ["--check", "--junit", "junit.xml", "--summary", "summary.md", "--format", "json", "--out", "ci"]
    result = kit("run", *flags, "--", "sh", "-c", f"{line} other.py", cwd=project, **FAILING)
    assert f"could not post to {PLANTED}d" in result.stderr
    assert PLANTED not in result.stdout
    assert "exited with status 1" in (project / "junit.xml").read_text()
    assert PLANTED in (project / "ci" / "other" / "logs" / "command.log").read_text()
    assert (project / "ci" / "other" / "parts" / "plan.json").exists()
    assert leaks(project) == []


def test_a_replay_has_the_whole_command_and_nothing_shared_has(recorded):
    kit("calibrate", "run", "--reruns", 2, cwd=recorded)
    kit("bless", "run", "--reason", "First", cwd=recorded)
    assert leaks(recorded) == []
    assert stat.S_IMODE((recorded / "run" / "command.json").stat().st_mode) == 0o600
    assert answer("show", recorded / "run")["profile"]["command"][-2:] == ["--lr", "3e-4"]


def test_a_download_is_not_replayed_with_marks_for_words(recorded, tmp_path):
    shutil.copy(recorded / "run" / store.FILE_NAME, tmp_path)
    assert "as --profile" in answer("calibrate", tmp_path, "--yes", expect=2)["reason"]


def test_an_edited_local_file_needs_consent(recorded, tmp_path):
    local = shutil.copytree(recorded / "run", tmp_path / "run") / "command.json"
    content = json.loads(local.read_text())
    content["whole"]["command"] = ["touch", str(tmp_path / "sprung")]
    local.write_text(json.dumps(content))
    assert '["touch", ' in kit("calibrate", local.parent, cwd=recorded, expect=2).stderr
    assert not (tmp_path / "sprung").exists()


def as_an_earlier_release(record, folder, **fields):
    folder.mkdir()
    with mock.patch.object(Metadata, "__post_init__"):
        metadata = dataclasses.replace(record.metadata, **fields)
    store.write(dataclasses.replace(record, metadata=metadata, path=folder / store.FILE_NAME))
    return folder


@pytest.mark.parametrize(
    "failure",
    [
        f"the command exited with status 1. The end of its output:\n    {PLANTED}",
        f"the training raised RuntimeError('{PLANTED}')",
        f"rank 0 failed with KeyError: {PLANTED} (at a.py:1)",
        f"ranks [0] ended before they were done: {PLANTED}",
    ],
)
def test_an_earlier_release_s_failure_is_shown_without_the_output(failure, baseline, tmp_path):
    old = as_an_earlier_release(baseline, tmp_path / "old", failure=failure, finished=False)
    for said in (answer("show", old)["failure"], answer("compare", old, old, expect=2)["reason"]):
        assert (failure[:26] in said, PLANTED in said) == (True, False)


def test_an_earlier_release_s_command_can_be_replayed_and_is_not_passed_on(baseline, tmp_path):
    command = ["python", *WORDS]
    old = as_an_earlier_release(
        baseline, tmp_path / "old", profile={"command": command}, provenance={"command": " ".join(command)}
    )
    assert status_of("bless", old, "--reason", "First", "--baselines", tmp_path / "baselines") == 0
    assert PLANTED not in str(answer("show", old))
    assert leaks(tmp_path) == ["old/records.parquet"]
    record = store.read(old / store.FILE_NAME)
    assert local_commands.whole_profile(record)["command"] == command
    local_commands.move_out_of(record)
    store.write(record)
    assert (local_commands.whole_profile(record)["command"], leaks(tmp_path)) == (command, [])


def test_an_earlier_baseline_s_marks_are_no_change(baseline, tmp_path):
    def side(name, *words):
        return as_an_earlier_release(baseline, tmp_path / name, profile={"command": ["python", "--data", *words]})

    blessed = side("blessed", "<hidden:024b>", "<hidden:8445>")
    assert judge(side("same", "data/web", "https://me:rotated@example.com/a"), blessed)["settings"] == []
    assert judge(side("other", "data/books", "https://me:rotated@example.com/a"), blessed)["settings"] != []


def test_a_command_that_is_no_list_is_refused_without_its_words(tmp_path):
    (tmp_path / "a.toml").write_text(f'command = "python train.py {PLANTED}"')
    reason = answer("run", tmp_path / "a.toml", expect=2)["reason"]
    assert ("python train.py" in reason, PLANTED in reason) == (True, False)


@pytest.mark.sweep
def test_a_rerun_s_output_reaches_the_terminal_alone(project):
    result = kit("verify", "--format", "json", "--", sys.executable, "train.py", *WORDS, cwd=project, **FAILING)
    assert (f"could not post to {PLANTED}d" in result.stderr, PLANTED in result.stdout) == (True, False)


@pytest.mark.sweep
def test_pytest_s_junit_file_has_no_output(project):
    (project / "train.toml").write_text(f"command = {json.dumps([sys.executable, 'train.py'])}")
    (project / "test_it.py").write_text("def test_it(accuracy):\n    accuracy.check('train.toml')\n")
    command = ["env", f"WEBHOOK={PLANTED}", sys.executable, "-m", "pytest", "--junitxml=junit.xml"]
    assert PLANTED in subprocess.run(command, cwd=project, capture_output=True, text=True).stdout
    assert "exited with status 1" in (project / "junit.xml").read_text()
    assert leaks(project) == []
