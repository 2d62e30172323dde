"""What earlier releases stored opens whole. It passes where we record alike, and gives no verdict elsewhere."""

import hashlib
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import first_release
import megatron_saves
from accuracy_kit.baselines import check
from accuracy_kit.records import large, store
from program import answer, judge, report, sets, status_of

STORED = Path(__file__).parent / "format_1"

SHA256 = {
    "empty_step": "c6a2d5af14f3e6dd6f7969146f24dcbdd26d1085294488c97a076a22eeae55cb",
    "groups": "f56a3da44739ed686702d42a07ac9ac193673b50c2b0f5a2cfebca9874c5368f",
    "seeded_script": "31f819106c8f25d44515841bc44c9726701fba86a8032ac6f1b0ce9553c5258d",
    "fsdp_dtensor": "8c30c2a62e46a578a16fbf473cb33423dcf7598562b22d513dfef160f739cff6",
    "megatron_saves": "d75200771e77a0a05d5eeb9e4d9fd0e49cc3f1773a1021bab551cb77e8a07351",
    "torch_dist": "db9adf656c540ef16fb3ab52ea388584cdfa87923609aac37d3c4d08714fa001",
    "flatland": "bf51ea39ce9d081a2935740f832967956efa714553d7cc0ada0c1bfd32c991fb",
    "loss_scaling": "e80f637e0d946b240f90289ca9cc5188941540aaa8c772552db69ab57be3fa41",
    "main_copies": "f2a8076b19c61dec27d65a24b23207459e0cf74d35462402e23454af026455ee",
    "plain": "07aa9bee4c10a72f031d856365c09f9700e7ecfb71a1b20f564b88c453983e70",
}


def stored(name):
    (path,) = STORED.parent.glob(f"format_*/{name}/*.parquet")
    assert hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[name], "never make this file anew"
    return path


@pytest.mark.parametrize("name", SHA256)
def test_it_opens_whole(name):
    as_stored = pd.read_parquet(stored(name))
    assert store.read(stored(name)).rows.to_pandas()[list(as_stored)].equals(as_stored)
    assert answer("show", stored(name))["made_in_format"] == int(stored(name).parent.parent.name[-1])


def test_a_seeded_script_passes_its_baseline_of_format_2(tmp_path):
    shutil.copy(STORED.with_name("seeded_script.py"), tmp_path)
    folder, command = stored("seeded_script").parent.parent, ("--", sys.executable, "seeded_script.py")
    result = report("run", "--check", "--baselines", folder, *sets("numerics=portable"), *command, cwd=tmp_path)
    assert result["compared"]["records"] == len(store.read(stored("seeded_script")).rows)
    assert [(item["ground"], item["run"]) for item in result["coverage"]["left_out"]] == [("not_held", 4)]


def test_every_row_of_format_1_is_compared_and_later_kinds_are_counted(tmp_path, monkeypatch, capsys):
    run, old = tmp_path / "plain", stored("plain")
    first_release.plain(run, torch.float32)
    result, rows = judge(run, old), len(store.read(old).rows)
    assert (result["verdict"], result["compared"]["records"]) == ("identical", rows)
    assert result["not_compared"]["run"] == result["coverage"]["left_out"][0]["run"] > 0
    assert judge(old, run)["passed"]
    first_release.plain(tmp_path / "changed", torch.float32, lr=0.2)
    assert judge(tmp_path / "changed", old)["first"]["kind"] == "lr"

    monkeypatch.setattr(large, "ROWS", 0)
    assert check.Check()(run, old).tally.paired == rows

    folder = ("--baselines", shutil.copytree(STORED, tmp_path / "baselines"))
    assert status_of("compare", run, *folder) == status_of("bless", run, "--reason", "More rows", *folder) == 0
    assert "BLESSED" in capsys.readouterr().out
    assert judge(run, folder[1] / "plain" / "portable.parquet")["not_compared"] == {"run": 0, "reference": 0}


@pytest.mark.parametrize(
    ("name", "why"), [("plain", "in FP32"), ("main_copies", "did not know the names"), ("loss_scaling", "loss scale")]
)
def test_rows_that_were_recorded_otherwise_give_no_verdict_and_can_be_replaced(name, why, tmp_path):
    getattr(first_release, name)(run := tmp_path / name)
    folder = ("--baselines", shutil.copytree(STORED, tmp_path / "baselines"))
    assert why in answer("compare", run, *folder, expect=2)["reason"]
    assert status_of("bless", run, "--reason", "A new release", *folder) == status_of("compare", run, *folder) == 0


@pytest.mark.parametrize("form", ["torch_dist", "fsdp_dtensor"])
def test_so_does_a_checkpoint_that_was_read_under_other_names(form, tmp_path):
    same = megatron_saves.save(tmp_path / "iter_0000001", form)
    for sides in ((same, stored(form)), (stored(form), same)):
        assert "under other names" in answer("compare", *sides, expect=2)["reason"]
