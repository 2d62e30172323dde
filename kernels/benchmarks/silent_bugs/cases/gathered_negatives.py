"""Gathered embeddings carry only the local gradient, which DDP then averages, so it is too small by the number of
ranks.

Source: https://github.com/JohnGiorgi/DeCLUTR/pull/212
Set: known
Ranks: 2
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, local):
        parts = [torch.empty_like(local) for _ in range(world)]
        dist.all_gather(parts, local)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, upstream):
        total = upstream.clone(memory_format=torch.contiguous_format)
        if not BUG:
            dist.all_reduce(total)
        return total.chunk(world)[rank]


model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
replica = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
for _ in range(6):
    views = torch.randn(8, 1, 16, generator=data) + 0.5 * torch.randn(8, 2, 16, generator=data)
    embeddings = Gather.apply(F.normalize(replica(views.chunk(world)[rank]), dim=-1))
    loss = F.cross_entropy(embeddings[:, 0] @ embeddings[:, 1].T / 0.2, torch.arange(8))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
