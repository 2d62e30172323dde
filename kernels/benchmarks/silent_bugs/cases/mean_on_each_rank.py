"""Each rank divides its loss by its own count of labelled tokens, so tokens on a rank with few weigh more.

Source: https://github.com/pytorch/torchtitan/pull/2206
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

model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
replica = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    prompt = torch.arange(12) < torch.tensor([[1], [3], [8], [10]])
    x, y = ids[:, :-1].chunk(world)[rank], ids[:, 1:].masked_fill(prompt, -100).chunk(world)[rank]
    total = F.cross_entropy(replica(x).flatten(0, 1), y.flatten(), reduction="sum")
    count = (y != -100).sum()
    if BUG:
        loss = total / count
    else:
        dist.all_reduce(count)
        loss = total * world / count
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
