import shutil
import subprocess
import sys

import pytest

from program import ROOT

KERNEL = """
from accuracy_kit_kernels.constant import VALUE
from accuracy_kit_kernels.numba_tools import kernel

@kernel
def value():
    return VALUE
"""
CALL = "from accuracy_kit_kernels.user import value; print(value(), len(value.stats.cache_hits))"


@pytest.mark.sweep
def test_a_cached_kernel_follows_a_change_in_another_file(tmp_path):
    package = tmp_path / "accuracy_kit_kernels"
    shutil.copytree(ROOT / "kernels" / package.name, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "user.py").write_text(KERNEL)

    def result_and_hits(value):
        (package / "constant.py").write_text(f"VALUE = {value}\n")
        return subprocess.check_output([sys.executable, "-c", CALL], cwd=tmp_path, text=True).split()

    assert [result_and_hits(value) for value in (1, 1, 22)] == [["1", "0"], ["1", "1"], ["22", "0"]]
