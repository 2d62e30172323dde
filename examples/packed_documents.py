"""A tiny language model on packed documents. It knows nothing of accuracy-kit.

With --mask it is also given an attention mask of ones, which should change nothing.
"""

import sys

import torch
from torch import nn
from torch.nn import functional

WORDS, WIDTH = 32, 16


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, hidden: torch.Tensor, position_ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        document = (position_ids == 0).cumsum(1)
        allowed = document[:, :, None] == document[:, None] if mask is None else mask[:, None].bool()
        earlier = torch.ones(hidden.shape[1], hidden.shape[1], dtype=torch.bool).tril()
        return functional.scaled_dot_product_attention(*self.qkv(hidden).chunk(3, -1), allowed & earlier)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.attention, self.head = nn.Embedding(WORDS, WIDTH), Attention(), nn.Linear(WIDTH, WORDS)

    def forward(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor, attention_mask: torch.Tensor | None
    ) -> torch.Tensor:
        hidden = self.embedding(input_ids)
        return self.head(hidden + self.attention(hidden, position_ids, attention_mask))


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
positions = torch.cat([torch.arange(5), torch.arange(7)]).expand(4, -1)
for _ in range(10):
    tokens = torch.randint(WORDS, positions.shape)
    logits = model(tokens, positions, torch.ones_like(tokens) if "--mask" in sys.argv else None)
    labels = tokens.masked_fill(positions == 0, -100)
    functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
