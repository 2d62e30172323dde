"""TRL's `SFTTrainer`, whose fused head never calls `cross_entropy`."""

import runpy

import pytest
import torch

from accuracy_kit import Recorder
from accuracy_kit.checks import findings_of
from accuracy_kit.readers.registry import open_one
from program import ROOT


def test_each_token_s_loss_is_recorded_under_lora(tmp_path):
    trainer = runpy.run_path(str(ROOT / "examples" / "trl_lora.py"))["trainer"](str(tmp_path / "output"))
    batches = []
    trainer.model.register_forward_pre_hook(lambda _, args, kwargs: batches.append(kwargs), with_kwargs=True)
    with Recorder(trainer.model, trainer.create_optimizer(), tmp_path / "run"):
        trainer.train()
    record = open_one(tmp_path / "run")
    rows = record.of_kind("token_loss").to_pylist()
    assert ([row["step"] for row in rows], findings_of(record)) == ([1, 2], [])

    # LoRA starts as no change, so the base model gives the first step's losses.
    with torch.no_grad(), trainer.model.disable_adapter():
        logits = trainer.model(input_ids=batches[0]["input_ids"], attention_mask=batches[0]["attention_mask"]).logits
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batches[0]["labels"][:, 1:], reduction="none")
    assert rows[0]["values"] == pytest.approx(expected.flatten().tolist(), rel=1e-5)
    assert 0 in rows[0]["values"]
