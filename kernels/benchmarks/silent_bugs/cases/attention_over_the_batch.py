"""The encoder layer takes the batch for the sequence, so samples attend to each other.

Source: https://github.com/IBM/TabFormer/pull/14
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


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 4)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=not BUG)

    def forward(self, fields):
        return self.head(self.encoder(self.embed(fields)).mean(1))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    fields, classes = torch.randint(32, (8, 6), generator=data), torch.randint(4, (8,), generator=data)
    loss = F.cross_entropy(model(fields), classes)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
