"""A small transformer whose attention can be swapped, rightly or wrongly. It knows nothing of accuracy-kit:

accuracy-kit run --out runs/manual -- python examples/attention_swap.py
accuracy-kit calibrate runs/manual
accuracy-kit run --out runs/fused -- python examples/attention_swap.py --fused
accuracy-kit compare runs/fused runs/manual --noise
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, SEQUENCE, BATCH = 64, 32, 2, 16, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fused", action="store_true", help="use torch's kernel, which rounds otherwise")
parser.add_argument("--scale", type=float, default=(WIDTH // HEADS) ** -0.5, help="0.25 is right")
parser.add_argument("--micro-batches", type=int, default=1)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if options.fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=options.scale)
        else:
            future = torch.ones(SEQUENCE, SEQUENCE, dtype=torch.bool, device=x.device).triu(1)
            mixed = (query @ key.mT * options.scale).masked_fill(future, -torch.inf).softmax(-1) @ value
        return x + self.out(mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY))
optimizer = torch.optim.AdamW(model.to(options.device).parameters(), lr=1e-3)
for batch in torch.randint(VOCABULARY, (4, BATCH, SEQUENCE + 1)).to(options.device):
    for tokens in batch.chunk(options.micro_batches):
        loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        (loss / options.micro_batches).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
