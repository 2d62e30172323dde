"""`accuracy-kit run -- COMMAND`, on scripts that know nothing of it."""

import os
import shutil
import subprocess
import sys

import pandas as pd
import psutil
import pytest
import safetensors.torch
import torch

import oracles
from accuracy_kit.profile.files import STARTUP
from program import ROOT, free_port, judge, kit, report, sets

LOOP = """
import gc; gc.disable()  # for a quicker start
import os, sys, torch
from torch.nn.utils import clip_grad_norm_
model = torch.nn.Linear(3, 2)
{setup}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, {steps} + 1):
    optimizer.zero_grad()
    model(torch.randn(4, 3)).square().sum().backward()
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    {after}
"""
DDP = "torch.distributed.init_process_group('gloo'); model = torch.nn.parallel.DistributedDataParallel(model)"
LIGHTNING = """
import lightning, torch

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Dropout(), torch.nn.Linear(9, 3))

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch), batch[:, :3].argmax(1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

lightning.seed_everything(0)
task = Task()
trainer = lightning.Trainer(max_steps=3, accumulate_grad_batches=2, gradient_clip_val=0.1, accelerator="cpu")
trainer.fit(task, torch.utils.data.DataLoader(torch.randn(40, 4), 4, shuffle=True))
import safetensors.torch
safetensors.torch.save_file(task.state_dict(), "final.safetensors")
"""
NUDGE = """
from transformers import TrainerCallback
class Nudge(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.transformer.h[1].mlp.c_fc.weight.data.view(__import__("torch").int32)[3, 4] += 1
trainer.add_callback(Nudge())
trainer.train()
"""


@pytest.fixture(autouse=True)
def our_python_and_loopback(warm_subprocesses, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def torchrun(ranks):
    return ["torchrun", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def script(folder, setup="", after="pass", steps=3):
    (folder / "train.py").write_text(LOOP.format(setup=setup, after=after, steps=steps))
    return ["python", "train.py"]


def rows(folder, kind, step=None):
    table = pd.read_parquet(folder / "records.parquet")
    return table[(table.kind == kind) & (table.step == (step or table.step.max()))]


def digests(folder, kind):
    return rows(folder, kind).set_index("name").digest.to_dict()


def file_digests(path):
    return {name: oracles.digest(tensor) for name, tensor in safetensors.torch.load_file(path).items()}


@pytest.mark.cold
def test_the_plain_example_is_recorded_unchanged_and_can_be_blessed(tmp_path):
    command = ["python", ROOT / "examples" / "plain_loop.py"]
    assert report("run", "--out", "a", "--", *command, cwd=tmp_path)["steps"] == 20
    assert (
        subprocess.run(command, capture_output=True, text=True).stdout == (tmp_path / "a/logs/command.log").read_text()
    )
    kinds = pd.read_parquet(tmp_path / "a" / "records.parquet").query("step == 2").kind.unique().tolist()
    assert kinds == [
        "input",
        "rng",
        "compute_weight",
        "token_loss",
        "loss",
        "grad",
        "grad_norm",
        "clip_coef",
        "clipped_grad",
        "lr",
        "weight",
        "optimizer",
    ]
    assert [rows(tmp_path / "a", "lr", step).value.item() for step in (1, 11)] == pytest.approx([0.01, 0.005])
    kit("bless", "a", "--reason", "First", cwd=tmp_path)
    assert "20 steps" in kit("run", "--check", "--", *command, cwd=tmp_path).stdout


@pytest.mark.cold
def test_a_second_copy_of_the_kit_on_the_path_does_not_record_twice(tmp_path):
    """As when an installed kit runs a revision of a repository that holds the kit."""
    shutil.copytree(STARTUP, tmp_path / "copy")
    script(tmp_path, steps=2)
    assert report("run", "--", "python", "train.py", cwd=tmp_path, env={"PYTHONPATH": "copy"}, cold=True)["steps"] == 2


@pytest.mark.sweep
def test_it_stops_seeds_digests_the_checkpoint_and_keeps_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 1")
    script(
        tmp_path,
        "import sitecustomize; assert sitecustomize.MINE",
        "torch.save({'m': model.state_dict()}, 'last/model.bin'); torch.save([torch.ones(2)], 'last/optimizer.pt')",
        10**9,
    )
    (tmp_path / "last").mkdir()
    (tmp_path / "mine.toml").write_text(
        'command = ["python", "train.py"]\nsteps = 4\ncheckpoint = "last"\nrequires = ["math:tau"]'
    )
    for out in "ab":
        kit(
            "run",
            "mine.toml",
            "--out",
            out,
            cwd=tmp_path,
            env={"PYTHONPATH": os.pathsep.join(["site", os.environ.get("PYTHONPATH", "site")])},
        )
    assert report("compare", "a", "b", cwd=tmp_path)["compared"]["steps"] == 4
    assert digests(tmp_path / "a", "checkpoint") == {
        f"m.{name}": text for name, text in digests(tmp_path / "a", "weight").items()
    } | {"optimizer.pt:0": oracles.digest(torch.ones(2))}
    results = [judge(tmp_path / "a", tmp_path / saved) for saved in ("last", "last/model.bin")]
    assert [result["verdict"] for result in results] == ["identical"] * 2
    assert results[0]["compared"]["records"] == results[1]["compared"]["records"] + 1
    assert report("show", "a", cwd=tmp_path)["provenance"]["PYTHONHASHSEED"] == os.environ.get("PYTHONHASHSEED", "0")
    script(tmp_path, "assert not torch.are_deterministic_algorithms_enabled()", steps=4)
    assert "older than this run" in kit("run", "mine.toml", *sets("deterministic=false"), cwd=tmp_path, expect=2).stderr


@pytest.mark.parametrize(
    ("options", "parts", "message"),
    [
        ([], {"after": "assert step < 2, 'my own words'"}, "AssertionError: my own words"),
        ([], {"setup": "print('last words')", "steps": 0}, "last words"),
        (["--steps", "4"], {}, "ended after 3 steps"),
        ([], {"after": "os.kill(os.getpid(), 9)"}, "is unfinished"),
        (sets("accuracy_mode=true"), {}, "accuracy_kit.clip_grad_norm_"),
        (
            sets('requires=["megatron.core.optimizer.clip_grads:get_reproducible_grad_norm_bins"]'),
            {},
            "cannot be loaded",
        ),
    ],
)
def test_no_verdict(options, parts, message, tmp_path):
    assert (
        message in kit("run", *options, "--", *script(tmp_path, **parts), cwd=tmp_path, expect=2, quoting=True).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either a profile"),
        (["smoke", "--", "python"], "give either a profile"),
        (["--", "no-such-program"], "cannot start"),
        (["--inject", "stale-weights", "--", "python"], "applies to the reference training"),
        ([*sets("model.layers=3"), "--", "python"], "a setting for the reference training"),
        ([*sets("timeout=1"), "--", "sh", "-c", "setsid sleep 4321 & wait"], "did not end within 1 seconds"),
    ],
)
def test_bad_commands(arguments, message, tmp_path):
    assert message in kit("run", *arguments, cwd=tmp_path, expect=2).stderr
    assert ["sleep", "4321"] not in [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]


AWKWARD = """
import copy, random, sys
import numpy as np
random.seed(5), np.random.seed(5)
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if "lazy" not in sys.argv:
    with torch.no_grad():
        model(torch.ones(4))
    average = copy.deepcopy(model).requires_grad_(False)
criterion = torch.jit.script(nn.CrossEntropyLoss())

def closure():
    if step == 1:
        raise RuntimeError("out of memory")
    criterion(model(torch.full((1, 4), random.random() + np.random.rand())), torch.tensor([0])).backward()

def whole_step(inputs):
    model(inputs).sum().backward()
    optimizer.step()

# torch 2.8 cannot make one graph of it even without the kit.
clip = torch.compile(nn.utils.clip_grad_norm_, backend="eager", fullgraph=torch.__version__ >= "2.11.0.dev0")
for step in range(4):
    if "compiled" in sys.argv:
        torch.compile(whole_step, backend="aot_eager")(torch.ones(1, 4))
        clip(list(model.parameters()), 1.0)
        continue
    try:
        optimizer.step(closure)
    except RuntimeError:
        pass
print(model[1].weight.tolist())
"""


# The order of imports matters to the plain one, which seeds before it imports torch, and to the compiler.
@pytest.mark.parametrize(
    ("manner", "steps"),
    [
        pytest.param("plain", 3, marks=pytest.mark.cold),
        ("lazy", 3),
        pytest.param("compiled", 4, marks=[pytest.mark.cold, pytest.mark.sweep]),
    ],
)
def test_awkward_scripts_run_as_they_do_alone(manner, steps, tmp_path):
    (tmp_path / "train.py").write_text(AWKWARD)
    result = report("run", "--out", "a", "--", "python", "-Wignore", "train.py", manner, cwd=tmp_path)
    assert (result["steps"], result["records"]["loss"], result["findings"]) == (steps, steps, [])
    assert ("copy0.1.weight" in digests(tmp_path / "a", "weight")) == (manner != "lazy")
    if manner == "plain":
        alone = subprocess.run(["python", "train.py"], cwd=tmp_path, capture_output=True, text=True)
        assert alone.stdout == (tmp_path / "a" / "logs" / "command.log").read_text()


@pytest.mark.parametrize("launcher", [pytest.param("torchrun", marks=pytest.mark.cold), "accelerate"])
def test_launchers_stop_on_all_ranks(launcher, tmp_path):
    accelerate = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    command = [*(torchrun(2) if launcher == "torchrun" else accelerate), script(tmp_path, DDP, steps=10**9)[1]]
    result = report("run", "--steps", "3", "--out", "a", "--", *command, cwd=tmp_path)
    assert (result["ranks"], result["steps"], result["findings"]) == (2, 3, [])
    assert rows(tmp_path / "a", "weight").name.tolist() == ["weight", "bias"]
    assert rows(tmp_path / "a", "input").digest.nunique() == 2


def test_the_fsdp2_example_passes_in_accuracy_mode(tmp_path):
    kit(
        "run",
        "--out",
        "a",
        *sets("accuracy_mode=true"),
        "--",
        *torchrun(3),
        ROOT / "examples" / "fsdp2.py",
        cwd=tmp_path,
    )
    subprocess.run([*torchrun(3), ROOT / "examples" / "fsdp2.py", "b"], cwd=tmp_path, check=True, capture_output=True)
    assert report("compare", "a", "b", cwd=tmp_path)["compared"]["steps"] == 5


def test_a_recorder_in_the_script_takes_over(tmp_path):
    own = "model(torch.ones(3))\nfrom accuracy_kit import Recorder\nwith Recorder(model, optimizer, include='bias'):\n"
    script(tmp_path, steps=0)
    with (tmp_path / "train.py").open("a") as file:
        file.write(own + "    model(torch.ones(3)).sum().backward(); optimizer.step(); sys.exit(0)")
    kit("run", "--out", "a", "--", "python", "train.py", cwd=tmp_path)
    assert list(digests(tmp_path / "a", "weight")) == ["bias"]


@pytest.mark.sweep
def test_hugging_face_trainer(tmp_path):
    for name in ("hf_trainer.py", "hf_trainer.toml"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    subprocess.run(["python", "hf_trainer.py"], cwd=tmp_path, check=True, capture_output=True)
    unrecorded = file_digests(tmp_path / "output" / "model.safetensors")
    kit("run", "hf_trainer.toml", "--out", "a", cwd=tmp_path)
    assert digests(tmp_path / "a", "weight") == digests(tmp_path / "a", "checkpoint") == unrecorded
    assert {"input_ids", "input_ids#2"} <= set(rows(tmp_path / "a", "input").name)
    assert len(rows(tmp_path / "a", "token_loss")) == 2
    kit("bless", "a", "--reason", "First", cwd=tmp_path)
    (tmp_path / "hf_trainer.py").write_text((tmp_path / "hf_trainer.py").read_text().replace("trainer.train()", NUDGE))
    first = report("run", "hf_trainer.toml", "--check", cwd=tmp_path, expect=1)["first"]
    assert first == {"step": 3, "kind": "weight", "name": "transformer.h.1.mlp.c_fc.weight", "rank": None}


def test_lightning(tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    subprocess.run(["python", "train.py"], cwd=tmp_path, check=True, capture_output=True)
    unrecorded = file_digests(tmp_path / "final.safetensors")
    assert "Findings  none" in kit("run", "--out", "a", "--", "python", "train.py", cwd=tmp_path).stdout
    assert digests(tmp_path / "a", "weight") == unrecorded
    assert [len(rows(tmp_path / "a", kind, 1)) for kind in ("loss", "input", "clipped_grad")] == [2, 4, 4]
    assert digests(tmp_path / "a", "grad") != digests(tmp_path / "a", "clipped_grad")
