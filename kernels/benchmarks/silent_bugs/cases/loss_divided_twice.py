"""The trainer averages the loss over the accumulation window and the engine divides it by the window again, so
gradients are too small.

Source: https://github.com/huggingface/transformers/pull/35808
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
WINDOW = 4


def engine_backward(loss, divide=True):
    (loss / WINDOW if divide else loss).backward()


model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(5):
    window = torch.randint(32, (WINDOW, 4, 13), generator=data)
    tokens = window[..., 1:].numel()
    for ids in window:
        total = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")
        engine_backward(total / tokens, divide=BUG)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
