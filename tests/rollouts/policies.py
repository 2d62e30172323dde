"""A small language model with a cache, as a trainer has it and as an engine does."""

import torch
import torch.nn.functional as F
from torch import nn

PAD, END, VOCABULARY, WIDTH = 0, 1, 40, 32


class Lora(nn.Module):
    scaling = 2.0

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(4, base.in_features) / 4)
        self.up = nn.Parameter(torch.zeros(base.out_features, 4))

    def forward(self, x):
        return self.base(x) + x @ self.down.T @ self.up.T * self.scaling


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.k = nn.Linear(WIDTH, 6, bias=False), 2
        self.experts = nn.Parameter(torch.randn(6, WIDTH, WIDTH) / 6)
        self.register_buffer("balance", torch.zeros(6))

    def forward(self, x):
        scores = self.router(x)
        chosen = (scores + self.balance).topk(self.k).indices
        shares = torch.zeros_like(scores).scatter(-1, chosen, scores.gather(-1, chosen).softmax(-1).to(scores.dtype))
        return torch.einsum("bte,bti,eio->bto", shares, x, self.experts)


class Block(nn.Module):
    def __init__(self, fused, experts, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        if fused:
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        else:
            self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.out, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)
        self.mix = Experts() if experts else nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, mask, cache):
        h = self.norm(x)
        q, k, v = self.qkv(h).chunk(3, -1) if hasattr(self, "qkv") else (self.q(h), self.k(h), self.v(h))
        if cache is not None:
            k, v = cache[self] = (
                [torch.cat(both, 1) for both in zip(cache[self], (k, v), strict=True)] if self in cache else (k, v)
            )
        x = x + self.drop(self.out(F.scaled_dot_product_attention(q * 3, k, v, mask)))
        return x + self.mix(x)


class Policy(nn.Module):
    def __init__(self, fused=False, experts=False, dropout=0.0):
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(64, WIDTH)
        self.blocks = nn.ModuleList(Block(fused, experts, dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.bias.data[END] = 2.0

    def forward(self, input_ids, attention_mask=None, position_ids=None, cache=None, hidden=False):
        length = input_ids.shape[1]
        total = length if attention_mask is None else attention_mask.shape[1]
        columns = torch.arange(total, device=input_ids.device)
        mask = columns <= columns[-length:, None]
        if attention_mask is not None:
            mask = mask & (attention_mask[:, None].bool() | (columns == columns[-length:, None]))
        elif position_ids is not None:  # packed
            texts = (position_ids == 0).cumsum(1)
            mask = mask & (texts[:, None] == texts[..., None])
        x = self.embed(input_ids) + self.place(columns[-length:] if position_ids is None else position_ids)
        for block in self.blocks:
            x = block(x, mask, cache)
        return x if hidden else self.head(x)


class Server(nn.Module):
    """The same arithmetic with fused projections, under other names."""

    def __init__(self):
        super().__init__()
        inner = Policy(fused=True)
        self.parts = nn.ModuleList([inner.embed, inner.place, inner.blocks, inner.head])

    embed, place, blocks, head = (property(lambda self, at=at: self.parts[at]) for at in range(4))
    forward = Policy.forward


def with_lora(policy):
    policy.requires_grad_(False)
    for block in policy.blocks:
        block.q, block.v, block.out = Lora(block.q), Lora(block.v), Lora(block.out)
    return policy


def plain_weights(policy, merges=True):
    weights = {name: item.detach() for name, item in policy.named_parameters()}
    weights = {name: item.full_tensor() if hasattr(item, "full_tensor") else item for name, item in weights.items()}
    for name in [name.removesuffix(".up") for name in weights if name.endswith(".up")]:
        update = weights.pop(f"{name}.up") @ weights.pop(f"{name}.down") * Lora.scaling
        weights[f"{name}.weight"] = weights.pop(f"{name}.base.weight") + update * merges
        weights[f"{name}.bias"] = weights.pop(f"{name}.base.bias")
    return weights


def for_server(weights, order="qkv"):
    weights = dict(weights)
    for name in [name for name in weights if ".q." in name]:
        parts = [weights.pop(name.replace(".q.", f".{letter}.")) for letter in order]
        weights[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    numbers = {"embed": 0, "place": 1, "blocks": 2, "head": 3}
    return {f"parts.{numbers[name.split('.')[0]]}.{name.partition('.')[2]}": item for name, item in weights.items()}
