"""A replicated projection's gradient is already whole, and is summed over the tensor-parallel ranks again.

Source: https://github.com/inclusionAI/AReno/pull/496
Set: known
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


class CopyToShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, upstream):
        total = upstream.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total


class SumOfShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, upstream):
        return upstream


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.latent, self.head = nn.Embedding(32, 16), nn.Linear(16, 8, bias=False), nn.Linear(16, 32)
        self.columns = nn.Parameter(torch.randn(world, 12, 8)[rank] / 3)
        self.rows = nn.Parameter(torch.randn(world, 16, 12)[rank] / 5)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        hidden = F.gelu(F.linear(CopyToShards.apply(self.latent(x)), self.columns))
        return self.head(x + SumOfShards.apply(F.linear(hidden, self.rows)))


model = Model()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)  # the ranks hold shards of one model, and so share a batch
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    if BUG:
        dist.all_reduce(model.latent.weight.grad)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
