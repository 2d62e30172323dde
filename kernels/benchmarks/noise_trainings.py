"""Three small trainings, each with switches for harmless changes and for bugs."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from accuracy_kit import Recorder

STEPS, BATCH, SEQUENCE, VOCABULARY, WIDTH, HEADS, EXPERTS, CLASSES = 6, 16, 32, 128, 64, 4, 4, 10
ALL, TRANSFORMERS = ("dense", "moe", "conv"), ("dense", "moe")
HARMLESS = {
    "SDPA for eager attention": TRANSFORMERS,
    "single-tensor optimizer": ALL,
    "four micro-batches": ALL,
    "DDP on two ranks": ALL,
    "FSDP2 on two ranks": ALL,
    "another instruction set": ALL,
    "Inductor": ALL,
    "GPU": ALL,
}
BUGS = {
    "attention scale 10% too large": TRANSFORMERS,
    "RoPE frequencies 10% too high": TRANSFORMERS,
    "the mask shows one future token": TRANSFORMERS,
    "the tied head gives no gradient": TRANSFORMERS,
    "GELU for the activation": ALL,
    "norm epsilon 1e-3 for 1e-5": ALL,
    "mean of the micro-batches' means": ALL,
    "micro-batches summed": ALL,
    "one gradient halved": ALL,
    "label smoothing of 0.1": ALL,
    "clipping off": ALL,
    "warm-up one step early": ALL,
    "weight decay on norms and biases": ALL,
    "Adam's beta2 0.999 for 0.95": ALL,
    "Adam's epsilon 1e-6 for 1e-8": ALL,
    "routing weights not normalised": ("moe",),
    "the combine exchanges two rows": ("moe",),
    "padding by reflection": ("conv",),
}


def activation_for(change: str, usual: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    return functional.gelu if change == "GELU for the activation" else usual


def epsilon_for(change: str) -> float:
    return 1e-3 if change == "norm epsilon 1e-3 for 1e-5" else 1e-5


class Attention(nn.Module):
    def __init__(self, change: str) -> None:
        super().__init__()
        self.change = change
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def rotated(self, x: torch.Tensor) -> torch.Tensor:
        half = x.shape[-1] // 2
        frequencies = 10_000 ** (-torch.arange(half, device=x.device) / half)
        frequencies = frequencies * (1.1 if self.change == "RoPE frequencies 10% too high" else 1)
        angles = torch.arange(SEQUENCE, device=x.device)[:, None] * frequencies
        first, second = x.chunk(2, -1)
        pair = first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()
        return torch.cat(pair, -1).to(x.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, key = self.rotated(query), self.rotated(key)
        if self.change == "SDPA for eager attention":
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            scale = (1.1 if self.change == "attention scale 10% too large" else 1) / math.sqrt(WIDTH // HEADS)
            future = torch.ones(SEQUENCE, SEQUENCE, dtype=torch.bool, device=x.device)
            future = future.triu(2 if self.change == "the mask shows one future token" else 1)
            mixed = (query @ key.mT * scale).masked_fill(future, -math.inf).softmax(-1) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, change: str) -> None:
        super().__init__()
        self.activation = activation_for(change, functional.silu)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, value = self.up(x).chunk(2, -1)
        return self.down(self.activation(gate) * value)


class Mixture(nn.Module):
    def __init__(self, change: str) -> None:
        super().__init__()
        self.change = change
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Gated(change) for _ in range(EXPERTS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).float().softmax(-1).topk(2)
        if self.change != "routing weights not normalised":
            weights = weights / weights.sum(-1, keepdim=True)
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(choices == number)
            outputs = expert(tokens[rows]) * weights[rows, places, None]
            if self.change == "the combine exchanges two rows":
                rows = torch.cat([rows[:2].flip(0), rows[2:]])
            result = result.index_add(0, rows, outputs.to(result.dtype))
        return result.view_as(x)


class Block(nn.Module):
    def __init__(self, change: str, has_experts: bool) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(WIDTH, epsilon_for(change)) for _ in range(2))
        self.attention, self.mlp = Attention(change), (Mixture if has_experts else Gated)(change)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self, change: str, has_experts: bool) -> None:
        super().__init__()
        self.is_head_detached = change == "the tied head gives no gradient"
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(change, has_experts) for _ in range(3)))
        self.norm = nn.LayerNorm(WIDTH, epsilon_for(change))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        head = self.embedding.weight.detach() if self.is_head_detached else self.embedding.weight
        return functional.linear(self.norm(self.blocks(self.embedding(tokens))), head).flatten(0, 1).clone()


class Stage(nn.Module):
    """The first one normalises each channel alone, so its bias has a gradient that is nothing but rounding."""

    def __init__(self, change: str, channels: int, groups: int) -> None:
        super().__init__()
        padding = "reflect" if change == "padding by reflection" else "zeros"
        self.activation = activation_for(change, functional.relu)
        self.convolution = nn.Conv2d(channels, 16, 3, padding=1, padding_mode=padding)
        self.norm = nn.GroupNorm(groups, 16, epsilon_for(change))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.max_pool2d(self.activation(self.norm(self.convolution(x))), 2)


class Classifier(nn.Module):
    def __init__(self, change: str) -> None:
        super().__init__()
        self.blocks = nn.Sequential(Stage(change, 3, 16), Stage(change, 16, 4), Stage(change, 16, 4))
        self.head = nn.Linear(16 * 2 * 2, CLASSES)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(images).flatten(1))


def batch_of(model: str, seed: int, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Something to learn, with some targets ignored. It is made from integers, so every machine has the same bits."""
    lasting, generator = (torch.Generator().manual_seed(1000 * seed + number) for number in (0, step))
    if model == "conv":
        templates = torch.randint(-64, 64, (CLASSES, 3, 16, 16), generator=lasting)
        labels = torch.randint(CLASSES, (4 * BATCH,), generator=generator)
        images = (templates[labels] + torch.randint(-64, 64, (4 * BATCH, 3, 16, 16), generator=generator)) / 64
        return images, labels.masked_fill(torch.randint(4, labels.shape, generator=generator) == 0, -100)
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
    tokens = (starts + torch.randint(1, 4, (BATCH, SEQUENCE + 1), generator=generator).cumsum(1)) % VOCABULARY
    lengths = torch.randint(SEQUENCE // 4, SEQUENCE + 1, (BATCH, 1), generator=generator)
    return tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(SEQUENCE) >= lengths, -100)


def built(model: str, seed: int, change: str) -> nn.Module:
    torch.manual_seed(seed)
    network = Classifier(change) if model == "conv" else Transformer(change, has_experts=model == "moe")
    if change == "DDP on two ranks":
        return nn.parallel.DistributedDataParallel(network)
    if change == "FSDP2 on two ranks":
        from torch.distributed.fsdp import fully_shard

        for part in (*network.blocks, network):
            fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)))
    return torch.compile(network) if change == "Inductor" else network.to("cuda" if change == "GPU" else "cpu")


def optimizer_for(network: nn.Module, change: str) -> torch.optim.Optimizer:
    decay = 0.1 if change == "weight decay on norms and biases" else 0.0
    groups = [
        {"params": [item for item in network.parameters() if item.ndim > 1], "weight_decay": 0.1},
        {"params": [item for item in network.parameters() if item.ndim == 1], "weight_decay": decay},
    ]
    betas = 0.9, 0.999 if change == "Adam's beta2 0.999 for 0.95" else 0.95
    epsilon = 1e-6 if change == "Adam's epsilon 1e-6 for 1e-8" else 1e-8
    return torch.optim.AdamW(groups, betas=betas, eps=epsilon, foreach=change != "single-tensor optimizer")


def train(model: str, dtype: str, seed: int, change: str, out: Path) -> list[float]:
    """Record it, and return this rank's share of each step's loss."""
    network, device, losses = built(model, seed, change), "cuda" if change == "GPU" else "cpu", []
    optimizer = optimizer_for(network, change)
    rank, ranks = (dist.get_rank(), 2) if "two ranks" in change else (0, 1)
    parts = 4 if "micro-batches" in change else 1
    smoothing = 0.1 if change == "label smoothing of 0.1" else 0.0
    with Recorder(network, optimizer, out):
        for step in range(1, STEPS + 1):
            for group in optimizer.param_groups:
                group["lr"] = 1e-3 * min(1, (step + (change == "warm-up one step early")) / 3)
            data, targets = (item.to(device) for item in batch_of(model, seed, step))
            losses.append(0.0)
            for inputs, own in zip(*(item[rank::ranks].chunk(parts) for item in (data, targets)), strict=True):
                with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                    logits = network(inputs)
                total = functional.cross_entropy(
                    logits.float(), own.flatten(), reduction="sum", label_smoothing=smoothing
                )
                divisors = {
                    "mean of the micro-batches' means": (own >= 0).sum() * 4,
                    "micro-batches summed": (targets >= 0).sum() / 4,
                }
                loss = total / divisors.get(change, (targets >= 0).sum() / ranks)
                loss.backward()
                losses[-1] += loss.item() / ranks
            if change == "one gradient halved":
                next(item for item in network.blocks[1].parameters() if item.ndim > 1).grad /= 2
            nn.utils.clip_grad_norm_(network.parameters(), math.inf if change == "clipping off" else 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return losses
