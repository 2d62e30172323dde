"""Faults around a run or a blessing lose nothing. Those within the reference training are in commands/."""

import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from accuracy_kit.baselines.bless import _review_text
from accuracy_kit.readers.runs import open_record
from accuracy_kit.records import local_commands, store
from program import COMMAND, SMOKE_BASELINE, find, kit, sets, status_of, variant

ENDLESS = """
import itertools, os, signal, subprocess, time, torch
signal.signal(signal.SIGTERM, signal.SIG_IGN)
worker = subprocess.Popen(["sleep", "1000"], start_new_session=True)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
for step in itertools.count(1):
    model(torch.ones(2)).backward()
    optimizer.step()
    time.sleep(0.01)
"""


def alive(processes):
    return [member for member in psutil.wait_procs(processes, 10)[1] if member.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_launcher_takes_a_stubborn_command_along_and_keeps_out_a_second(number, tmp_path):
    command = [*COMMAND, "run", "--out", "run", "--", sys.executable, "-c", ENDLESS]
    launchers = [psutil.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    part = tmp_path / "run" / "parts" / "rank-0.jsonl"
    while not part.exists() or part.read_bytes().count(b"\n") < 5:
        assert psutil.wait_procs(launchers, 0.1)[1]
    (loser,), (winner,) = psutil.wait_procs(launchers, 1)
    assert "already exists" in loser.stderr.read()
    family = winner.children(recursive=True)
    winner.send_signal(number)
    assert winner.wait(30) == (2 if number == signal.SIGINT else -number)
    assert (len(family), alive(family)) == (3, [])
    metadata = open_record(tmp_path / "run").metadata
    assert not metadata.finished
    assert metadata.steps >= 3


def limited(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_names_the_rank_and_keeps_the_finished_steps(tmp_path):
    small = sets("parallel.ranks=2", "model.layers=1", "data.global_batch=2", "kernels=reference", "steps=1000")
    result = subprocess.run(
        [*COMMAND, "run", "invariant", "--out", "run", *small],
        cwd=tmp_path,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=limited(600_000),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "cannot write" in result.stderr
    assert "parts/rank-" in result.stderr
    assert open_record(tmp_path / "run").metadata.steps >= 1


def other_run(baseline, folder, mark):
    return variant(baseline, folder, lambda rows: find(rows, 10, "loss").update(digest=mark * 32))


def is_consistent(folder):
    blessed = store.read(folder / "smoke" / "portable.parquet")
    return (folder / "smoke" / "portable.txt").read_text() == _review_text(blessed)


def test_blessings_at_once_leave_one_whole_baseline(baseline, tmp_path):
    runs = [other_run(baseline, tmp_path / mark, mark) for mark in "abcd"]
    blessings = [
        subprocess.Popen([*COMMAND, "bless", run.path, "--reason", str(run.path)], cwd=tmp_path) for run in runs
    ]
    assert [blessing.wait(60) for blessing in blessings] == [0] * 4
    assert is_consistent(tmp_path / "baselines")
    assert len(list((tmp_path / "baselines" / "smoke").iterdir())) == 2


KILLED_AT_A_SYNC = """
import os, signal, sys
from accuracy_kit.cli.main import main
left, sync = [int(sys.argv.pop(1))], os.fsync
os.fsync = lambda file: sync(file) if left.append(left.pop() - 1) or left[0] else os.kill(os.getpid(), signal.SIGKILL)
main()
"""


@pytest.mark.parametrize("sync", [1, 2])
def test_a_killed_blessing_leaves_a_whole_baseline_and_the_next_tidies_up(sync, baseline, tmp_path):
    folder = tmp_path / "baselines"
    old, new = (other_run(baseline, tmp_path / mark, mark) for mark in "ab")
    assert status_of("bless", old.path, "--reason", "Old", "--baselines", folder) == 0
    command = [sys.executable, "-c", KILLED_AT_A_SYNC, str(sync), "bless", new.path, "--reason", "New"]
    assert subprocess.run(command, cwd=tmp_path).returncode == -signal.SIGKILL
    assert store.read(folder / "smoke" / "portable.parquet").rows.equals((old, new)[sync - 1].rows)
    assert status_of("bless", new.path, "--reason", "New", "--baselines", folder) == 0
    assert (is_consistent(folder), len(list((folder / "smoke").iterdir()))) == (True, 2)


@pytest.mark.parametrize("name", ["../outside", "/outside", "..", "a/../../outside", "a\0b", ""])
def test_no_name_leads_a_write_outside(name, baseline, tmp_path):
    runs = [variant(baseline, tmp_path / "a", name=name), variant(baseline, tmp_path / "b", environment={"key": name})]
    before = sorted(tmp_path.rglob("*"))
    for arguments in (*([run.path] for run in runs), [SMOKE_BASELINE, "--name", name]):
        assert status_of("bless", *arguments, "--reason", "Why", "--baselines", tmp_path / "baselines") == 2
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("command", ["run", "verify"])
def test_out_overwrites_nothing(command, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        assert status_of(command, "smoke", "--out", out) == 2
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("notes.txt", "mine")]


def test_explain_asks_before_it_runs_a_stored_command(baseline, tmp_path):
    profile = {"command": ["sh", "-c", "echo spr''ung"], "seed": 0}
    (tmp_path / "run.toml").write_text('command = ["true"]')
    for name in "ab":
        provenance = {"profile_file": f"{name}/planted.toml"}
        variant(other_run(baseline, None, name), tmp_path / name, profile=profile, provenance=provenance)
        local_commands.write(tmp_path / name, profile)
        (tmp_path / name / "planted.toml").write_text(f"command = {json.dumps(profile['command'])}")
    for flags, answer in (([], ""), (["--profile", "run.toml"], "n\n"), ([], "y\n")):
        for command in ("show", "compare"):
            status_of(command, tmp_path / "a", *[tmp_path / "b"] * (command == "compare"))
        result = kit("explain", "a", "b", *flags, cwd=tmp_path, expect=2, stdin=answer)
        assert f"command = {json.dumps(profile['command'])}" in result.stderr
        assert ("sprung" in result.stderr) == (answer == "y\n")


UNEVEN = """
import os, time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
for step in range(2 if os.environ["RANK"] == "1" else 3):
    model(torch.ones(2)).backward()
    optimizer.step()
open(f"done-{os.environ['RANK']}", "w")
while not os.path.exists("done-0") or not os.path.exists("done-1"):
    time.sleep(0.1)
os.kill(os.getpid(), 9)
"""


def test_a_command_s_rank_that_fell_behind_is_named(tmp_path):
    (tmp_path / "train.py").write_text(UNEVEN)
    ranks = f"export WORLD_SIZE=2; RANK=0 {sys.executable} train.py & RANK=1 {sys.executable} train.py"
    message = kit("run", "--out", "run", "--", "sh", "-c", ranks, cwd=tmp_path, expect=2).stderr
    assert "ranks [1] stayed behind the others, at step 2" in message
    assert open_record(tmp_path / "run").metadata.steps == 2
