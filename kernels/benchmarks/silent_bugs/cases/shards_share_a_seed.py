"""Tensor-parallel ranks initialise their shards from the same seed, so half of the hidden units copy the other half.

Source: https://github.com/modelscope/ms-swift/pull/7944
Set: blind
Ranks: 2
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)


def summed(tensor):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor)
    return tensor


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient)


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return summed(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ParallelMLP(nn.Module):
    def __init__(self):
        super().__init__()
        shard = torch.Generator().manual_seed(100 if BUG else 100 + rank)
        self.up = nn.Parameter(torch.randn(32 // world, 16, generator=shard) / 16**0.5)
        self.down = nn.Parameter(torch.randn(16, 32 // world, generator=shard) / 32**0.5)

    def forward(self, x):
        return x + Leave.apply(F.linear(F.gelu(F.linear(Enter.apply(x), self.up)), self.down))


model = nn.Sequential(nn.Embedding(32, 16), ParallelMLP(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
