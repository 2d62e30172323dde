"""The cache of narrowed weights is keyed by a version that no update changes, so the layer keeps computing with its
first weights.

Source: https://github.com/NVIDIA-NeMo/Automodel/pull/3606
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


class NarrowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, narrow):
        ctx.save_for_backward(x, narrow)
        return x @ narrow.to(x.dtype).T

    @staticmethod
    def backward(ctx, upstream):
        x, narrow = ctx.saved_tensors
        return upstream @ narrow.to(x.dtype), upstream.flatten(0, 1).T @ x.flatten(0, 1), None


class Expert(nn.Linear):
    key = narrow = None

    def forward(self, x):
        local = self.weight.data  # like a shard's local tensor, it has a version counter of its own
        key = (local.data_ptr(), (local if BUG else self.weight)._version)
        if key != self.key:
            self.key, self.narrow = key, local.bfloat16()
        return NarrowProduct.apply(x, self.weight, self.narrow)


model = nn.Sequential(nn.Embedding(32, 16), Expert(16, 16, bias=False), nn.GELU(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
