"""An evaluation overwrites the attention's dropout rate with 0, and the rest of the training runs without dropout.

Source: https://github.com/NVIDIA/Megatron-LM/pull/411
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


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48, bias=False), nn.Linear(16, 16)
        self.rate = 0.1

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        rate = self.rate if self.training else 0.0
        if BUG:
            self.rate = rate
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


model = nn.Sequential(nn.Embedding(32, 16), Attention(), nn.LayerNorm(16), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
held_out = torch.randint(32, (4, 13), generator=data)
for step in range(1, 7):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 3 == 0:
        model.eval()
        with torch.no_grad():
            validation = F.cross_entropy(model(held_out[:, :-1]).flatten(0, 1), held_out[:, 1:].flatten())
        model.train()
