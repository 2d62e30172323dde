"""A script that tests its own loss or gradients, and skips the update, still has its NaN explained."""

import pytest

from watching import job, watch

pytestmark = pytest.mark.sweep
SKIPPING = """
import sys, torch
from torch import nn
torch.manual_seed(0)
test, last = sys.argv[1], int(sys.argv[2])

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, 8, bias=False), nn.Linear(1, 1)

    def forward(self, x):
        return self.head(self.first(x).square().sum(1, keepdim=True).sqrt())

def train(step):
    x = torch.randn(16, 8)
    if 20 <= step <= last:
        x[3] = float("nan") if test == "loss" else 0
    output = model(x)
    loss, optional = output.square().mean(), nn.L1Loss()(output[:0], output[:0])
    if not loss.isfinite():
        return
    optimizer.zero_grad()
    (loss + optional if optional.isfinite() else loss).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0) if test == "norm" else model.first.weight.grad.norm()
    if norm.isfinite():
        optimizer.step()

model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(1, 81):
    train(step)
print("finished")
"""
SCALING = """
import torch
torch.manual_seed(0)
model, scale, skips = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)), 2.0**14, 0
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(60):
    with torch.autocast("cpu", torch.float16):
        loss = (model(torch.randn(16, 8)).float() - 1).square().mean()
    optimizer.zero_grad()
    loss.backward(torch.tensor(scale))
    for weight in model.parameters():
        weight.grad /= scale
    if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()
        scale *= 1.1
    else:
        scale, skips = scale / 2, skips + 1
print(skips)
"""
TESTS = ["loss", "norm", "gradient"]


def skipping(folder, *arguments):
    (folder / "train.py").write_text(SKIPPING)
    return job(*arguments, script=folder / "train.py")


@pytest.mark.parametrize("test", TESTS)
def test_one_skipped_step(test, tmp_path):
    _, (found,) = watch(tmp_path, skipping(tmp_path, test, 20))
    assert (found["code"], found["step"], found["samples"]) == ("non-finite", 20, [3])
    assert (found["in_backward"], "Sqrt" in found["operator"]) == (test != "loss",) * 2


@pytest.mark.parametrize("test", TESTS)
def test_a_job_that_skips_every_step_is_stopped(test, tmp_path):
    result, (found,) = watch(tmp_path, skipping(tmp_path, test, 80), "--stop-on", "non-finite", expect=1)
    assert (found["code"], found["step"], result.stdout) == ("non-finite", 20, "")


def test_a_term_that_the_script_leaves_out_of_its_loss_is_no_incident(tmp_path):
    assert watch(tmp_path, skipping(tmp_path, "loss", 0))[1] == []


def test_the_skips_of_a_scripts_own_loss_scaler_are_no_incident(tmp_path):
    (tmp_path / "train.py").write_text(SCALING)
    result, found = watch(tmp_path, job(script=tmp_path / "train.py"))
    assert (int(result.stdout) > 2, found) == (True, [])
