"""An AdamW that can skip steps never advances its count of steps, so its bias correction stays that of the first.

Source: https://github.com/allenai/OLMo-core/pull/317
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


class SkipStepAdamW(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.grad.isfinite().all():
                    self.update(weight, self.state[weight], group)

    def update(self, weight, state, group):
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        (first, second), step = group["betas"], state["step"].item() + 1
        state["exp_avg"].lerp_(weight.grad, 1 - first)
        state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second)
        spread = (state["exp_avg_sq"] / (1 - second**step)).sqrt() + group["eps"]
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.addcdiv_(state["exp_avg"], spread, value=-group["lr"] / (1 - first**step))
        if not BUG:
            state["step"] += 1


model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
optimizer = SkipStepAdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
