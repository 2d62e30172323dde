"""Installing beside a user's own torch. `.ci/install` makes the real installs."""

import json
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from accuracy_kit.readers.runs import open_record
from program import ROOT, kit, report, sets
from versions import has_torch

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RANGES = {requirement.name: requirement.specifier for requirement in map(Requirement, PROJECT["dependencies"])}
TORCHES = """
    2.8.0.dev20250415+cu128 2.8.0a0+5228986c39.nv25.5 2.8.0 2.8.0+cpu 2.9.1+rocm6.4 2.10.0rc1 2.11.0a0+eb65b36914.nv26.2
    2.14.1 2.15.0.dev20261201+cu130 3.0.0
"""
NATIVE = """
import json, sys, torch
import accuracy_kit
import accuracy_kit.reference.processes  # the reference training, which can be native too

def loaded():
    return [name for name in sys.modules if name.startswith("accuracy_kit.portable.")]

model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    model(torch.randn(4, 3)).sum().backward()
    accuracy_kit.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
for name in accuracy_kit.__all__:
    getattr(accuracy_kit, name)
native = loaded()
with accuracy_kit.portable():
    assert accuracy_kit.portable.is_active()
with open("modules.json", "w") as file:
    json.dump([native, loaded()], file)
"""


@pytest.mark.parametrize("version", TORCHES.split())
def test_a_supported_torch_satisfies_the_range(version):
    assert version in RANGES["torch"]


@pytest.mark.parametrize("version", ["2.7.1", "2.7.0a0+79aa17489c.nv25.4"])
def test_an_older_torch_does_not(version):
    assert not RANGES["torch"].contains(version, prereleases=True)


def test_no_range_has_a_ceiling_and_numpy_1_may_stay():
    assert {clause.operator for clauses in RANGES.values() for clause in clauses} == {">="}
    assert "1.26.4" in RANGES["numpy"]


@pytest.mark.cold  # the warm server has the rules loaded
def test_a_native_recording_does_not_import_the_portable_rules(tmp_path):
    (tmp_path / "train.py").write_text(NATIVE)
    kit("run", "--out", "run", "--", sys.executable, "train.py", cwd=tmp_path)
    assert open_record(tmp_path / "run").metadata.steps == 2
    native, portable = json.loads((tmp_path / "modules.json").read_text())
    # These hold the random streams and the exact product, and name no operator.
    assert set(native) <= {f"accuracy_kit.portable.{name}" for name in ("generators", "random", "exact", "numerics")}
    assert "accuracy_kit.portable.rules" in portable


@pytest.mark.skipif(has_torch("2.11"), reason="needs a torch older than 2.11")
@pytest.mark.parametrize(("layout", "refused"), [("ddp", "a float reduction"), ("fsdp", "FSDP2")])
def test_an_older_torch_refuses_portable_ranks_by_name(layout, refused, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, ROOT / "examples" / "portable_ranks.py", layout]
    printed = kit("run", *sets("numerics=portable"), "--", *command, cwd=tmp_path, expect=2).stderr
    assert f"need torch 2.11 or newer for {refused}" in " ".join(printed.split())


def test_doctor_names_the_limits_of_an_older_torch_alone(tmp_path):
    limits = report("doctor", cwd=tmp_path)["limits"]
    assert bool(limits) == any("several ranks need torch 2.11" in limit for limit in limits) != has_torch("2.11")
