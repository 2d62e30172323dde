"""A tiny language model under DeepSpeed, on GPUs or on the CPU. It knows nothing of accuracy-kit.

accuracy-kit run --steps 5 -- torchrun --standalone --nproc-per-node 2 examples/deepspeed_zero.py --stage 3
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

ON_GPUS = torch.cuda.is_available()
if not ON_GPUS:
    os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed  # noqa: E402

VOCABULARY, WIDTH, SEQUENCE, MICRO_BATCH = 31, 16, 8, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 33)
        self.down = nn.Linear(33, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(nn.functional.gelu(self.up(self.norm(hidden))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("positions", torch.linspace(-1, 1, SEQUENCE)[:, None])

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.dropout(self.embedding(tokens), 0.1, self.training)
        return self.head(self.blocks(hidden + self.positions.to(hidden.dtype)))


def loss_of(model: Any, micro_step: int, rank: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(100 * micro_step + rank)
    tokens = torch.randint(VOCABULARY, (MICRO_BATCH, SEQUENCE + 1), generator=generator)
    tokens = tokens.to(next(model.parameters()).device)
    return nn.functional.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())


def settings_for(stage: int, dtype: str = "float32") -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_clipping": 0.1,
        "bf16": {"enabled": dtype == "bfloat16"},
        "fp16": {"enabled": dtype == "float16"},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        # The default buckets take gigabytes.
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
            "stage3_prefetch_bucket_size": 1000,
            "stage3_param_persistence_threshold": 20,
        },
    }


def connect() -> None:
    if not ON_GPUS:
        deepspeed.ops.__compatible_ops__ = {}  # or it would compile a shared-memory all-reduce first
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch has slow kernels for any CPU
    deepspeed.init_distributed("nccl" if ON_GPUS else "gloo")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--save", type=Path, help="where to save a checkpoint at the end")
    parser.add_argument("--local_rank", type=int, help="the `deepspeed` launcher passes it")
    options = parser.parse_args()
    connect()
    torch.manual_seed(0)
    model = Model()
    settings = settings_for(options.stage, options.dtype)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)
    for step in range(1, options.steps + 1):
        loss = loss_of(engine, step, engine.global_rank)
        engine.backward(loss)
        engine.step()
        print(f"rank {engine.global_rank}, step {step}: loss {loss.item():.4f}")
    if options.save:
        engine.save_checkpoint(options.save)


if __name__ == "__main__":
    main()
