"""Autocast computes the rotary angles in BF16, so neighbouring positions beyond 256 get the same angles.

Source: https://github.com/huggingface/transformers/pull/29285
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
        self.register_buffer("frequencies", 10000 ** -(torch.arange(8) / 8), persistent=False)

    def forward(self, input_ids):
        positions = torch.arange(input_ids.shape[1], dtype=self.frequencies.dtype)
        with torch.autocast("cpu", torch.bfloat16, enabled=BUG):
            angles = (positions[:, None] @ self.frequencies[None]).repeat(1, 2)
        x = self.embed(input_ids)
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        q, k = (part * cos + torch.cat([-part[..., 8:], part[..., :8]], -1) * sin for part in (q, k))
        return self.head(x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(4):
    ids = torch.randint(32, (2, 513), generator=data)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(ids[:, :-1])
    loss = F.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
