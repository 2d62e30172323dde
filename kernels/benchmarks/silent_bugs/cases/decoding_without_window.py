"""Decoding one token attends to the whole KV cache, although training uses a sliding window.

Source: https://github.com/karpathy/nanochat/pull/456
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
WINDOW = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(32, 16), nn.Linear(16, 48, bias=False), nn.Linear(16, 32)

    def forward(self, idx, kv_cache=None):
        x = self.embed(idx)
        q, k, v = self.qkv(x).chunk(3, -1)
        if kv_cache is not None:
            kv_cache.append((k, v))
            k, v = (torch.cat(parts, 1) for parts in zip(*kv_cache, strict=True))
        distance = torch.arange(k.shape[1])[-q.shape[1] :, None] - torch.arange(k.shape[1])
        allowed = None if BUG and q.shape[1] == 1 else (distance >= 0) & (distance <= WINDOW)
        return self.head(x + F.scaled_dot_product_attention(q, k, v, allowed))

    @torch.no_grad()
    def generate(self, idx, max_new_tokens):
        kv_cache, new = [], idx
        for _ in range(max_new_tokens):
            new = torch.multinomial(self(new, kv_cache)[:, -1].softmax(-1), 1)
            idx = torch.cat([idx, new], 1)
        return idx


model = Model()
nn.init.normal_(model.qkv.weight, std=0.4)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(4):
    ids = model.generate(torch.randint(32, (4, 5), generator=data), 8)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
