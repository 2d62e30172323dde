"""The vocabulary grows after the optimizer has taken the parameters, so the new embedding and head are never updated.

Source: https://github.com/huggingface/transformers/pull/3532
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


@torch.no_grad()
def resize(model, size):
    old = model[0].num_embeddings
    embedding, head = nn.Embedding(size, 16), nn.Linear(16, size, bias=False)
    embedding.weight[:old] = model[0].weight
    head.weight[:old] = model[-1].weight
    model[0], model[-1] = embedding, head


model = nn.Sequential(nn.Embedding(28, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 28, bias=False))
if not BUG:
    resize(model, 32)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
if BUG:
    resize(model, 32)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    model.zero_grad()
