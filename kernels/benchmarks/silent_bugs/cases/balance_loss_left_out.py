"""The router discards the tensor that carries its balancing loss into the backward pass, so that loss gives no
gradient.

Source: https://github.com/NVIDIA-NeMo/Automodel/issues/1408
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


class Attach(torch.autograd.Function):
    """Pass the gates through, and start the auxiliary loss's backward pass when theirs runs."""

    @staticmethod
    def forward(ctx, gates, auxiliary):
        return gates.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)) for _ in range(4))

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        chosen = torch.zeros_like(scores).scatter(-1, scores.topk(2).indices, 1.0)
        gates = scores * chosen
        load = chosen.mean((0, 1)) / 2
        balance = 0.01 * len(self.experts) * (load * scores.mean((0, 1))).sum()
        self.balance = balance.detach()
        attached = Attach.apply(gates, balance)
        if not BUG:
            gates = attached
        return x + sum(gates[..., index, None] * expert(x) for index, expert in enumerate(self.experts))


model = nn.Sequential(nn.Embedding(32, 16), Mixture(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()) + model[1].balance
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
