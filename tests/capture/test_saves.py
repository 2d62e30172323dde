"""Which saved numbers count, and the saves that no row can show."""

import argparse
import dataclasses
import io
import sys
import time

import numpy as np
import pytest
import safetensors.torch
import torch

import loops
from accuracy_kit.readers.runs import open_record
from accuracy_kit.records.migrate import Unread
from program import answer, judge, kit, variant


def at_the_end(deed):
    return lambda step, model: deed() if step == 3 else None


def saving(state):
    return at_the_end(lambda: torch.save(state, io.BytesIO()))


def test_saved_numbers_count_and_settings_and_times_do_not(tmp_path):
    for name, position, clock in (("a", 7, 1), ("b", 7, 2), ("c", 8, 1)):
        state = {"loader": {"position": position}, "best": [0.5, 0.25], "args": {"workers": clock}, "batch_size": clock}
        state |= {"elapsed": clock / 3, "written": time.time() + clock, "parsed": argparse.Namespace(port=clock)}
        state |= dict.fromkeys(["duration", "run_time", "time_taken", "slurm_job_id", "master_port"], clock)
        loops.plain(tmp_path / name, meddle=saving(state))
    assert open_record(tmp_path / "a").of_kind("saved")["name"].to_pylist() == ["loader.position", "best"]
    assert judge(tmp_path / "b", tmp_path / "a")["passed"]
    assert judge(tmp_path / "c", tmp_path / "a")["first"]["name"] == "loader.position"


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_files_that_exchange_their_names_give_no_verdict(save, tmp_path):
    def save_both(files):
        return at_the_end(lambda: [save({"w": torch.ones(1) * at}, tmp_path / file) for at, file in enumerate(files)])

    for name, files in (("a", ["model", "ema"]), ("b", ["model-2", "ema"]), ("c", ["ema", "model"])):
        loops.plain(tmp_path / name, meddle=save_both(files))
    assert answer("compare", tmp_path / "b", tmp_path / "a")["passed"]
    assert "one another's file names" in answer("compare", tmp_path / "c", tmp_path / "a", expect=2)["reason"]


@dataclasses.dataclass
class Progress:
    position: int


STATES = [
    Progress,
    lambda value: np.random.default_rng(value).bit_generator.state,
    lambda value: {"samples_remaining": [value, 3]},
    lambda value: {"loops": {"loader": {"position": value}}},
    lambda value: {"opt": {"step": value}},
    lambda value: {"data_progress": value},
    lambda value: {"accumulated_loss": value / 3},
    lambda value: {"stopped": value == 1},
    lambda value: {"seen": {value, 9}},
]


@pytest.mark.parametrize("state", STATES)
def test_a_saved_number_is_found_in_whatever_holds_it(state, tmp_path):
    for value in (1, 2):
        loops.plain(tmp_path / str(value), meddle=saving(state(value)))
    assert judge(tmp_path / "1", tmp_path / "2")["first"]["kind"] == "saved"


def test_a_record_from_before_saved_numbers_counted_passes_without_them(tmp_path):
    for name, state in {
        "old": {"betas": {0: 0.9}},
        "new": {"betas": (0.9,), "best": 1.5},
        "more": torch.ones(1),
    }.items():
        loops.plain(tmp_path / name, meddle=saving(state))
    old = variant(open_record(tmp_path / "old"), tmp_path / "stored", unread=[Unread.saves]).path
    assert judge(tmp_path / "new", old)["not_compared"] == {"run": 2, "reference": 1}
    assert not judge(tmp_path / "more", old)["passed"]
    loops.plain(tmp_path / "ids", meddle=saving({"ids": torch.arange(3)}))
    with_ids = variant(open_record(tmp_path / "ids"), tmp_path / "stored ids", unread=[Unread.saves]).path
    assert judge(tmp_path / "new", with_ids)["first"]["name"] == "ids"


SAVES_ELSEWHERE = """
import os, sys, torch
def save():
    if os.fork() == 0:
        torch.save(torch.ones(1), "other.pt")
        os._exit(0)
    os.wait()
save()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(1)).sum().backward()
optimizer.step()
if sys.argv[1:]:
    save()
"""


@pytest.mark.parametrize("later", [[], ["later"]])
def test_what_another_process_saves_after_training_is_unseen(later, tmp_path):
    (tmp_path / "train.py").write_text(SAVES_ELSEWHERE)
    kit("run", "--out", "run", "--", sys.executable, "train.py", *later, cwd=tmp_path)
    assert [gap["kind"] for gap in open_record(tmp_path / "run").metadata.unseen] == ["saved"] * len(later)
