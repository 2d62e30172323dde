"""Each loader worker reads the whole stream, so every batch is trained on twice.

Source: https://github.com/huggingface/datasets/issues/3423
Set: known
Ranks: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)
rows = torch.randint(32, (24, 13), generator=data)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(rows if BUG else rows[worker.id :: worker.num_workers])


model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
loader = DataLoader(Stream(), batch_size=4, num_workers=2, multiprocessing_context="fork")
for _, ids in zip(range(6), loader, strict=False):
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
