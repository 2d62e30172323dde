"""The embedding's backward adds up in BF16, so a frequent token's row stops taking in gradients.

Source: https://github.com/tenstorrent/tt-metal/pull/53386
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


class Embedding(nn.Embedding):
    def forward(self, ids):
        # Both give the same values. On the CPU, torch sums the first one's gradient in BF16.
        return F.embedding(ids, self.weight.bfloat16()) if BUG else F.embedding(ids, self.weight).bfloat16()


model = nn.Sequential(Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
frequencies = 1 / torch.arange(1.0, 33) ** 2
for _ in range(4):
    ids = torch.multinomial(frequencies, 32 * 129, replacement=True, generator=data).view(32, 129)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(ids[:, :-1])
    loss = F.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
