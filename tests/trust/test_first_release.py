"""Baselines that the first release blessed still pass, and still catch a change."""

import hashlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

import first_release
import megatron_saves
from accuracy_kit import Recorder
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import large, store
from accuracy_kit.records.traits import BY_FORM
from accuracy_kit.workflows import check
from program import ROOT, judge, kit, report, sets, status_of, variant

STORED = Path(__file__).parent / "format_1"
TOY = ROOT / "tests" / "toy_framework"
SHA256 = {
    "fsdp_dtensor": "8c30c2a62e46a578a16fbf473cb33423dcf7598562b22d513dfef160f739cff6",
    "megatron_saves": "d75200771e77a0a05d5eeb9e4d9fd0e49cc3f1773a1021bab551cb77e8a07351",
    "torch_dist": "db9adf656c540ef16fb3ab52ea388584cdfa87923609aac37d3c4d08714fa001",
    "flatland": "bf51ea39ce9d081a2935740f832967956efa714553d7cc0ada0c1bfd32c991fb",
    "loss_scaling": "e80f637e0d946b240f90289ca9cc5188941540aaa8c772552db69ab57be3fa41",
    "main_copies": "f2a8076b19c61dec27d65a24b23207459e0cf74d35462402e23454af026455ee",
    "plain": "07aa9bee4c10a72f031d856365c09f9700e7ecfb71a1b20f564b88c453983e70",
}


def stored(name):
    (path,) = (STORED / name).glob("*.parquet")
    assert hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[name], "never make this file anew"
    return path


@pytest.mark.parametrize("name", ["plain", "main_copies", "loss_scaling"])
def test_every_old_row_is_compared_and_newer_rows_are_counted(name, tmp_path, monkeypatch, capsys):
    run, rows = tmp_path / name, len(store.read(stored(name)).rows)
    getattr(first_release, name)(run)
    result = judge(run, stored(name))
    assert (result["verdict"], result["compared"]["records"]) == ("identical", rows)
    # That training never clears its gradients, which the first release did not notice.
    assert len(result["settings"]) == len(result["findings"]) == (name == "plain")
    assert (result["not_compared"]["run"] > 0, "bless a new run" in result["notes"][0]) == (True, True)
    assert judge(stored(name), run)["passed"]
    getattr(first_release, name)(tmp_path / "changed", lr=0.2)
    assert judge(tmp_path / "changed", stored(name))["first"]["kind"] == "lr"

    monkeypatch.setattr(large, "ROWS", 0)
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


@pytest.mark.parametrize("form", ["torch_dist", "fsdp_dtensor"])
def test_a_megatron_checkpoint_is_read_as_it_was(form, tmp_path, capsys):
    same = megatron_saves.save(tmp_path / "iter_0000001", form)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
    for sides in ((same, stored(form)), (tmp_path, stored(form)), (stored(form), same)):
        result = judge(*sides)
        assert (result["verdict"], result["compared"]["records"]) == ("identical", len(store.read(stored(form)).rows))
        assert "as they are saved" in result["notes"][0]
    changed = judge(megatron_saves.save(tmp_path / "changed", form, 2.0), stored(form))
    assert (changed["differing"]["records"], changed["first"]["name"].endswith(".weight")) == (1, True)

    folder = shutil.copytree(STORED, tmp_path / "baselines")
    assert status_of("bless", same, "--name", form, "--reason", "By layer", "--baselines", folder) == 0
    blessed = folder / form / "checkpoint.parquet"
    assert "as they are saved" not in " ".join(judge(same, blessed)["notes"])
    assert status_of("compare", blessed, stored(form)) == 2
    assert "own folder" in capsys.readouterr().err


def test_so_is_one_that_a_run_recorded(tmp_path):
    shutil.copy(megatron_saves.__file__, tmp_path)
    command = (*sets("numerics=portable", "checkpoint=saves"), "--", sys.executable, "megatron_saves.py")
    result = report("run", "--check", "--baselines", STORED, *command, cwd=tmp_path)
    assert result["compared"]["records"] == len(store.read(stored("megatron_saves")).rows)
    assert judge(tmp_path / "saves", stored("megatron_saves"))["verdict"] == "identical"
    assert judge(tmp_path / result["run"], stored("torch_dist"))["verdict"] == "identical"


def test_a_baseline_of_a_root_s_counters_gives_no_verdict_and_can_be_replaced(tmp_path):
    megatron_saves.save(tmp_path / "iter_0000001", "torch_dist")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
    torch.save({"step": torch.tensor(1)}, tmp_path / "latest_train_state.pt")
    old = variant(open_one(tmp_path / "latest_train_state.pt"), tmp_path / "old", traits=BY_FORM["checkpoint"])
    with pytest.raises(AccuracyKitError, match="has no weights"):
        judge(tmp_path, old.path)
    kept = variant(old, tmp_path / "baselines" / "root")
    kept.path.rename(kept.path.with_name("checkpoint.parquet"))
    assert status_of("bless", tmp_path, "--name", "root", "--reason", "All", "--baselines", tmp_path / "baselines") == 0
