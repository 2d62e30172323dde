"""The KV cache counts a token once the first layer has stored it, so later layers decode at a position one too high.

Source: https://github.com/fla-org/flash-linear-attention/issues/766
Set: known
Ranks: 1
"""

import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)


class Cache:
    def __init__(self):
        self.layers, self.seen = {}, 0

    def get_seq_length(self, layer=0):
        if layer not in self.layers:
            return 0
        return self.seen if BUG else self.layers[layer][0].shape[1]

    def update(self, keys, values, layer):
        self.seen += keys.shape[1] if layer == 0 else 0
        if layer in self.layers:
            keys, values = (torch.cat(pair, 1) for pair in zip(self.layers[layer], (keys, values), strict=True))
        self.layers[layer] = keys, values
        return keys, values


def rotate(x, start):
    angles = torch.arange(start, start + x.shape[1])[:, None] * 100 ** -(torch.arange(8) / 8)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.layers = nn.ModuleList(nn.Linear(16, 48, bias=False) for _ in range(2))

    def forward(self, input_ids, past_key_values=None, use_cache=False):
        cache = past_key_values or Cache()
        x = self.embed(input_ids)
        for number, layer in enumerate(self.layers):
            q, k, v = layer(x).chunk(3, -1)
            start = cache.get_seq_length(number)
            k, v = cache.update(rotate(k, start), v, number)
            allowed = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
            x = x + F.scaled_dot_product_attention(rotate(q, start), k, v, allowed)
        return SimpleNamespace(logits=self.head(x), past_key_values=cache if use_cache else None)


@torch.no_grad()
def sample(ids, count):
    cache, new = None, ids
    for _ in range(count):
        output = model(new, past_key_values=cache, use_cache=True)
        cache, new = output.past_key_values, torch.multinomial(output.logits[:, -1].softmax(-1), 1)
        ids = torch.cat([ids, new], 1)
    return ids


model = Model()
for layer in model.layers:
    nn.init.normal_(layer.weight, std=0.4)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(4):
    ids = sample(torch.randint(32, (4, 6), generator=data), 8)
    loss = F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
