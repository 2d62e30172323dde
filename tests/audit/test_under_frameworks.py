"""Correct runs of real frameworks are silent, and a fault within each is still named."""

import contextlib
import sys
from unittest import mock

import pytest
import torch

import deepspeed_runs
import megatron_runs
from audited import assert_silent, audited, faults_of, told
from program import ROOT
from versions import needs

pytestmark = pytest.mark.sweep
ACROSS = "gradients across ranks"
MEGATRON = {
    "": (1, ["gradients", "functions"]),
    "--distributed-optimizer --overlap-param-gather": (2, [ACROSS]),
    "--tp 2": (2, [ACROSS]),
    "--pp 2 --virtual-pp 2": (2, [ACROSS]),
    "--ep 2 --experts 4": (2, [ACROSS]),
    "--fsdp": (2, []),
}


def train_megatron(words, fault=None):
    example = megatron_runs.example()
    settings = example.parse(words.split())
    chunks = example.build_chunks(settings)
    models, optimizer = example.build_optimizer(chunks, settings)
    if fault == "recomputed":
        megatron_runs.recomputed(chunks, optimizer)
    mappings = sys.modules["megatron.core.tensor_parallel.mappings"]
    summed = staticmethod(
        lambda ctx, gradient: (
            mappings._reduce(gradient.clone(), example.parallel_state.get_tensor_model_parallel_group()),
            None,
        )
    )
    with (
        mock.patch.object(mappings._ReduceFromModelParallelRegion, "backward", summed)
        if fault == "summed"
        else contextlib.nullcontext()
    ):
        for step in range(1, 4):
            example.train_step(models, optimizer, step)


@needs("megatron-core")
@pytest.mark.parametrize("words", MEGATRON)
def test_megatron(words, tmp_path):
    ranks, passed = MEGATRON[words]
    assert_silent(
        audited(tmp_path, f"{__name__}:train_megatron", words, ranks=ranks, joins=True), "samples", "future", *passed
    )


@needs("megatron-core")
def test_megatrons_recomputation(tmp_path):
    assert_silent(
        audited(tmp_path, f"{__name__}:train_megatron", "", "recomputed", joins=True), "recomputation", "gradients"
    )


@needs("megatron-core")
def test_a_sum_too_many_in_megatrons_tensor_parallelism(tmp_path):
    audit = audited(tmp_path, f"{__name__}:train_megatron", "--tp 2", "summed", ranks=2)
    assert faults_of(audit)[0][0] == "gradient-wrong"
    assert "_ReduceFromModelParallelRegion" in told(audit)


def train_deepspeed(stage, dtype):
    example = deepspeed_runs.example()
    with mock.patch.object(sys, "argv", ["", "--steps=3", f"--stage={stage}", f"--dtype={dtype}"]):
        example.main()


@needs("deepspeed")
@pytest.mark.parametrize(("stage", "dtype"), [(2, "bfloat16"), (3, "float32")])
def test_deepspeed(stage, dtype, tmp_path):
    audit = audited(tmp_path, f"{__name__}:train_deepspeed", stage, dtype, ranks=2)
    assert_silent(audit, "samples", "future", "gradients", ACROSS)


def train_trl():
    import runpy

    trainer = runpy.run_path(str(ROOT / "examples" / "trl_lora.py"))["trainer"]()
    trainer.args.max_steps = 3
    trainer.train()


@needs("trl")
def test_trl(tmp_path):
    assert_silent(
        audited(tmp_path, f"{__name__}:train_trl"), "samples", "future", "padding", "gradients", "recomputation"
    )


def train_lightning(precision):
    import lightning

    from small_transformer import Transformer, next_token_loss, tokens

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Transformer()

        def training_step(self, ids):
            return next_token_loss(self.model(ids), ids)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, precision=precision, accumulate_grad_batches=2, gradient_clip_val=0.1, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(list(tokens()), batch_size=None))


@needs("lightning")
def test_lightning(tmp_path):
    assert_silent(audited(tmp_path, f"{__name__}:train_lightning", "bf16-mixed"), "samples", "future", "gradients")
