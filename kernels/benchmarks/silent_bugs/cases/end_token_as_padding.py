"""The collator masks every label that equals the padding token, which is also the end token, so the model never learns
to stop.

Source: https://github.com/huggingface/transformers/issues/23530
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
END = PAD = 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(32, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 32)

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.head(self.mix(self.embed(input_ids))[0])
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    lengths = torch.randint(5, 12, (4, 1), generator=data)
    ids = torch.randint(1, 32, (4, 12), generator=data).scatter(1, lengths - 1, END)
    mask = torch.arange(12) < lengths
    ids = ids.masked_fill(~mask, PAD)
    labels = ids.masked_fill(ids == PAD if BUG else ~mask, -100)
    loss, _ = model(input_ids=ids, labels=labels, attention_mask=mask)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
