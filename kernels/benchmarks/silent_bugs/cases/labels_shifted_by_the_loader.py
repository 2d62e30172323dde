"""The loader shifts the labels and so does the model, which then learns the token after next.

Source: https://github.com/huggingface/transformers/pull/44642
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
        self.embed, self.mix, self.head = nn.Embedding(32, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 32)

    def forward(self, input_ids, labels):
        logits = self.head(self.mix(self.embed(input_ids))[0])
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    text = torch.randint(32, (4, 13), generator=data)
    loss, _ = model(input_ids=text[:, :-1], labels=text[:, 1:] if BUG else text[:, :-1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
