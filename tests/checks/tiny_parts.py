"""The models, data and loop that the tiny trainings share. Nothing here knows of the kit."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

STEPS = 6
BATCH = 4
FEATURES = 8
WIDTH = 16
CLASSES = 5
VOCABULARY = 31
LENGTH = 6


@dataclass(frozen=True)
class Options:
    """What the command line tells a training."""

    bug: bool = False
    save: Path | None = None
    save_at: int | None = None
    load: Path | None = None


def classifier(dropout=0.0):
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh(), nn.Dropout(dropout), nn.Linear(WIDTH, CLASSES))


class LanguageModel(nn.Module):
    """Predicts each next token, with `body` between the embedding and the head."""

    def __init__(self, body=None, **embedding_options):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH, **embedding_options)
        self.body = nn.Linear(WIDTH, WIDTH) if body is None else body
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)).tanh())


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, **options)


def batches(count=STEPS, seed=1):
    """Yield features and classes from a generator of their own, so that the model's randomness leaves them alone."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        features = torch.randn(BATCH, FEATURES, generator=generator)
        yield features, torch.randint(CLASSES, (BATCH,), generator=generator)


def batches_of_this_rank(count=STEPS):
    return batches(count, seed=1 + dist.get_rank())


def token_batches(count=STEPS, seed=1):
    """Yield tokens and the tokens that follow them."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
        yield text[:, :-1], text[:, 1:]


def windows(micro_batches, size):
    """Group micro-batches into those of each step. The last group may be short."""
    micro_batches = list(micro_batches)
    return [micro_batches[start : start + size] for start in range(0, len(micro_batches), size)]


def loss_of(model, batch, **options):
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2).float(), targets.flatten(), **options)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def fit(model, optimizer, data):
    """Run the plainest loop, and return the model."""
    for batch in data:
        loss_of(model, batch).backward()
        update(optimizer)
    return model
