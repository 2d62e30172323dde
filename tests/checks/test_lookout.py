"""What is announced while a run goes on, held against the report at its end."""

import math
import shutil

import pytest
import torch

from accuracy_kit import Recorder
from accuracy_kit.checks import Lookout, findings_of
from accuracy_kit.readers.runs import open_record
from accuracy_kit.records import merge, parts
from catalogue import CASES, ranks_of
from forked_runs import recorded_run

ANNOUNCED = {"replicas_in_norm", "clip_before_unscale", "short_last_window"}
"""One from the rows, one from both rows and evidence, and one from evidence alone."""


@pytest.fixture
def told(monkeypatch, tmp_path):
    """Before a merge, its parts grow once more, half a line at a time. This has each finding, and the lines by then."""
    found, finish, copy = [], merge._finish, tmp_path / "growing"

    def replay(run, *arguments):
        lines = [parts.path_of(run, rank).read_bytes().splitlines(True) for rank in parts.ranks_present(run)]
        shutil.copytree(run / parts.FOLDER, copy / parts.FOLDER, ignore=shutil.ignore_patterns("*.jsonl"))
        lookout = Lookout(copy, lambda finding: found.append((finding, parts.last_step(copy))))
        for step in zip(*lines, strict=False):
            for rank, line in enumerate(step):
                for half in (line[:20], line[20:]):
                    with parts.path_of(copy, rank).open("ab") as file:
                        file.write(half)
                    lookout.look()
        return finish(run, *arguments)

    monkeypatch.setattr(merge, "_finish", replay)
    return found


def train(out, steps=8, nan_at=None, scaler=None, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    model.mask = torch.nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), scaler or torch.amp.GradScaler(enabled=False)
    with Recorder(model, optimizer, out, **options):
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(2, 4)).sum() * (math.nan if step == nan_at else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    return open_record(out)


def test_a_nan_is_told_once_a_step_later(told, tmp_path):
    (finding,) = findings_of(train(tmp_path / "run", nan_at=4))
    assert (told, finding.step) == ([(finding, 5)], 4)


@pytest.mark.sweep
def test_an_allowed_finding_is_not_told(told, tmp_path):
    (finding,) = findings_of(train(tmp_path / "run", nan_at=4, allow_findings=["non-finite"]))
    assert (told, finding.allowed) == ([], True)


def test_masks_and_skipped_steps_are_not_told(told, tmp_path):
    record = train(tmp_path / "run", nan_at=4, scaler=torch.amp.GradScaler("cpu"))
    assert (told, record.metadata.masks, record.skipped_steps.to_pylist()) == ([], ["mask"], [4])


@pytest.mark.sweep
@pytest.mark.parametrize("is_refreshed", [True, False])
def test_stochastic_rounding_is_given_time_to_show(told, tmp_path, is_refreshed):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2, bias=False).bfloat16()
    main = model.weight.detach().float().requires_grad_()
    with Recorder(model, optimizer := torch.optim.SGD([main], lr=0.1), tmp_path / "run"):
        for _ in range(40):
            model.zero_grad()
            model(torch.randn(3, 2).bfloat16()).sum().backward()
            main.grad = model.weight.grad.float()
            optimizer.step()
            noise = torch.randint(1 << 16, main.shape, dtype=torch.int32)
            if is_refreshed:
                model.weight.data.copy_(((main.detach().view(torch.int32) + noise) & -65536).view(torch.float32))
    record = open_record(tmp_path / "run")
    assert record.metadata.capabilities.get("rounds_stochastically", False) == is_refreshed
    assert [finding.code for finding, _ in told] == ["stale-weights"] * (not is_refreshed)


@pytest.mark.sweep
@pytest.mark.long
@pytest.mark.parametrize(("name", "bug"), CASES)
def test_nothing_is_told_that_the_report_lacks(told, tmp_path, name, bug):
    final = findings_of(recorded_run(name, ranks_of(name), bug, tmp_path).record)
    assert [finding for finding, _ in told if finding not in final] == []
    assert told or not (bug and name in ANNOUNCED)
