"""Token weights and shared samples under real frameworks, each with its fault and without."""

import gc
import runpy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deepspeed_runs
import megatron_runs
import torch_runs
from accuracy_kit import Recorder
from accuracy_kit.checks import findings_of
from accuracy_kit.readers.registry import open_one
from program import ROOT
from ranks import on_ranks

pytestmark = pytest.mark.sweep
WEIGHTS, SHARED = ["token-weights-differ"], ["ranks-share-data"]


def codes_in(folder, names):
    return {name: [finding.code for finding in findings_of(open_one(folder / name))] for name in names}


def _masked_losses(is_by_token):
    def change(chunks, optimizer):
        chunks[0].config.deallocate_pipeline_outputs = True  # so that Megatron calls autograd's engine itself
        lengths = iter([4, 12] * 100)

        def mean_loss(per_token):
            kept = per_token.float()[:, : next(lengths)]
            loss = kept.sum() / (16 if is_by_token else kept.numel())
            return loss, {"lm loss": loss.detach().clone()}

        return mock.patch.object(megatron_runs.example(), "mean_loss", mean_loss)

    return change


def _unsharded(chunks, optimizer):
    def micro_batches(step):
        return list(torch.randint(64, (4, 17), generator=torch.Generator().manual_seed(step)).split(2))

    return mock.patch.object(megatron_runs.example(), "micro_batches", micro_batches)


MEGATRON = {
    "means": ("--pp 2", _masked_losses(is_by_token=False), WEIGHTS),
    "sums": ("--tp 2", _masked_losses(is_by_token=True), []),
    "unsharded": ("--distributed-optimizer", _unsharded, SHARED),
}


def _train_megatron(folder):
    megatron_runs.example()
    gc.freeze()
    for name, (flags, change, _) in MEGATRON.items():
        megatron_runs.train(flags.split(), folder / name, change)


def test_megatron(tmp_path):
    on_ranks(2, _train_megatron, tmp_path)
    assert codes_in(tmp_path, MEGATRON) == {name: case[-1] for name, case in MEGATRON.items()}


def _train_sharded(folder):
    script = deepspeed_runs.example()
    gc.freeze()
    loss_of, batch = script.loss_of, torch_runs.example.batch
    with mock.patch.object(script, "loss_of", lambda model, step, _: loss_of(model, step, 0)):
        deepspeed_runs.train(script, deepspeed_runs.Case(3), folder / "zero, one batch")
    with mock.patch.object(script, "MICRO_BATCH", 2 + dist.get_rank()):
        deepspeed_runs.train(script, deepspeed_runs.Case(2, "bfloat16"), folder / "zero, means")
    with mock.patch.object(torch_runs.example, "batch", lambda step, _: batch(step)):
        torch_runs.fsdp1(folder / "fsdp1, one batch")


def test_deepspeed_and_fsdp1(tmp_path):
    on_ranks(2, _train_sharded, tmp_path)
    expected = {"zero, one batch": SHARED, "zero, means": WEIGHTS, "fsdp1, one batch": SHARED}
    assert codes_in(tmp_path, expected) == expected


@pytest.mark.parametrize(("counts_tokens", "expected"), [(True, []), (False, WEIGHTS)])
def test_trl_s_fused_head_with_accumulation(counts_tokens, expected, tmp_path):
    trainer = runpy.run_path(str(ROOT / "examples" / "trl_lora.py"))["trainer"](str(tmp_path / "output"))
    trainer.args.gradient_accumulation_steps, trainer._train_batch_size = 4, 1
    trainer.args.per_device_train_batch_size = 1
    if not counts_tokens:
        trainer._get_num_items_in_batch = lambda *_: None
    with Recorder(trainer.model, trainer.create_optimizer(), tmp_path / "run"):
        trainer.train()
    assert codes_in(tmp_path, ["run"]) == {"run": expected}
