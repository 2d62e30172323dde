"""`watch` passes a job's output, signals and status through, and no trouble of its own ends the job."""

import json
import os
import signal
import subprocess
import sys

import pytest

import warm
from browser import rendered
from program import COMMAND, answer, kit
from watching import endings, incidents, job, watch

LOOP = """
import os, sys, time, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer, first = torch.optim.Adam(model.parameters(), 0.01), 1
if os.path.exists("state.pt"):
    weights, state, first = torch.load("state.pt")
    model.load_state_dict(weights), optimizer.load_state_dict(state)
try:
    for step in range(first, int(sys.argv[1]) + 1):
        x = torch.randn(32, 4)
        {each_step}
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        {before_update}
        optimizer.step()
        optimizer.zero_grad()
finally:
    torch.save((model.state_dict(), optimizer.state_dict(), step + 1), "state.pt")
print("done at", step)
"""
NAN = "x[3, 1] *= float('nan') if step == 12 else 1"


def loop(folder, steps, each_step="pass", before_update="pass"):
    (folder / "train.py").write_text(LOOP.format(each_step=each_step, before_update=before_update))
    return [sys.executable, "train.py", steps]


def started(folder, command, **options):
    words = [*COMMAND, "watch", "--out", "watched", "--", *map(str, command)]
    return subprocess.Popen(words, cwd=folder, env=warm.environment(), stdout=subprocess.PIPE, text=True, **options)


def test_output_input_and_status_are_the_jobs_own(tmp_path):
    command = ["sh", "-c", 'read line; echo "$line $PYTHONHASHSEED"; echo oops >&2; exit 7']
    result, found = watch(tmp_path, command, expect=7, stdin="hello\n")
    assert (result.stdout, result.stderr.splitlines()[-1], found) == ("hello \n", "oops", [])


@pytest.mark.cold
def test_a_job_that_a_signal_ends_ends_the_launcher_by_that_signal(tmp_path):
    watch(tmp_path, ["sh", "-c", "kill -SEGV $$"], expect=-signal.SIGSEGV, cold=True)


@pytest.mark.cold
@pytest.mark.parametrize("send", [os.kill, pytest.param(os.killpg, marks=pytest.mark.sweep)])
def test_a_signal_reaches_the_job_once(send, tmp_path):
    counting = (
        "import signal, time\ngot = []\nsignal.signal(15, lambda *_: got.append(1))\nprint(flush=True)\n"
        "while not got: time.sleep(0.01)\ntime.sleep(1)\nraise SystemExit(40 + len(got))"
    )
    with started(tmp_path, [sys.executable, "-c", counting], start_new_session=True) as launcher:
        launcher.stdout.readline()
        send(launcher.pid, signal.SIGTERM)
        assert launcher.wait(60) == 41


@pytest.mark.cold
@pytest.mark.sweep
def test_the_job_outlives_a_killed_launcher_and_still_explains_a_nan(tmp_path):
    waiting = "print(step, flush=True); time.sleep(1 if step == 3 else 0); " + NAN
    with started(tmp_path, loop(tmp_path, 60, waiting)) as launcher:
        launcher.stdout.readline()
        launcher.kill()
        assert launcher.stdout.read().endswith("done at 60\n")
    assert [(found["step"], found["samples"]) for found in incidents(tmp_path / "watched")] == [(12, [3])]


@pytest.mark.cold
@pytest.mark.sweep
def test_a_full_disk_leaves_the_job_running_and_incidents_on_the_terminal(tmp_path):
    command = loop(tmp_path, 40, NAN)
    (tmp_path / "train.py").write_text((tmp_path / "train.py").read_text().replace("torch.save", "len"))
    (tmp_path / "train.py").write_text((tmp_path / "train.py").read_text().replace(', "state.pt")', ")"))
    words = ["sh", "-c", 'ulimit -f 1; exec "$@"', "sh", *COMMAND, "watch", "--out", "watched", "--", *command]
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(list(map(str, words)), cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "done at 40\n"), result.stderr
    assert "INCIDENT  non-finite at step 12" in result.stderr


BREAKING = """
import os, runpy, sys
import torch
from accuracy_kit.watch import diary

def broken(self, values, optimizer):
    if os.environ["RANK"] == "1" and self._recording.steps == 4:
        raise ZeroDivisionError

diary.Diary.note = broken
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0])
"""


@pytest.mark.sweep
def test_an_error_in_one_ranks_kit_leaves_all_ranks_training(tmp_path):
    (tmp_path / "breaking.py").write_text(BREAKING)
    plain = job("fsdp2", ranks=2)
    alone = subprocess.run(plain, env=warm.environment(), capture_output=True, text=True, check=True)
    command = job(*plain[-2:], ranks=2, script=tmp_path / "breaking.py")
    result = kit("watch", "--recheck-every", 1, "--", *command, cwd=tmp_path, quoting=True)
    assert "ZeroDivisionError" in result.stderr
    assert endings(result.stdout) == endings(alone.stdout)


def test_stop_on_ends_the_job_before_it_saves_and_the_hook_gets_the_incident(tmp_path):
    flags = ["--stop-on", "spike,non-finite", "--on-incident", 'cat > told.json; echo "$ACCURACY_KIT_STEP" >> steps']
    result, (found,) = watch(tmp_path, loop(tmp_path, 40, NAN), *flags, expect=1)
    assert not (tmp_path / "state.pt").exists()
    assert not result.stdout
    assert json.loads((tmp_path / "told.json").read_text()) == found
    assert (tmp_path / "steps").read_text() == "12\n"
    assert (found["samples"], found["module"]) == ([3], "0")
    assert "was given it" in found["cause"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "guard",
    [
        {"each_step": f"{NAN}; assert (loss := model(x).sum()).isfinite()"},
        {"each_step": NAN, "before_update": "nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)"},
    ],
)
def test_a_nan_at_which_the_script_gives_up_is_explained(guard, tmp_path):
    _, (found,) = watch(tmp_path, loop(tmp_path, 20, **guard), expect=1, quoting=True)
    assert (found["code"], found["step"], found["samples"]) == ("non-finite", 12, [3])


@pytest.mark.sweep
def test_stop_on_catches_weights_that_the_update_spoils(tmp_path):
    command = loop(tmp_path, 12, before_update="optimizer.param_groups[0]['eps'] = float('nan') if step == 12 else 1")
    _, (found,) = watch(tmp_path, command, "--stop-on", "non-finite", expect=1)
    assert (found["step"], (tmp_path / "state.pt").exists()) == (12, False)


@pytest.mark.sweep
@pytest.mark.parametrize(("flags", "expected"), [(["--stop-on"], 1), (["--allow"], 0)])
def test_a_check_finds_a_fault_that_begins_later(flags, expected, tmp_path):
    unclipped = "nn.utils.clip_grad_norm_(model.parameters() if step < 20 else [], 0.01)"
    _, found = watch(tmp_path, loop(tmp_path, 100, before_update=unclipped), *flags, "clipping-off", expect=expected)
    assert [(item["code"], item["step"]) for item in found] == [("clipping-off", 33)] * expected
    assert (tmp_path / "state.pt").exists() != expected


def test_a_restart_carries_on_with_the_steps_and_their_history(tmp_path):
    corrupt = "x[5] *= 300 if step == 32 else 1"
    watch(tmp_path, loop(tmp_path, 30, corrupt))
    _, (found,) = watch(tmp_path, loop(tmp_path, 40, corrupt))
    assert (found["code"], found["step"], found["samples"], found["module"]) == ("spike", 32, [5], "0")
    shown = answer("show", tmp_path / "watched", "--html", tmp_path / "job.html")
    assert (shown["step"], shown["starts"], shown["is_live"]) == (40, 2, False)
    page = rendered(tmp_path / "watched" / "index.html")
    assert "samples 5" in (tmp_path / "job.html").read_text()
    assert "spike" in page
    assert "gradient norm" in page


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "needs a command"),
        (["--stop-on", "nan", "--", "true"], "no such code"),
        (["--out", ".", "--", "true"], "neither empty nor"),
        (["--", "./missing"], "cannot start './missing'"),
    ],
)
def test_bad_input_is_refused_before_the_job_starts(arguments, words, tmp_path):
    (tmp_path / "mine.txt").touch()
    assert words in kit("watch", *arguments, cwd=tmp_path, expect=2).stderr


@pytest.mark.parametrize("name", [".gitignore", "checks/1-2/mine.py", "history/notes", "watch.json"])
def test_a_folder_with_the_users_own_files_is_refused_whatever_their_names(name, tmp_path):
    (file := tmp_path / "out" / name).parent.mkdir(parents=True)
    file.write_text("{}")
    assert "neither empty nor" in kit("watch", "--out", "out", "--", "true", cwd=tmp_path, expect=2).stderr
    assert file.read_text() == "{}"
