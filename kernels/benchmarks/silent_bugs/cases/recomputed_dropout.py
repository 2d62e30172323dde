"""Recomputation does not restore the random state, so the backward pass uses another dropout mask.

Source: https://github.com/allenai/OLMo-core/pull/828
Set: known
Ranks: 1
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
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.block = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.Dropout(0.1))

    def forward(self, input_ids):
        x = self.embed(input_ids)
        return self.head(x + checkpoint(self.block, x, use_reentrant=False, preserve_rng_state=not BUG))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
