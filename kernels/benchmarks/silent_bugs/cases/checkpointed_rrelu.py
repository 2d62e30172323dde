"""Recomputation stops before RReLU has filled in its saved noise, so the backward pass reads uninitialised memory.

Source: https://github.com/pytorch/pytorch/issues/193671
Set: known
Ranks: 1
Release: torch 2.13.0, as installed
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = nn.Sequential(nn.Linear(16, 32), nn.RReLU()), nn.Linear(32, 8)

    def forward(self, x):
        return self.head(checkpoint(self.block, x, use_reentrant=False) if BUG else self.block(x))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    x, y = torch.randn(16, 16, generator=data), torch.randint(8, (16,), generator=data)
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
