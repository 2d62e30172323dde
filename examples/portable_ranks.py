"""Train a tiny Llama on several ranks, in plain torch. Nothing here knows of accuracy-kit.

accuracy-kit run --set numerics=portable -- torchrun --standalone --nproc-per-node 3 examples/portable_ranks.py ddp
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn import functional

VOCABULARY, WIDTH, HIDDEN, HEAD, SEQUENCE, BATCH, STEPS = 50, 32, 44, 4, 12, 2, 6
LAYOUTS = ("ddp", "fsdp", "hsdp", "tp")


def rotated(x: torch.Tensor) -> torch.Tensor:
    """Rotary position embeddings."""
    frequencies = 10_000 ** (torch.arange(0, HEAD, 2, device=x.device) / -HEAD)
    angles = torch.arange(SEQUENCE, device=x.device)[:, None] * frequencies
    (first, second), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.query, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(WIDTH, WIDTH // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        heads = functional.scaled_dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, enable_gqa=True
        )
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        mixed = self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return x + functional.dropout(mixed, 0.1, self.training)


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.RMSNorm(WIDTH, 1e-5)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


def build(layout: str, device: str, **options: Any) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The options go to DDP or to `fully_shard`."""
    torch.manual_seed(0)
    with torch.device(device):
        model: nn.Module = Llama()
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model, **options)
    elif layout == "tp":
        cut_layers(model, mesh_of_all(device))
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = mesh_of_all(device)
        if layout == "hsdp":
            mesh = init_device_mesh(device, (2, mesh.size() // 2), mesh_dim_names=("replicate", "shard"))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, **options)
    torch.manual_seed(1 if layout == "tp" else 1 + dist.get_rank())  # TP's ranks all work on one batch
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def mesh_of_all(device: str) -> DeviceMesh:
    """`init_device_mesh` would replace gloo by NCCL, under which ranks cannot share a GPU."""
    return DeviceMesh.from_group(dist.group.WORLD, device)


def cut_layers(model: nn.Module, mesh: DeviceMesh) -> None:
    from torch.distributed.tensor import distribute_module
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
    for block in model.blocks:
        parallelize_module(block, mesh, plan | {"out": RowwiseParallel(), "down": RowwiseParallel()})
    # torch's clipping takes no mixture of plain tensors and DTensors.
    for module in model.modules():
        if isinstance(module, nn.RMSNorm | nn.Embedding) or module is model.head:
            distribute_module(module, mesh, input_fn=replicated, output_fn=lambda _, output, __: output.to_local())


def replicated(module: nn.Module, inputs: tuple[torch.Tensor], mesh: DeviceMesh) -> torch.Tensor:
    return dist.tensor.DTensor.from_local(inputs[0], mesh)


def loss_of(model: nn.Module, device: str) -> torch.Tensor:
    """On sequences that count upwards."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), device=device)
    tokens = (starts + torch.arange(SEQUENCE + 1, device=device)) % VOCABULARY
    return functional.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())


def train(model: nn.Module, optimizer: torch.optim.Optimizer, device: str, steps: int = STEPS) -> None:
    for _ in range(steps):
        loss_of(model, device).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=LAYOUTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    gpus = torch.cuda.device_count() if options.device == "cuda" else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    train(*build(options.layout, options.device), options.device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
