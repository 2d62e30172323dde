"""A small language model, ports of it, and ways to tap them as several ranks in one process."""

import os
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from accuracy_kit import tap

WIDTH, VOCABULARY = 16, 40


def tokens(shape=(3, 8)):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(WIDTH), nn.SiLU()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(self.act(self.gate(y)) * self.up(y))


class Model(nn.Module):
    """`finish` is given the model and its last hidden state, and makes the result."""

    def __init__(self, finish=lambda model, x: model.head(x), blocks=2):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(*(Block() for _ in range(blocks)))
        self.head, self.finish = nn.Linear(WIDTH, VOCABULARY, bias=False), finish

    def forward(self, given):
        return self.finish(self, self.blocks(self.table(given)))


class Product(nn.Module):
    """Linear layers in one, stored as GPT-2's Conv1D stores them."""

    def __init__(self, *layers):
        super().__init__()
        self.matrix = nn.Parameter(torch.cat([layer.weight for layer in layers]).T.contiguous())
        self.shift = nn.Parameter(torch.cat([layer.bias for layer in layers]))

    def forward(self, x):
        return x @ self.matrix + self.shift


class FusedBlock(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.scaler, self.both, self.out = block.norm, Product(block.gate, block.up), Product(block.down)

    def forward(self, x):
        gate, up = self.both(self.scaler(x)).chunk(2, -1)
        return x + self.out(functional.silu(gate) * up)


class Port(nn.Module):
    """Other names, [s, b, h], a fused projection and transposed weights."""

    def __init__(self, blocks=2):
        super().__init__()
        model = Model(blocks=blocks)
        self.words, self.stages, self.scores = model.table, nn.Sequential(*map(FusedBlock, model.blocks)), model.head

    def forward(self, given):
        return self.scores(self.stages(self.words(given.T))).transpose(0, 1)


def stages(model, cut=1):
    return nn.Sequential(model.table, *model.blocks[:cut]), nn.Sequential(*model.blocks[cut:], model.head)


def loss_of(logits):
    return logits.float().square().mean()


def tapped(model, out, backward=True, shape=(3, 8)):
    with tap(model, out):
        result = model(tokens(shape))
        if backward:
            loss_of(result).backward()
    return out


def as_rank(rank, ranks=2):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks))


def tapped_pipeline(first, second, out):
    with as_rank(0), tap(first, out):
        sent = first(tokens())
        with as_rank(1), tap(second, out):
            loss_of(second(received := sent.detach().requires_grad_())).backward()
        sent.backward(received.grad)
    return out


def tapped_replicas(out):
    """Each rank has a batch of its own."""
    for rank in (1, 0):
        with as_rank(rank):
            tapped(Model(), out, shape=(3, 8 + rank))
    return out
