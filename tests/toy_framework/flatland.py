"""A toy framework that knows nothing of accuracy-kit. Each rank updates one slice of a flat FP32 buffer."""

import torch
import torch.distributed as dist
from torch import nn


class Engine(torch.optim.AdamW):
    def __init__(self, model, clip):
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.model, self.clip = model, clip
        self.main = nn.Parameter(self.own_slice(model.parameters()).clone())
        model.bfloat16()
        super().__init__([self.main], lr=0.05)

    def own_slice(self, tensors, reduce=False):
        flat = torch.cat([tensor.detach().float().flatten() for tensor in tensors])
        if reduce and self.ranks > 1:
            dist.all_reduce(flat)
        return nn.functional.pad(flat, (0, -len(flat) % self.ranks)).chunk(self.ranks)[self.rank]

    def update(self):
        self.main.grad = self.own_slice((weight.grad for weight in self.model.parameters()), reduce=True) / self.ranks
        self.model.zero_grad()
        self.main.grad *= (self.clip / (self.gradient_norm() + 1e-6)).clamp(max=1)
        self.step()
        self.refresh()

    def gradient_norm(self):
        squares = self.main.grad.square().sum()
        if self.ranks > 1:
            dist.all_reduce(squares)
        return squares.sqrt()

    @torch.no_grad()
    def refresh(self):
        slices = [self.main.clone() for _ in range(self.ranks)]
        if self.ranks > 1:
            dist.all_gather(slices, self.main)
        flat = torch.cat(slices)
        for weight in self.model.parameters():
            weight.copy_(flat[: weight.numel()].view_as(weight))
            flat = flat[weight.numel() :]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 4))


def train(engine):
    for _ in range(3):
        logits = engine.model(torch.randn(6, 5).bfloat16())
        nn.functional.cross_entropy(logits.float(), torch.arange(6) % 4).backward()
        engine.update()


if __name__ == "__main__":
    train(Engine(network(), clip=0.1))
