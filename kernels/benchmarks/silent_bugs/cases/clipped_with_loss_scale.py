"""Gradients are clipped while the loss scale is still on them, so they end up far too small.

Source: https://github.com/Lightning-AI/pytorch-lightning/issues/9599
Set: known
Ranks: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)

model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    with torch.autocast("cpu", torch.float16):
        logits = model(ids[:, :-1])
    scaler.scale(F.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten())).backward()
    if not BUG:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
