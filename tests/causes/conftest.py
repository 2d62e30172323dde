import os
import sys
import tempfile

import pytest

import warm
from accuracy_kit.launch import guard
from project import Project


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
