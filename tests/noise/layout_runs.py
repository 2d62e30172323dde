"""Trainings in several layouts, and the reruns that give their floors."""

import functools
import gc
from unittest import mock

import torch
import torch.distributed as dist

import deepspeed_runs
import megatron_runs
import torch_runs
from accuracy_kit.noise.watcher import rounding_noise

RERUNS = 4


def with_reruns(train, out):
    train(out)
    for rerun in range(RERUNS):
        with rounding_noise(rerun):
            train(out.with_name(f"{out.name} {rerun}"))


def no_dropout(chunks, optimizer):
    """Each layout would draw other masks."""
    for module in (module for chunk in chunks for module in chunk.modules()):
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


def input_gradient_not_reduced(chunks, optimizer):
    """One column-parallel layer keeps its own rank's share of the gradient of its input."""
    no_dropout(chunks, optimizer)
    chunks[0].decoder.layers[2].mlp.linear_fc1.allreduce_dgrad = False
    return mock.patch("megatron.core.tensor_parallel.layers.copy_to_tensor_model_parallel_region", lambda x, **_: x)


def megatron(folder, cases):
    """On one rank, the cases are references."""
    if dist.get_world_size() == 1:
        megatron_runs.save_initial_weights(folder)
    gc.freeze()
    for name, (flags, change) in cases.items():
        weights = folder / f"{'moe' if '--experts' in flags else 'dense'} weights"
        train = functools.partial(megatron_runs.train, [*flags.split(), "--load", str(weights)], change=change)
        with_reruns(train, folder / name) if dist.get_world_size() == 1 else train(folder / name)


def other_frameworks(folder):
    script = deepspeed_runs.example()
    gc.freeze()
    with_reruns(functools.partial(deepspeed_runs.train, script, deepspeed_runs.Case(0)), folder / "zero 0")
    for stage in (2, 3):
        deepspeed_runs.train(script, deepspeed_runs.Case(stage), folder / f"zero {stage}")
    with_reruns(functools.partial(torch_runs.alone, ddp=True, micro_batches=2), folder / "ddp")
    torch_runs.fsdp1(folder / "fsdp1")
    with_reruns(torch_runs.alone, folder / "alone")
    torch_runs.pipeline(folder / "pipeline")
    torch_runs.pipeline(folder / "dropped", fault="dropped")
