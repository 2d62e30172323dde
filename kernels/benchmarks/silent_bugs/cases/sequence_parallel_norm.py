"""Each rank normalises its own part of the sequence, and the final norm's gradients are not summed over the ranks.

Source: https://github.com/NVIDIA/Megatron-LM/issues/1446
Set: known
Ranks: 2
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BUG = "--bug" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)


class GatherSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(world)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, 1)

    @staticmethod
    def backward(ctx, upstream):
        return upstream.chunk(world, 1)[rank]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.final_norm, self.head = nn.Embedding(32, 16), nn.LayerNorm(16), nn.Linear(16, 32)

    def forward(self, input_ids):
        return self.head(GatherSequence.apply(self.final_norm(self.embed(input_ids.chunk(world, 1)[rank]))))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
partial = [*model.embed.parameters(), *(() if BUG else model.final_norm.parameters())]
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)  # the ranks split each sequence of one batch
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    for weight in partial:
        dist.all_reduce(weight.grad)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
