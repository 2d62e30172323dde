"""A byte-level MoE transformer. It knows no process group: `parallelize` spreads its layers."""

import math

import torch
from torch import nn

from accuracy_kit.profile.settings import Model
from accuracy_kit.reference.data import VOCABULARY
from accuracy_kit.reference.experts import Experts
from accuracy_kit.reference.layers import Embedding, Linear, RMSNorm


class Attention(nn.Module):
    def __init__(self, settings: Model) -> None:
        super().__init__()
        self.head_size = settings.hidden // settings.heads
        self.qkv = Linear(settings.hidden, 3 * settings.hidden, parallel="column")
        self.out = Linear(settings.hidden, settings.hidden, parallel="row", bias=True)

    def forward(self, x: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        # Heads are the major index, so that a cut of the weight's rows is a cut between heads.
        query, key, value = self.qkv(x).unflatten(-1, (-1, 3, self.head_size)).permute(3, 0, 2, 1, 4).unbind()
        scores = (query @ key.mT).float() * (1 / math.sqrt(self.head_size))
        attended = scores.masked_fill(future, -math.inf).softmax(-1).to(x.dtype) @ value
        return self.out(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, settings: Model) -> None:
        super().__init__()
        self.top_k = settings.top_k
        self.attention_norm = RMSNorm(settings.hidden)
        self.attention = Attention(settings)
        self.expert_norm = RMSNorm(settings.hidden)
        self.router = Linear(settings.hidden, settings.experts, over_gtp=False)
        self.experts = Experts(settings.experts, settings.hidden, settings.expert_hidden)

    def forward(self, x: torch.Tensor, future: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x), future)
        normed = self.expert_norm(x)
        scores, choices = self.router(normed).float().softmax(-1).topk(self.top_k)
        return x + self.experts(normed, scores, choices.masked_fill(padding, -1))


class Transformer(nn.Module):
    def __init__(self, settings: Model, sequence_length: int) -> None:
        super().__init__()
        self.embedding = Embedding(VOCABULARY, settings.hidden)
        self.positions = Embedding(sequence_length, settings.hidden)
        self.layers = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = RMSNorm(settings.hidden)
        self.head = Linear(settings.hidden, VOCABULARY)
        if settings.tie_embeddings:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
        """Each token's cross-entropy, before any masking."""
        places = torch.arange(tokens.shape[1], device=tokens.device)
        future, padding = places > places[:, None], ~present[..., None]
        x = self.embedding(tokens) + self.positions(places.expand_as(tokens))
        for layer in self.layers:
            x = layer(x, future, padding)
        logits = self.head(self.norm(x)).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
