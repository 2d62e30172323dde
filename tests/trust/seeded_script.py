"""A training whose record in format_2/ was made under portable numerics, so that it holds anywhere."""

import io
import os

import torch

torch.manual_seed(0)
model = torch.nn.Linear(3, 2)
optimizer = torch.optim.AdamW(model.parameters(), float(os.environ.get("RATE", "0.1")))
for _ in range(2):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(torch.randn(2, 3)), torch.arange(2)).backward()
    optimizer.step()
torch.save(model.state_dict(), io.BytesIO())
