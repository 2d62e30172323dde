"""A fused head and loss scales every token's gradient by the upstream gradient of the first token.

Source: https://github.com/linkedin/Liger-Kernel/pull/1298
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


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, target):
        logp = (x @ weight.T).log_softmax(-1)
        ctx.save_for_backward(x, weight, logp.exp() - F.one_hot(target, len(weight)))
        return -logp.gather(1, target[:, None])[:, 0]

    @staticmethod
    def backward(ctx, upstream):
        x, weight, slope = ctx.saved_tensors
        slope = slope * (upstream[0] if BUG else upstream[:, None])
        return slope @ weight, slope.T @ x, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32, bias=False)

    def forward(self, input_ids, labels):
        return FusedLoss.apply(self.mix(self.embed(input_ids)).tanh().flatten(0, 1), self.head.weight, labels.flatten())


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    importance = torch.rand(48, generator=data) + 0.1
    loss = (model(ids[:, :-1], ids[:, 1:]) * importance).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
