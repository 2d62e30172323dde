"""The sampler falls back to being rank 0 of 1, so all ranks train on the same batches.

Source: https://github.com/k2-fsa/icefall/issues/1616
Set: known
Ranks: 2
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)
rows = torch.randint(32, (48, 13), generator=data)

model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
replica = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
sampler = DistributedSampler(rows, *((1, 0) if BUG else (world, rank)))
for _, ids in zip(range(6), DataLoader(rows, batch_size=4, sampler=sampler), strict=False):
    loss = F.cross_entropy(replica(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
