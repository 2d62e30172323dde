"""The norm for clipping counts only the rank's own expert, so each rank clips the shared weights by another factor.

Source: https://github.com/NVIDIA-NeMo/Automodel/issues/3816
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


class CopyToShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, upstream):
        total = upstream.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total


class SumOfShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, upstream):
        return upstream


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.router, self.head = nn.Embedding(32, 16), nn.Linear(16, world, bias=False), nn.Linear(16, 32)
        self.expert = nn.Parameter(torch.randn(world, 16, 16)[rank] / 4)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        share = CopyToShards.apply(self.router(x).softmax(-1))[..., rank, None]
        return self.head(SumOfShards.apply(share * F.gelu(F.linear(CopyToShards.apply(x), self.expert))))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
shared = [weight for weight in model.parameters() if weight is not model.expert]
for _ in range(6):
    ids = torch.randint(32, (4, 13), generator=data)  # every token visits the experts of both ranks
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    of_experts = model.expert.grad.square().sum()
    if not BUG:
        dist.all_reduce(of_experts)
    norm = (of_experts + nn.utils.get_total_norm([weight.grad for weight in shared]).square()).sqrt()
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
