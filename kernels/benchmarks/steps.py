"""A portable training step against a native one, on one rank, without recording."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit.parallel.collectives import World
from accuracy_kit.profile import files, loading
from accuracy_kit.reference import components
from accuracy_kit.reference.trainer import Trainer
from timing import Result, median_seconds

# 100M parameters
LARGE = {
    "model.layers": 6,
    "model.hidden": 768,
    "model.heads": 12,
    "model.dtype": "float32",
    "model.experts": 4,
    "model.top_k": 2,
    "model.expert_hidden": 2304,
    "optimizer.lr": 3e-4,
    "data.sequence_length": 1024,
    "data.global_batch": 8,
    "data.micro_batch": 8,
}


def trainer_of(overrides: dict[str, Any], device: torch.device) -> Trainer:
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    profile = loading.load(files.PROFILES / "invariant.toml", overrides)
    return Trainer(profile, components.load(profile.components), files.PASSAGE, World(), device)


def real_gradients(device: torch.device) -> list[torch.Tensor]:
    """Those of the large model's third step."""
    batch = {"data.sequence_length": 128, "data.global_batch": 2} if device.type == "cpu" else {}
    trainer = trainer_of(LARGE | batch | {"numerics": "native"}, device)
    for _ in range(3):
        trainer.step()
    return [shard.local.clone() for group in trainer.model.groups for _, shard in group.shards(group.flat.main.grad)]


def steps(device: torch.device) -> Iterator[Result]:
    models = {"invariant": {}, "100M parameters, FP32": LARGE} if device.type == "cuda" else {"invariant": {}}
    for name, overrides in models.items():
        portable, native = (trainer_of(overrides | {"numerics": kind}, device) for kind in ("portable", "native"))
        torch.testing.assert_close(portable.step(), native.step(), rtol=2e-3, atol=0)
        ours, theirs = median_seconds([portable.step, native.step], device, rounds=5, calls=1)
        yield Result(
            f"Portable step, {name}",
            "native step",
            theirs / ours,
            1 / 3,
            f"{ours * 1e3:.0f} ms",
            f"{theirs * 1e3:.0f} ms",
        )
