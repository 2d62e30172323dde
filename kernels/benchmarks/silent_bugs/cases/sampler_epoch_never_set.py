"""The distributed sampler is never told the epoch, so every epoch repeats the same batches in the same order.

Source: https://github.com/cszn/KAIR/pull/106
Set: blind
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

model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
replica = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
texts = torch.randint(32, (16, 13), generator=data)
sampler = DistributedSampler(texts, world, rank, shuffle=True)
loader = DataLoader(texts, batch_size=4, sampler=sampler)
for epoch in range(3):
    if not BUG:
        sampler.set_epoch(epoch)
    for ids in loader:
        loss = F.cross_entropy(replica(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
