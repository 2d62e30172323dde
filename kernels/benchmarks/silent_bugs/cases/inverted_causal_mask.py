"""A mask that marks the forbidden positions goes to SDPA, which takes it for the allowed ones, so tokens read the
future.

Source: https://github.com/rasbt/LLMs-from-scratch/pull/1062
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


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(32, 16), nn.Linear(16, 48, bias=False), nn.Linear(16, 32)
        self.register_buffer("future", torch.ones(12, 12, dtype=torch.bool).triu(1))

    def forward(self, tokens):
        x, length = self.embed(tokens), tokens.shape[1]
        future = self.future[:length, :length]
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        return self.head(x + F.scaled_dot_product_attention(q, k, v, future if BUG else ~future)[:, 0])


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
