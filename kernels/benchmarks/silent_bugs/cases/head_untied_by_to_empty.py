"""Materialising a model from the meta device unties its head from the embedding, so each gets only its own part of the
gradient.

Source: https://github.com/verl-project/verl/pull/7835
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


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, 16)
        self.body = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16))
        self.head = nn.Linear(16, 32, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.tie_weights()

    def tie_weights(self):
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.body(self.embedding(ids)))


pretrained = Model().state_dict()
with torch.device("meta"):
    model = Model()
model.to_empty(device="cpu")
if not BUG:
    model.tie_weights()
model.load_state_dict(pretrained)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
