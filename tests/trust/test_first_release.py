"""Baselines that the first release blessed still pass, and still catch a change."""

import hashlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

import first_release
from accuracy_kit import Recorder
from accuracy_kit.records import store
from accuracy_kit.workflows import check
from program import ROOT, judge, kit, report, sets, status_of

STORED = Path(__file__).parent / "format_1"
TOY = ROOT / "tests" / "toy_framework"
SHA256 = {
    "flatland": "bf51ea39ce9d081a2935740f832967956efa714553d7cc0ada0c1bfd32c991fb",
    "main_copies": "f2a8076b19c61dec27d65a24b23207459e0cf74d35462402e23454af026455ee",
    "plain": "07aa9bee4c10a72f031d856365c09f9700e7ecfb71a1b20f564b88c453983e70",
}


def stored(name):
    path = STORED / name / "portable.parquet"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[name], "never make this file anew"
    return path


@pytest.mark.parametrize("name", ["plain", "main_copies"])
def test_every_old_row_is_compared_and_newer_rows_are_counted(name, tmp_path, monkeypatch, capsys):
    run, rows = tmp_path / name, len(store.read(stored(name)).rows)
    getattr(first_release, name)(run)
    result = judge(run, stored(name))
    assert (result["verdict"], result["compared"]["records"], result["settings"]) == ("identical", rows, [])
    assert (result["not_compared"]["run"] > 0, "bless a new run" in result["notes"][0]) == (True, True)
    assert judge(stored(name), run)["passed"]
    getattr(first_release, name)(tmp_path / "changed", lr=0.2)
    assert judge(tmp_path / "changed", stored(name))["first"]["kind"] == "lr"

    monkeypatch.setattr(check, "_LARGE", 0)
    assert check.Check()(run, stored(name)).tally.paired == rows

    folder = ("--baselines", shutil.copytree(STORED, tmp_path / "baselines"))
    assert status_of("compare", run, *folder) == status_of("bless", run, "--reason", "More rows", *folder) == 0
    assert "BLESSED" in capsys.readouterr().out
    assert judge(run, folder[1] / name / "portable.parquet")["not_compared"] == {"run": 0, "reference": 0}


def test_a_framework_that_has_since_got_an_adapter_is_checked_as_it_was(tmp_path):
    shutil.copy(TOY / "flatland.py", tmp_path)
    command = (*sets("numerics=portable"), "--", sys.executable, "flatland.py")
    installed = {"cwd": tmp_path, "env": {"PYTHONPATH": str(TOY)}}
    result = report("run", "--check", "--baselines", STORED, *command, **installed)
    assert result["compared"]["records"] == len(store.read(stored("flatland")).rows)
    assert (
        "0.weight" in store.read(tmp_path / result["run"] / store.FILE_NAME).of_kind("cast_weight")["name"].to_pylist()
    )
    shutil.rmtree(tmp_path / result["run"] / "plain")
    assert "keep_plain_record=true" in kit("compare", result["run"], stored("flatland"), cwd=tmp_path, expect=2).stderr


def test_a_pattern_for_the_names_of_the_first_release_still_holds(tmp_path):
    model = torch.nn.Linear(2, 2).bfloat16()
    optimizer = torch.optim.SGD([weight.detach().float() for weight in model.parameters()])
    with Recorder(model, optimizer, tmp_path, include="parameter.*"):
        optimizer.step()
    assert "parameter.1" in store.read(tmp_path / "plain" / store.FILE_NAME).rows["name"].to_pylist()
