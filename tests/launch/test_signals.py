"""A signal reaches each process of the training once, and the launcher waits for the save."""

import glob
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

import warm
from accuracy_kit.readers.runs import open_record
from program import COMMAND, free_port, kit

SCRIPT = """
import itertools, os, signal, subprocess, time, torch
rank, heard = os.environ.get("RANK", os.environ["ACCURACY_KIT_NODE_RANK"]), []
if "NODES" in os.environ:
    os.environ.update(RANK=rank, WORLD_SIZE="2")
for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2"):
    signal.signal(getattr(signal, f"SIG{name}"), lambda number, _: heard.append(signal.Signals(number).name))
os.chdir("ray")
helper = "HELPER" in os.environ and subprocess.Popen(["cat"], stdin=subprocess.PIPE)
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
batches = iter(torch.utils.data.DataLoader(torch.ones(99, 2), num_workers=int(os.environ.get("WORKERS", 0))))
for step in range(1, 9):
    model(next(batches)).sum().backward()
    optimizer.step()
    if step == 3:
        open(f"ready-{rank}", "w").close()
        while not heard:
            time.sleep(0.01)
        open(f"saving-{rank}", "w").close()
        while not os.path.exists("written"):
            time.sleep(0.01)
        open(f"saved-{rank}", "w").write(" ".join(["no helper"] if helper and helper.poll() else heard))
        if "GO_ON" not in os.environ:
            break
"""
PLAIN = ["--", sys.executable, "train.py"]
WRAPPED = ["--", "sh", "-c", f"{sys.executable} train.py; true"]
UNDER_A_TRAP = f"trap true EXIT; timeout 1h {sys.executable} train.py"
TORCHRUN = ["--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
RUN = ["run", "--out", "run"]
slow = [pytest.mark.sweep, pytest.mark.cold]


class Job:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        (folder / "train.py").write_text(SCRIPT)
        (folder / "ray").mkdir()  # even a rerun writes to Ray's folder in place

    def start(self, *arguments, **variables):
        options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        variables["RAY_TMPDIR"] = str(self.folder)
        launcher = psutil.Popen([*COMMAND, *arguments], cwd=self.folder, env=warm.environment(variables), **options)
        self._stack.enter_context(launcher)
        self._stack.callback(lambda: launcher.poll() is None and launcher.kill())
        self._stack.callback((self.folder / "ray" / "written").touch)
        return launcher

    def reach(self, stage, ranks=1):
        deadline = time.monotonic() + 120
        # Unlike `Path.rglob`, this passes over a folder that the launcher removes meanwhile.
        while len(glob.glob(f"**/{stage}-*", root_dir=self.folder, recursive=True, include_hidden=True)) < ranks:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def save(self, seconds=0.7, ranks=1):
        """Let the save take that long."""
        self.reach("saving", ranks)
        time.sleep(seconds)
        (self.folder / "ray" / "written").touch()

    @property
    def saved(self):
        return [path.read_text() for path in self.folder.rglob("saved-*")]


@pytest.fixture
def job(tmp_path):
    with ExitStack() as stack:
        yield Job(tmp_path, stack)


def ended(launcher, status=2):
    said = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == status, said
    return said


def are_gone(processes):
    return all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(processes, 10)[1])


@pytest.mark.parametrize(
    "name", ["SIGTERM", "SIGUSR1", *(pytest.param(f"SIG{it}", marks=slow) for it in ("INT", "HUP", "QUIT", "USR2"))]
)
def test_the_save_is_waited_for_and_gives_no_verdict(name, job):
    launcher = job.start(*RUN, *PLAIN)
    job.reach("ready")
    launcher.send_signal(getattr(signal, name))
    os.killpg(launcher.pid, getattr(signal, name))  # as `timeout` does
    job.save()
    said = ended(launcher)
    assert ("interrupted" in said, "a second signal" in said) == (True, "USR" not in name)
    metadata = open_record(job.folder / "run").metadata
    assert (job.saved, metadata.finished, metadata.steps) == ([name], False, 3)


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        pytest.param([*RUN, *WRAPPED], {}, marks=slow, id="a shell"),
        pytest.param([*RUN, "--", "bash", "-c", UNDER_A_TRAP], {}, marks=slow, id="a trap and a timeout"),
        pytest.param([*RUN, *PLAIN], {"HELPER": "1"}, marks=slow, id="a helper"),
        pytest.param(["verify", *WRAPPED], {}, marks=slow, id="verify"),
        pytest.param([*RUN, "--check", "--junit", "junit.xml", *PLAIN], {}, marks=slow, id="a suite"),
        pytest.param([*RUN, *PLAIN], {"WORKERS": "1"}, marks=slow, id="a DataLoader"),
    ],
)
def test_a_signal_gets_through_what_is_around_the_training(arguments, variables, job):
    launcher = job.start(*arguments, **variables)
    job.reach("ready")
    launcher.terminate()
    job.save()
    ended(launcher)
    assert job.saved == ["SIGTERM"]


@pytest.mark.sweep
@pytest.mark.cold
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_neither_a_timeout_nor_a_grace_ends_a_save(name, job):
    launcher = job.start(*RUN, "--set", "timeout=20", *PLAIN)
    job.reach("ready")
    launcher.send_signal(getattr(signal, name))
    job.save(32)
    ended(launcher)
    assert job.saved == [name]


@pytest.mark.sweep
@pytest.mark.cold
@pytest.mark.parametrize(("name", "status", "variables"), [("SIGTERM", 2, {}), ("SIGUSR1", 0, {"GO_ON": "1"})])
def test_each_of_torchrun_s_workers_gets_it_once(name, status, variables, job):
    launcher = job.start(*RUN, *TORCHRUN, f"--master-port={free_port()}", "train.py", **variables)
    job.reach("ready", 2)
    launcher.send_signal(getattr(signal, name))
    job.save(ranks=2)
    ended(launcher, status)
    assert job.saved == [name] * 2


@pytest.mark.sweep
@pytest.mark.cold
@pytest.mark.parametrize("arguments", [RUN, ["verify"]], ids=lambda arguments: arguments[0])
def test_a_signal_to_every_process_of_the_job_is_not_repeated(arguments, job):
    launcher = job.start(*arguments, *PLAIN)
    job.reach("ready")
    for process in [launcher, *launcher.children(recursive=True)]:
        process.terminate()
    job.save(1.5)
    ended(launcher)
    assert job.saved == ["SIGTERM"]


def test_a_notice_that_the_training_outlives_is_no_interruption(job):
    launcher = job.start(*RUN, *WRAPPED, GO_ON="1")
    job.reach("ready")
    launcher.send_signal(signal.SIGUSR1)
    job.save(0)
    ended(launcher, 0)
    assert (job.saved, open_record(job.folder / "run").metadata.steps) == (["SIGUSR1"], 8)


@pytest.mark.parametrize("arguments", [RUN, pytest.param(["verify"], marks=slow)], ids=lambda arguments: arguments[0])
def test_a_second_signal_ends_it(arguments, job):
    launcher = job.start(*arguments, *PLAIN)
    job.reach("ready")
    family = launcher.children(recursive=True)
    launcher.terminate()
    job.reach("saving")
    launcher.send_signal(signal.SIGINT)
    ended(launcher)
    assert (job.saved, are_gone(family)) == ([], True)


@pytest.mark.sweep
@pytest.mark.cold
@pytest.mark.parametrize("was_stopping", [False, True])
def test_a_killed_launcher_leaves_time_to_save_and_no_orphan(was_stopping, job):
    launcher = job.start(*RUN, *WRAPPED)
    job.reach("ready")
    family = launcher.children(recursive=True)
    if was_stopping:
        launcher.terminate()
        job.reach("saving")
    launcher.kill()
    job.save(5)
    assert (are_gone(family), job.saved) == (True, ["SIGTERM"])


def two_hosts(job, *arguments, **variables):
    flags = [*RUN, "--nodes", "2", "--node-rank"]
    return [job.start(*flags, node, *arguments, NODES="2", **variables) for node in "01"]


@pytest.mark.sweep
@pytest.mark.parametrize("signalled", [[0], [1], [1, 0]], ids=str)
def test_all_hosts_save_whichever_is_signalled(signalled, job):
    """A host that got no signal is stopped once the other has ended."""
    launchers = two_hosts(job, *PLAIN)
    job.reach("ready", 2)
    for node in signalled:
        launchers[node].send_signal(signal.SIGHUP)
    job.save(1, ranks=len(signalled))
    assert all("interrupted" in ended(launcher) for launcher in launchers)
    assert sorted(job.saved) == ["SIGHUP", "SIGHUP" if len(signalled) == 2 else "SIGTERM"]
    assert open_record(job.folder / "run").metadata.steps == 3


@pytest.mark.sweep
def test_a_tapped_command_saves_too(job):
    saving = "trap 'touch saving-0; sleep 4; echo TERM > saved-0; exit' TERM; touch ready-0; sleep 60"
    launcher = job.start("tap", "--", "sh", "-c", saving)
    job.reach("ready")
    launcher.terminate()
    ended(launcher)
    assert job.saved == ["TERM\n"]


@pytest.mark.sweep
def test_a_stopped_script_finishes_the_save_in_its_finally_block(job):
    saving = "try:\n    import train\nfinally:\n    import time; time.sleep(33); open('saved-0', 'w').write('all')"
    (job.folder / "outer.py").write_text(saving)
    kit(*RUN, "--steps", 1, "--", sys.executable, "outer.py", cwd=job.folder)
    assert job.saved == ["all"]


BREAKING = """
import os, pathlib, sys, time
from accuracy_kit.launch import protocol
protocol.mark_path(pathlib.Path(os.environ[protocol.OUT_VARIABLE]), "broken").write_text(os.environ["WHY"])
time.sleep(float(sys.argv[1]))
open(f"saved-{os.getpid()}", "w").close()
"""


@pytest.mark.parametrize(
    ("why", "said"), [("the recorder fell over", "fell over"), pytest.param("", "could not write why", marks=slow)]
)
def test_a_training_whose_recorder_failed_has_no_timeout_and_no_verdict(why, said, job):
    launcher = job.start(*RUN, "--set", "timeout=2", "--", sys.executable, "-c", BREAKING, "2.2", WHY=why)
    assert said in ended(launcher)
    assert (job.saved, said in open_record(job.folder / "run").metadata.failure) == ([""], True)


@pytest.mark.sweep
def test_all_hosts_say_that_the_recorder_failed(job):
    launchers = two_hosts(job, "--", sys.executable, "-c", BREAKING, "1", WHY="the recorder fell over")
    assert all("fell over" in ended(launcher) for launcher in launchers)
    assert job.saved == ["", ""]
