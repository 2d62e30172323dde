"""Train under tensor-core numerics: `python tensor_core_runs.py DEVICE FOLDER [RUN...]`.

The records expected/RUN/tensor-core.parquet are these runs on an H100's own tensor cores, blessed with `--baselines`.
"""

import sys
from contextlib import suppress
from pathlib import Path

import torch

import everywhere
import rank_runs
from accuracy_kit import Recorder, portable
from ranks import on_ranks

ALONE = ["gpt2-autocast", "llama-autocast", "mixtral-autocast", "vit-autocast", "unet-autocast", "llama-fp8"]
ON_RANKS = ["llama-ddp", "llama-fsdp"]
STEPS = 4


class Done(Exception):
    pass


def train_briefly(train, model, optimizer, out):
    def count(*_):
        steps.append(None)
        if len(steps) == STEPS:
            raise Done

    steps = []
    with Recorder(model, optimizer, out=out, sketches=False), optimizer.register_step_post_hook(count), suppress(Done):
        train()


def record(name, device, folder):
    kind = name.partition("-")[0]
    example = everywhere.VISION if kind in ("vit", "unet") else everywhere.language_models()
    with portable("tensor-core"):
        model, optimizer = example["build"](kind, device)
        if name.endswith("fp8"):
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(model)
        train_briefly(lambda: example["train"](model, optimizer, device, True), model, optimizer, folder / name)


def record_on_a_rank(names, device, folder):
    if device == "cuda":
        torch.cuda.set_device(0)
    example = rank_runs.example()
    for name in names:
        with portable("tensor-core"):
            model, optimizer = example["build"](name.partition("-")[2], device)
            with Recorder(model, optimizer, out=folder / name, sketches=False):
                for _ in range(STEPS):
                    with torch.autocast(device, torch.bfloat16):
                        loss = example["loss_of"](model, device)
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()


def main(device, folder, names):
    for name in (name for name in names if name in ALONE):
        record(name, device, folder)
    if shared := [name for name in names if name in ON_RANKS]:
        on_ranks(2, record_on_a_rank, shared, device, folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:] or ALONE + ON_RANKS)
