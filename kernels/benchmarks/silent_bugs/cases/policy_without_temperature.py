"""Completions are sampled at a temperature that their log-probabilities leave out, so the policy gradient is biased.

Source: https://github.com/huggingface/trl/pull/3029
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
TEMPERATURE, GROUP = 0.7, 4

model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(5):
    ids = torch.randint(32, (2, 1), generator=data).repeat_interleave(GROUP, 0)
    with torch.no_grad():
        for _ in range(8):
            chances = (model(ids)[:, -1] / TEMPERATURE).softmax(-1)
            ids = torch.cat([ids, torch.multinomial(chances, 1, generator=data)], 1)
    rewards = (ids[:, 1:] % 2 == 0).float().mean(1).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    logits = model(ids[:, :-1])
    if not BUG:
        logits = logits / TEMPERATURE
    log_chances = F.log_softmax(logits, -1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    loss = -(advantages.view(-1, 1) * log_chances).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
