"""A chunked loss multiplies the soft cap's tanh by the logits and not by the cap, so it trains another function than
the model's.

Source: https://github.com/unslothai/unsloth-zoo/pull/593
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
CAP = 30.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16))
        self.head = nn.Linear(16, 32, bias=False)

    def forward(self, ids, labels=None):
        hidden = self.body(ids)
        if labels is None:
            return CAP * torch.tanh(self.head(hidden) / CAP)
        total = 0
        for states, targets in zip(hidden.flatten(0, 1).chunk(3), labels.flatten().chunk(3), strict=True):
            logits = self.head(states)
            logits = (logits if BUG else CAP) * torch.tanh(logits / CAP)
            total = total + F.cross_entropy(logits, targets, reduction="sum")
        return total / labels.numel()


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = model(ids[:, :-1], ids[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
