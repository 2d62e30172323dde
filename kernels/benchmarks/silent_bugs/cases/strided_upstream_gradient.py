"""An attention kernel's backward reads the incoming gradient as contiguous memory, although it is transposed.

Source: https://github.com/Dao-AILab/flash-attention/issues/355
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


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
        shares = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(future, -torch.inf).softmax(-1)
        ctx.save_for_backward(q, k, v, shares)
        return shares @ v

    @staticmethod
    def backward(ctx, upstream):
        q, k, v, shares = ctx.saved_tensors
        upstream = upstream if BUG else upstream.contiguous()
        upstream = upstream.as_strided((upstream.numel(),), (1,)).view(q.shape)  # what a kernel sees through a pointer
        for_shares = upstream @ v.mT
        for_scores = shares * (for_shares - (for_shares * shares).sum(-1, keepdim=True)) * q.shape[3] ** -0.5
        return for_scores @ k, for_scores.mT @ q, shares.mT @ upstream


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(32, 16), nn.Linear(16, 48, bias=False), nn.Linear(16, 32)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return self.head(x + Attention.apply(q, k, v).transpose(1, 2).flatten(2))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
