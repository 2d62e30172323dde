"""With a low memory budget, the compiler recomputes dropout in the backward pass and draws a new mask there.

Source: https://github.com/pytorch/pytorch/issues/190758
Set: known
Ranks: 1
Release: torch 2.13.0, as installed
"""

import sys

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)

torch._functorch.config.activation_memory_budget = 0.0 if BUG else 1.0

model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.3), nn.Linear(32, 8))
compiled = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    x, y = torch.randn(16, 16, generator=data), torch.randint(8, (16,), generator=data)
    loss = F.cross_entropy(compiled(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
