"""Attention respects packed documents, but the short convolution slides across their boundaries.

Source: https://github.com/huggingface/transformers/pull/46588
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


class ShortConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(3, 16) / 3)

    def forward(self, x, position_ids):
        total = x * self.taps[0]
        for lag in (1, 2):
            earlier = F.pad(x, (0, 0, lag, 0))[:, :-lag]
            if not BUG:
                earlier = earlier * (position_ids >= lag)[..., None]
            total = total + earlier * self.taps[lag]
        return total


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.convolution = nn.Embedding(32, 16), ShortConvolution()
        self.qkv, self.head = nn.Linear(16, 48, bias=False), nn.Linear(16, 32)

    def forward(self, input_ids, position_ids):
        x = self.embed(input_ids)
        document = (position_ids == 0).cumsum(1)
        allowed = (document[:, :, None] == document[:, None, :]).tril()
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), attn_mask=allowed)
        return self.head(x + self.convolution(x, position_ids))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
positions = torch.cat([torch.arange(length) for length in (9, 5, 10)])[None]
for _ in range(6):
    ids = torch.randint(32, (1, 24), generator=data)
    labels = ids.masked_fill(positions == 0, -100)
    loss = F.cross_entropy(model(ids, positions)[0, :-1], labels[0, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
