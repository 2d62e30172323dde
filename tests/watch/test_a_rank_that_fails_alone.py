"""Wherever one rank's replay of a sharded step fails, no rank waits for it, and the job keeps its bits."""

import subprocess

import pytest

import warm
from watching import endings, job, watch

# The Nth step's replay fails at its Nth place, which is a module's call or its gradient.
FAILING = """
import os, runpy, sys, torch
from accuracy_kit.watch import inquiry
from accuracy_kit.watch.replay.passes import Replay

count = {"looks": 0, "places": 0, "failures": 0}
look_into, module_call = inquiry.Inquiry.look_into, Replay._module_call

def look_again(self, *arguments):
    count.update(looks=count["looks"] + 1, places=0)
    try:
        return look_into(self, *arguments)
    finally:
        count["failures"] += bool(self.failure)
        self.failure = None

def place(*_):
    count["places"] += 1
    if os.environ["RANK"] == "1" and count["places"] == count["looks"]:
        raise ZeroDivisionError

def call(*args, **kwargs):
    output = module_call(*args, **kwargs)
    place()
    if getattr(output, "requires_grad", False):
        output.register_hook(place)
    return output

place.__globals__["__name__"] = "accuracy_kit.failing"  # or a replay would undo the counting
inquiry.Inquiry.look_into, Replay._module_call = look_again, call
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0])
os.write(1, f"{count['failures']} failures on rank {os.environ['RANK']}\\n".encode())
"""


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(["fsdp2"], id="fsdp2"),
        pytest.param(["deepspeed", "3"], id="zero3", marks=pytest.mark.long),
        pytest.param(["megatron", "--tp", "2"], id="megatron-tp", marks=pytest.mark.long),
    ],
)
def test_the_job_ends_with_its_own_bits(layout, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    plain = job(*layout, "--steps", 26, ranks=2)
    alone = subprocess.run(plain, cwd=tmp_path, env=warm.environment(), capture_output=True, text=True, check=True)
    command = job(*plain[-len(layout) - 3 :], ranks=2, script=tmp_path / "failing.py")
    result, found = watch(tmp_path, command, "--recheck-every", 1)
    assert (endings(result.stdout), found) == (endings(alone.stdout), [])
    assert "26 failures on rank 1" in result.stdout
