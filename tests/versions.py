"""Skips for what an older torch lacks. With the pinned one, nothing here skips."""

import pytest
import torch


def has_torch(version):
    return torch.__version__ >= f"{version}.0.dev0"


def needs_torch(version):
    return pytest.mark.skipif(not has_torch(version), reason=f"needs torch {version}")
