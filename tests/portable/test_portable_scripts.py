"""`numerics = "portable"` for a script that knows nothing of it."""

import sys

import pytest

from accuracy_kit.readers.runs import open_record
from program import ROOT, kit, report, sets

PORTABLE = sets("numerics=portable")
SCRIPT = """
from accuracy_kit import digest
import threading
import torch

data = torch.utils.data.TensorDataset(torch.randn(8, 3))
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters())
for (x,) in torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, num_workers=1):
    model(x).sum().backward()
    optimizer.step()

def probe():
    try:
        torch.fft.rfft(x)
    except Exception:
        pass

thread = threading.Thread(target=probe)
thread.start()
thread.join()
"""


def test_an_unchanged_script_gives_the_committed_record(tmp_path):
    script = ROOT / "examples" / "portable_models.py"
    kit("run", *PORTABLE, "--out", "run", "--", sys.executable, script, "mixtral", cwd=tmp_path)
    expected = ROOT / "tests" / "portable" / "expected" / "mixtral" / "portable.parquet"
    assert report("compare", "run", expected, cwd=tmp_path)["verdict"] == "identical"
    kit("bless", "run", "--reason", "The first", cwd=tmp_path)
    assert (tmp_path / "baselines" / "portable_models" / "portable.parquet").exists()


@pytest.mark.cold  # the script imports the kit before torch
def test_a_refusal_fails_the_run_even_if_another_thread_swallows_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = kit("run", *PORTABLE, "--out", "run", "--", sys.executable, "train.py", cwd=tmp_path, expect=2)
    assert "aten._fft_r2c.default has no portable rule" in result.stderr
    assert "train.py:15" in result.stderr
    metadata = open_record(tmp_path / "run").metadata
    assert (metadata.finished, metadata.steps) == (False, 2)
