"""A small regression that meets one sample in the wrong unit at step 60. It knows nothing of accuracy-kit.

accuracy-kit watch -- python examples/corrupt_sample.py
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for step in range(1, 101):
    inputs = torch.randn(16, 8)
    targets = inputs[:, :1].sin()
    if step == 60:
        inputs[5] *= 100
    nn.functional.mse_loss(model(inputs), targets).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
