"""With BF16 weights and no FP32 copy, the updates of norm weights round away, and those stay at 1.

Source: https://github.com/vllm-project/speculators/pull/765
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

model = nn.Sequential(nn.Embedding(32, 16), nn.RMSNorm(16), nn.Linear(16, 16), nn.RMSNorm(16), nn.Linear(16, 32))
nn.init.normal_(model[0].weight, std=0.02)
model.to(torch.bfloat16 if BUG else torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(ids[:, :-1])
    loss = F.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
