import compileall
import gc
import os
import sys
import tempfile
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import warm
from accuracy_kit.launch import guard
from accuracy_kit.records import store
from program import ROOT, SMOKE_BASELINE, kit
from project import Project

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The tests run side by side, and torch's idle threads would spin on the other's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# torch would set this with a test's first optimizer, and the warm servers refuse programs whose variables differ.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"torchinductor_{os.getuid()}"))
os.environ["XDG_STATE_HOME"] = os.path.join(tempfile.gettempdir(), f"accuracy_kit_tests_{os.getuid()}")
# A warm server's forks would be outside a rerun's mounts. The tests of those mounts are cold, and unset this.
os.environ["ACCURACY_KIT_GUARD"] = "python"


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every program in a new interpreter")


def pytest_configure(config):
    # xdist would hand out the files with few tests last, and those are the slow ones that launch programs.
    config.option.loadscopereorder = False
    # Where Python writes no bytecode, each of the many launches would compile the kit again.
    for package in () if hasattr(config, "workerinput") else ("accuracy_kit", "kernels/accuracy_kit_kernels"):
        compileall.compile_dir(ROOT / package, quiet=2)
    if not config.getoption("cold") and not hasattr(config, "workerinput"):  # the workers share the servers
        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(warm.serving())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def variables_of_its_own():
    """Libraries set variables as they load, and the warm servers would then refuse every later file's programs."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_set_aside():
    """A recording searches Python's objects several times, which would take seconds among all the frameworks' own."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cold_if_marked(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("cold") or request.node.get_closest_marker("gpu"):
            patch.delenv(warm.VARIABLE, raising=False)
        yield


@pytest.fixture
def warm_subprocesses(cold_if_marked, monkeypatch):
    """Programs that the test starts without `kit` start warm too."""
    if path := warm.environment().get("PYTHONPATH"):
        monkeypatch.setenv("PYTHONPATH", path)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """One real run, made as a newcomer would, in a folder with no profiles or baselines of its own."""
    folder = tmp_path_factory.mktemp("smoke")
    kit("run", "smoke", "--alignment-log", cwd=folder, cold=True)
    return store.read(folder / "runs" / "smoke-1" / store.FILE_NAME)


@pytest.fixture(scope="session")
def baseline():
    return store.read(SMOKE_BASELINE)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, sys.executable)


@pytest.fixture
def guard_kind(request, monkeypatch):
    """Parametrize it with "python" or "mounts"."""
    if request.param == "mounts":
        monkeypatch.delenv(guard.CHOICE_VARIABLE)
        monkeypatch.delenv(warm.VARIABLE, raising=False)
        # Asked of the system, so that a broken probe fails the tests and does not skip them.
        trial = "mkdir l u w m && unshare -m mount -t overlay overlay -o lowerdir=l,upperdir=u,workdir=w m"
        with tempfile.TemporaryDirectory() as folder:
            if os.system(f"cd {folder} && {trial} 2>/dev/null"):
                pytest.skip("needs the right to mount an overlay")
        assert guard.limits() is None
