"""The scheduler advances on every micro-batch, so the learning rate runs through its schedule twice as fast as the
updates.

Source: https://github.com/starVLA/starVLA/pull/210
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
STEPS, WINDOW = 6, 2

model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
position = 0
for batch in range(1, STEPS * WINDOW + 1):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    (loss / WINDOW).backward()
    closes_window = batch % WINDOW == 0
    if closes_window:
        optimizer.step()
        optimizer.zero_grad()
    if BUG or closes_window:
        position += 1
        optimizer.param_groups[0]["lr"] = 1e-3 * max(0.1, 1 - position / STEPS)
