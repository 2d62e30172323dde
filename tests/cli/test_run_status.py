"""`run` by itself is red for a finding, and each command has a baseline of its own."""

import sys

import pytest

from accuracy_kit.workflows.run import Request, prepare
from program import codes, kit, report, sets

SCRIPT = """
import os, sys, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1, 5):
    optimizer.zero_grad()
    (model(torch.ones(2)) * float(sys.argv[1])).backward()
    optimizer.step()
    if step == 3:
        os.makedirs(sys.argv[2])
        torch.save(model.state_dict(), f"{sys.argv[2]}/model.pt")
"""


def command(folder, *words):
    (folder / "train.py").write_text(SCRIPT)
    return "--", sys.executable, "train.py", *words


def test_a_finding_is_red_and_is_not_offered_for_blessing(tmp_path):
    said = kit("run", *command(tmp_path, "nan", "a"), cwd=tmp_path, expect=1).stdout
    assert (said.startswith("FAULTY"), "non-finite" in said, "bless" in said) == (True, True, False)


@pytest.mark.parametrize(
    ("folder", "flags", "is_red"),
    [
        ("llama3", ["--steps", 4], True),
        pytest.param("checkpoint-3", [], False, marks=pytest.mark.sweep),
        pytest.param("last", sets('allow_findings=["checkpoint-not-final"]'), False, marks=pytest.mark.sweep),
    ],
)
def test_an_early_checkpoint_is_excused_only_by_what_shows_intent(folder, flags, is_red, tmp_path):
    arguments = (*flags, *sets(f"checkpoint={folder}"), *command(tmp_path, 1, folder))
    result = report("run", *arguments, cwd=tmp_path, expect=int(is_red))
    assert codes(result) == ["checkpoint-not-final"] * ("checkpoint" not in folder)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("python -m torchtitan.train --steps 3", "torchtitan_train"),
        ("python -m torch.distributed.run --nproc-per-node 2 -m my.pretrain", "my_pretrain"),
        ("python -m torch.distributed.run train.py", "train"),
        ("bash scripts/finetune.sh", "finetune"),
        ("llamafactory-cli train", "llamafactory_cli"),
        ("python -c pass", "command"),
        ("python -m Zq7xSecret", "command"),
    ],
)
def test_the_baseline_s_name(line, name):
    assert prepare(Request(None, {"command": line.split()})).name == name
