"""One small language model, trained under FSDP1 or as a pipeline of one stage on each rank.

accuracy-kit run --steps 3 -- torchrun --standalone --nproc-per-node 2 examples/sharded_or_staged.py fsdp1
accuracy-kit run --steps 3 -- torchrun --standalone --nproc-per-node 2 examples/sharded_or_staged.py pipeline
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, WIDTH, LAYERS, CLIP = 31, 16, 4, 0.1
CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 33), nn.Linear(33, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block() for index in range(LAYERS)})
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        for part in (self.embedding, *self.layers.values(), self.head):
            x = x if part is None else part(x)
        return x


def pruned(model, stage, stages):
    """The model without the other stages' parts."""
    for index in range(LAYERS):
        if index * stages // LAYERS != stage:
            del model.layers[str(index)]
    model.embedding = model.embedding if stage == 0 else None
    model.head = model.head if stage == stages - 1 else None
    return model


def batch(step, shard=0):
    tokens = torch.randint(VOCABULARY, (8, 9), generator=torch.Generator().manual_seed(100 * step + shard))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def under_fsdp1(steps):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = FullyShardedDataParallel(Model(), auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=CPU)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in steps:
        tokens, targets = batch(step, dist.get_rank())
        loss_of(model(tokens), targets).backward()
        model.clip_grad_norm_(CLIP)
        optimizer.step()
        optimizer.zero_grad()


def in_a_pipeline(steps):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = pruned(Model(), rank, ranks)
    schedule = Schedule1F1B(PipelineStage(model, rank, ranks, CPU), n_microbatches=4, loss_fn=loss_of)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in steps:
        tokens, targets = batch(step)
        schedule.step(*[tokens] * (rank == 0), target=targets if rank == ranks - 1 else None)
        squares = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]) ** 2
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(model.parameters(), CLIP, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    {"fsdp1": under_fsdp1, "pipeline": in_a_pipeline}[sys.argv[1]](range(1, 11))
    dist.destroy_process_group()
