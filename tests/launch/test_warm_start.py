"""A program that the tests start warm must behave as it does in a new interpreter."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import warm

OBSERVER = """
import atexit, os, sys, threading, time
print(sys.argv, sys.path[0], __name__, __file__, os.getcwd(), os.environ["MINE"], input(), sys.executable)
left_open = open("left-open", "w")
left_open.write("flushed")
atexit.register(lambda: print("at exit", hasattr(sys, "last_value")))
threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
"""


@pytest.fixture(autouse=True)
def needs_servers():
    if warm.VARIABLE not in os.environ:
        pytest.skip("--cold starts nothing warm")


def run(folder, source, environment):
    (folder / "script.py").write_text(source)
    command = [sys.executable, "script.py", "a b"]
    result = subprocess.run(command, cwd=folder, env=environment, input="typed", capture_output=True, text=True)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize("end", ["", "sys.exit(3)", "sys.exit('words')", "1 / 0", "os.kill(os.getpid(), 15)"])
def test_it_sees_prints_and_ends_the_same(end, tmp_path):
    def outcome(environment):
        return run(tmp_path, OBSERVER + end, environment), (tmp_path / "left-open").read_text()

    assert outcome(warm.environment({"MINE": "1"})) == outcome(os.environ | {"MINE": "1"})


def test_it_is_warm_unless_loading_would_differ(tmp_path):
    def is_warm(**variables):
        return json.loads(
            run(tmp_path, "import sys; print(int('torch' in sys.modules))", warm.environment(variables))[1]
        )

    torch.optim.SGD(torch.nn.Linear(1, 1).parameters())  # this loads the compiler, which sets variables
    assert is_warm()
    assert is_warm(PYTHONHASHSEED="0")
    assert not is_warm(PYTHONHASHSEED="1")
    assert not is_warm(ATEN_CPU_CAPABILITY="other")
    (tmp_path / "numpy.py").touch()
    assert not is_warm()


def test_unseeded_generators_differ_between_forks(tmp_path):
    source = (
        "import random, numpy, torch; print(random.random(), numpy.random.rand(), torch.rand(2).double().sum().item())"
    )
    first, second = (run(tmp_path, source, warm.environment())[1].split() for _ in range(2))
    assert [one != other for one, other in zip(first, second, strict=True)] == [True] * 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_the_stand_in_ends_the_fork(number, tmp_path):
    (tmp_path / "script.py").write_text("import os, time; print(os.getpid(), flush=True); time.sleep(1000)")
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, env=warm.environment(), stdout=subprocess.PIPE) as stand_in:
        fork = psutil.Process(int(stand_in.stdout.readline()))
        stand_in.send_signal(number)
        assert stand_in.wait(10) == -number
    assert psutil.wait_procs([fork], 10)[1] == []
