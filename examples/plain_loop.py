"""An ordinary training script. It knows nothing of accuracy-kit:

accuracy-kit run --steps 5 -- python plain_loop.py
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
features = torch.randn(160, 16)
batches = torch.utils.data.DataLoader(list(zip(features, features[:, :4].argmax(1), strict=True)), 8, shuffle=True)

for inputs, labels in batches:
    loss = nn.functional.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    schedule.step()
print("final weights", [parameter.sum().item().hex() for parameter in model.parameters()])
