"""What the real `Trainer` and Lightning log, against the runs that logged it and against each other."""

import itertools
import json
import os
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from program import answer, find, free_port, judge, kit, variant

TRAINER = """
import sys, torch, transformers

class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}

torch.manual_seed(0)
data = [{"x": torch.randn(4), "labels": index % 3} for index in range(32)]
arguments = transformers.TrainingArguments(
    "output", max_steps=10, per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=3,
    logging_first_step=True, eval_strategy="steps", eval_steps=4, learning_rate=0.01, report_to=["tensorboard"],
    adam_beta1=float(sys.argv[1]), use_cpu=True,
)
transformers.Trainer(Net(4, 3), arguments, train_dataset=data, eval_dataset=data).train()
"""
LIGHTNING = """
import sys, lightning, torch
from lightning.pytorch import callbacks, loggers

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 3)

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.net(batch), batch[:, :3].argmax(1))
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", torch.nn.functional.cross_entropy(self.net(batch), batch[:, :3].argmax(1)))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), betas=(float(sys.argv[1]), 0.999))
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

torch.manual_seed(0)
data = torch.utils.data.DataLoader(torch.randn(48, 4), 4)
lightning.Trainer(
    max_steps=10, accumulate_grad_batches=3, log_every_n_steps=3, accelerator="cpu", enable_checkpointing=False,
    logger=[loggers.CSVLogger("output", "csv"), loggers.TensorBoardLogger("output", "events")],
    callbacks=[callbacks.LearningRateMonitor("step")],
).fit(Task(), data, data)
"""


def record(folder, script, beta=0.9, launcher=(sys.executable,)):
    (folder / "train.py").write_text(script)
    variables = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
    kit("run", "--out", "run", "--", *launcher, "train.py", beta, cwd=folder, env=variables)
    return folder


def trainers_sources(folder):
    state = folder / "output/checkpoint-10/trainer_state.json"
    return {
        "run": folder / "run",
        "state": state,
        "printed": folder / "run/logs/command.log",
        "events": folder / "output/runs",
    }


def lightnings_sources(folder):
    return {
        "run": folder / "run",
        "csv": folder / "output/csv/version_0/metrics.csv",
        "events": folder / "output/events",
    }


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return trainers_sources(record(tmp_path_factory.mktemp("trainer"), TRAINER))


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    return lightnings_sources(record(tmp_path_factory.mktemp("lightning"), LIGHTNING))


def nudged(run, folder, step, kind, name, factor):
    def change(rows):
        find(rows, step, kind, name)["value"] *= factor

    return variant(open_one(run), folder, change).path


def first_of(result):
    assert result["verdict"] == "diverged"
    return result["first"]["step"], result["first"]["name"]


def test_all_that_a_trainer_wrote_matches_its_run(trainer):
    for (ours, run), (theirs, reference) in itertools.permutations(trainer.items(), 2):
        result = judge(run, reference)
        records = 12 if "run" in (ours, theirs) else 15  # three metrics at 1, 3, 6 and 9, and three evaluations
        assert (result["verdict"], result["compared"]["records"]) == ("within_tolerance", records), (ours, theirs)
    notes = " ".join(judge(trainer["events"], trainer["run"])["notes"])
    for said in ("train/loss is loss", "the mean since its previous line", "sum over the step's micro-batches"):
        assert said in notes


def test_all_that_lightning_wrote_matches_its_run(lightning):
    for run, reference in itertools.permutations(lightning.values(), 2):
        result = judge(run, reference)
        assert result["passed"]
        assert result["compared"]["records"] >= 6
        assert any("counts from 0" in note for note in result["notes"])


def test_a_change_in_a_step_that_was_only_averaged_is_red(trainer, tmp_path):
    slightly = nudged(trainer["run"], tmp_path / "slightly", 5, "loss", "loss#2", 1 + 2e-6)
    visibly = nudged(trainer["run"], tmp_path / "visibly", 5, "loss", "loss#2", 1.02)
    for run, log in ((slightly, "state"), (slightly, "events"), (visibly, "printed")):
        assert first_of(judge(run, trainer[log])) == first_of(judge(trainer[log], run)) == (6, "loss")
    assert judge(slightly, trainer["printed"])["verdict"] == "within_tolerance"


@pytest.mark.parametrize(("kind", "name"), [("loss", "loss#3"), ("lr", "group.0")])
def test_a_change_in_what_lightning_logged_is_red(lightning, kind, name, tmp_path):
    run = nudged(lightning["run"], tmp_path / "run", 6, kind, name, 1 + 1e-6)
    for log in ("csv", "events"):
        assert first_of(judge(run, lightning[log])) == (6, name.partition("#")[0])


def test_the_last_bit_of_an_evaluation_counts(trainer, tmp_path):
    state = json.loads(trainer["state"].read_text())
    logs = next(logs for logs in state["log_history"] if logs["step"] == 8)
    logs["eval_runtime"] *= 2
    (tmp_path / "state").write_text(json.dumps(state))
    assert judge(tmp_path / "state", trainer["state"])["passed"]
    logs["eval_loss"] = float(np.nextafter(np.float32(logs["eval_loss"]), np.float32(0)))
    (tmp_path / "state").write_text(json.dumps(state))
    for other in ("state", "events"):
        assert first_of(judge(tmp_path / "state", trainer[other])) == (8, "eval_loss")


def test_without_its_progress_bar_a_printed_log_has_no_steps(trainer, tmp_path):
    lines = re.findall(r"\{'.*\}", trainer["printed"].read_text())
    (tmp_path / "stdout").write_text("\n".join(lines))
    result = judge(tmp_path / "stdout", trainer["state"])
    assert (result["passed"], result["compared"]["records"]) == (True, 15)
    assert any("in order" in note for note in result["notes"])
    with pytest.raises(AccuracyKitError, match="--log-every N"):
        judge(tmp_path / "stdout", trainer["run"])
    (tmp_path / "stdout").write_text("\n".join(lines[:1] + lines[2:]))
    with pytest.raises(AccuracyKitError, match="cannot be paired in order"):
        judge(tmp_path / "stdout", trainer["state"])


def test_a_spreadsheet_of_means_needs_to_be_told_apart(trainer, tmp_path):
    pd.DataFrame(json.loads(trainer["state"].read_text())["log_history"]).to_csv(tmp_path / "sheet")
    assert judge(tmp_path / "sheet", trainer["state"])["passed"]
    sides = tmp_path / "sheet", trainer["run"]
    assert "--step-loss sum" in answer("compare", *sides, expect=2)["reason"]
    assert "--averaged" in answer("compare", *sides, "--step-loss", "sum", expect=2)["reason"]
    assert answer("compare", *sides, "--step-loss", "sum", "--averaged")["compared"]["records"] == 12
    answer("compare", *sides, "--step-loss", "last", "--averaged", expect=1)


def test_a_cut_or_damaged_event_file_never_passes(trainer, tmp_path):
    (whole,) = trainer["events"].glob("*/*")
    content = whole.read_bytes()
    last_loss = content.rindex(b"train/loss")
    for size in [*range(last_loss - 70, last_loss + 20, 3), len(content) - 1]:
        (tmp_path / "cut").write_bytes(content[:size])
        with pytest.raises(AccuracyKitError, match=r"cut short or damaged|is shorter"):
            judge(tmp_path / "cut", trainer["state"])
    (tmp_path / "flipped").write_bytes(content.replace(b"train/epoch", b"train/epoci"))
    with pytest.raises(AccuracyKitError, match="damaged at event"):
        judge(tmp_path / "flipped", trainer["state"])


def test_a_folder_of_two_runs_events_is_refused(trainer, lightning, tmp_path):
    shutil.copytree(trainer["events"], tmp_path / "a")
    shutil.copytree(lightning["events"], tmp_path / "b")
    with pytest.raises(AccuracyKitError, match="in 2 folders"):
        judge(tmp_path, trainer["state"])


def test_without_tensorboard_the_remedy_is_named(trainer, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    assert "pip install tensorboard" in answer("show", trainer["events"], expect=2)["reason"]


def test_a_blessed_state_checks_a_run(trainer, tmp_path):
    kit("bless", trainer["state"], "--name", "tuned", "--reason", "The release", cwd=tmp_path)
    flags = "--name", "tuned", "--baselines", tmp_path / "baselines"
    assert answer("compare", trainer["run"], *flags)["compared"]["records"] == 12
    changed = nudged(trainer["run"], tmp_path / "changed", 2, "loss", "loss", 1.001)
    assert first_of(answer("compare", changed, *flags, expect=1)) == (3, "loss")


@pytest.mark.sweep
@pytest.mark.long
def test_a_training_with_another_momentum_is_red_in_every_form(trainer, lightning, tmp_path_factory):
    for good, script, sources in ((trainer, TRAINER, trainers_sources), (lightning, LIGHTNING, lightnings_sources)):
        bad = sources(record(tmp_path_factory.mktemp("bad"), script, beta=0.5))
        for run, reference in itertools.product(bad.values(), good.values()):
            assert judge(run, reference)["verdict"] == "diverged"


@pytest.mark.sweep
@pytest.mark.long
def test_a_trainer_on_two_ranks_matches_its_logs(tmp_path):
    torchrun = os.path.join(os.path.dirname(sys.executable), "torchrun")
    launcher = torchrun, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    sources = trainers_sources(record(tmp_path, TRAINER, launcher=launcher))
    changed = nudged(sources["run"], tmp_path / "changed", 5, "loss", "loss", 1 + 1e-4)
    for log in ("state", "events"):
        assert judge(sources["run"], sources[log])["passed"]
        assert first_of(judge(changed, sources[log])) == (6, "loss")
