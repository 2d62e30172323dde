"""Offloading writes each backward pass's gradients over the host buffer, so only the last micro-batch of a step counts.

Source: https://github.com/deepspeedai/DeepSpeed/pull/7981
Set: blind
Ranks: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)
WINDOW = 3

model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
host = {parameter: torch.zeros_like(parameter) for parameter in model.parameters()}
for _ in range(5):
    for _ in range(WINDOW):
        ids = torch.randint(32, (4, 13), generator=data)
        loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        (loss / WINDOW).backward()
        for parameter, buffer in host.items():
            if BUG:
                buffer.copy_(parameter.grad)
            else:
                buffer.add_(parameter.grad)
            parameter.grad = None
    for parameter, buffer in host.items():
        parameter.grad = buffer.clone()
        buffer.zero_()
    optimizer.step()
    optimizer.zero_grad()
