"""Runs that break end promptly, name the cause, and keep their finished steps."""

import signal
import subprocess

import psutil
import pytest

from program import COMMAND, kit, report, sets

BREAKING = """
import os, signal, time
import torch.distributed as dist
from accuracy_kit.parallel.mfsdp import refresh

def at_second_step_of_rank_one(action):
    calls = []
    def component(groups):
        calls.append(1)
        if len(calls) == 2 and dist.get_rank() == 1:
            action()
        refresh(groups)
    return component

raises = at_second_step_of_rank_one(lambda: 1 / 0)
dies = at_second_step_of_rank_one(lambda: os.kill(os.getpid(), signal.SIGKILL))
quits = at_second_step_of_rank_one(lambda: os._exit(0))
hangs = at_second_step_of_rank_one(lambda: time.sleep(1000))
"""
SMALL = sets("parallel.ranks=2", "model.layers=1", "data.global_batch=2")


@pytest.mark.parametrize(
    ("component", "message"),
    [
        ("raises", "rank 1 failed with ZeroDivisionError"),
        ("dies", "rank 1 was killed by SIGKILL"),
        ("quits", "rank 1 exited with status 0"),
        ("hangs", "ranks [0] wait at 'norm'; ranks [1] are in no collective"),
    ],
)
def test_a_broken_rank(component, message, tmp_path):
    (tmp_path / "breaking.py").write_text(BREAKING)
    if component == "hangs":  # a first launch may have kernels to compile, which must not count as the stall
        kit("run", "invariant", "--steps", 1, *SMALL, cwd=tmp_path)
    options = sets(f"components.refresh=breaking:{component}", f"timeout={8 if component == 'hangs' else 300}")
    assert message in kit("run", "invariant", "--out", "run", *SMALL, *options, cwd=tmp_path, expect=2).stderr
    shown = report("show", "run", cwd=tmp_path)
    assert (shown["finished"], shown["steps"], shown["records"]["loss"]) == (False, 1, 1)
    assert "unfinished" in kit("compare", "run", "run", cwd=tmp_path, expect=2).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_launcher_takes_its_ranks_along(number, tmp_path):
    endless = sets("steps=100000")
    with psutil.Popen(
        [*COMMAND, "run", "invariant", "--out", "run", *SMALL, *endless], cwd=tmp_path, stderr=subprocess.PIPE
    ) as launcher:
        part = tmp_path / "run" / "parts" / "rank-1.jsonl"
        while not part.exists() or part.read_bytes().count(b"\n") < 5:
            with pytest.raises(psutil.TimeoutExpired):
                launcher.wait(0.1)
        family = launcher.children(recursive=True)
        launcher.send_signal(number)
        assert launcher.wait(30) == (-number if number == signal.SIGKILL else 2)
    assert len(family) == 4  # two ranks, their parent and the guardian
    assert [member for member in psutil.wait_procs(family, 5)[1] if member.status() != psutil.STATUS_ZOMBIE] == []
    shown = report("show", "run", cwd=tmp_path)
    assert not shown["finished"]
    assert shown["steps"] >= 2


def test_ranks_that_refresh_in_different_orders_are_named(tmp_path):
    message = kit("run", "hfsdp", "--inject", "unordered-refresh", "--check", cwd=tmp_path, expect=2).stderr
    assert "ranks [0, 2] are at 'refresh of root'; ranks [1, 3] are at 'refresh of layers.1.experts'" in message
