"""A fused norm writes its input's gradient over the incoming one, which the residual branch still needs.

Source: https://github.com/linkedin/Liger-Kernel/pull/376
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


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x * scale, scale, weight)
        return x * scale * weight

    @staticmethod
    def backward(ctx, upstream):
        unit, scale, weight = ctx.saved_tensors
        for_weight, weighted = (upstream * unit).sum((0, 1)), upstream * weight
        for_input = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        return (upstream if BUG else torch.empty_like(upstream)).copy_(for_input), for_weight


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32)
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, input_ids):
        x = self.embed(input_ids)
        return self.head(x + FusedNorm.apply(F.gelu(self.mix(x)), self.gain))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
