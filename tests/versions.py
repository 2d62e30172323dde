"""Skips for a framework that is absent, or of another version. With the pinned ones, nothing here skips."""

import importlib.metadata
import re
from pathlib import Path

import pytest
import torch


def has_torch(version):
    return torch.__version__ >= f"{version}.0.dev0"


def needs_torch(version):
    return pytest.mark.skipif(not has_torch(version), reason=f"needs torch {version}")


def needs(package, pinned=False):
    """With `pinned`, the test holds only for the version in requirements.txt."""
    wanted = re.search(rf"(?m)^{package}==(.*)", (Path(__file__).parent.parent / "requirements.txt").read_text())
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return pytest.mark.skip(reason=f"needs {package}")
    return pytest.mark.skipif(pinned and found != wanted[1], reason=f"needs the pinned {package}, and this is {found}")
