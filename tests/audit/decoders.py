"""A tiny decoder with optional faults, behind the conventions in which people write caches."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, WORDS, LAYERS = 16, 32, 2


def rotated(x, positions):
    angles = positions[..., None, :, None] * 0.3 ** torch.arange(x.shape[-1] // 2, device=x.device)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Attention(nn.Module):
    def __init__(self, bug, window):
        super().__init__()
        self.qkv, self.bug, self.window = nn.Linear(WIDTH, 3 * WIDTH), bug, window

    def forward(self, x, positions, past, is_real):
        q, raw, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        q, k = rotated(q, positions), rotated(raw, positions)
        if past is not None:
            k, raw, v = (torch.cat(pair, 2) for pair in ((past[0], k), (past[0], raw), (past[1], v)))
        keys = torch.arange(k.shape[2], device=x.device)
        behind = keys[-q.shape[2] :, None] - keys
        allowed = (behind >= 0) & (behind < self.window + (self.bug == "window" and past is not None))
        if is_real is not None and self.bug != "mask" and (self.bug != "mask in prefill" or past is None):
            allowed = (allowed & is_real[:, None, None].bool()) | (behind == 0)
        is_causal = self.bug == "one query" or (self.bug == "chunk" and q.shape[2] > 1 and is_real is None)
        y = F.scaled_dot_product_attention(q, k, v, None if is_causal else allowed, is_causal=is_causal)
        return y.transpose(1, 2).flatten(2), (raw if self.bug == "unrotated" else k, v)


class Experts(nn.Module):
    """Each takes a third of the batch's tokens at most."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        flat = x.flatten(0, 1)
        weights, chosen = self.router(flat).softmax(-1).max(-1)
        y = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            taken = (chosen == number).nonzero()[: len(flat) // 3 + 1, 0]
            y[taken] = expert(flat[taken]) * weights[taken, None]
        return y.view_as(x)


class Decoder(nn.Module):
    def __init__(self, bug=None, window=1000, absolute=False, routed=False):
        super().__init__()
        self.bug, self.embed, self.head = bug, nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.places = nn.Embedding(512, WIDTH) if absolute else None
        self.layers = nn.ModuleList(Attention(bug, window) for _ in range(LAYERS))
        self.mlp = Experts() if routed else nn.Dropout(0.1)

    def run(self, ids, pasts=None, positions=None, is_real=None):
        pasts = pasts or [None] * LAYERS
        start = 0 if pasts[0] is None or self.bug == "restart" else pasts[0][0].shape[2]
        if positions is None or self.bug == "positions":
            positions = start + torch.arange(ids.shape[1], device=ids.device)
        x, presents = self.embed(ids) + (self.places(positions) if self.places else 0), []
        for layer, past in zip(self.layers, pasts, strict=True):
            y, present = layer(x, positions, past, is_real)
            x = x + y + self.mlp(x + y)
            presents.append(present)
        return self.head(x), presents


class Returned(Decoder):
    def forward(self, idx, past_kv=None):
        return self.run(idx, past_kv)


class Masked(Decoder):
    def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=False):
        logits, cache = self.run(input_ids, past_key_values, is_real=attention_mask)
        return {"logits": logits, "past_key_values": cache if use_cache else None}


class Placed(Decoder):
    def forward(self, tokens, key_padding_mask=None, position_ids=None, past=None):
        return self.run(tokens, past, position_ids, None if key_padding_mask is None else ~key_padding_mask)


class Filled(Decoder):
    def forward(self, x, cache=None, offset=0):
        logits, presents = self.run(x, cache and list(cache.values()), offset + torch.arange(x.shape[1]))
        if cache is not None:
            cache.update(enumerate(presents))
        return logits


class LastOnly(Decoder):
    def forward(self, idx, targets=None, kv_cache=None):
        logits, presents = self.run(idx, kv_cache)
        return (logits[:, -1:], None, presents) if targets is None else (logits, logits.mean(), presents)


class Repeated(Decoder):
    def forward(self, x, cache=None):
        return self.run(x[:, cache[0][0].shape[2] :] if cache else x, cache)


class LossMasked(Decoder):
    def forward(self, x, mask=None, state=None):
        return self.run(x, state)


class OneAtATime(Decoder):
    def forward(self, x, pos=None, past=None):
        assert past is None or x.shape[1] == 1, "one token at a time"
        return self.run(x, past, None if pos is None else torch.arange(pos, pos + x.shape[1]))


class KVCache:
    def __init__(self, n_layers):
        self.layers = [None] * n_layers


class OwnClass(Decoder):
    def forward(self, x, kv_cache=None):
        logits, presents = self.run(x, kv_cache and kv_cache.layers)
        if kv_cache is not None:
            kv_cache.layers = presents
        return logits


class Kept(Decoder):
    held = None

    def forward(self, in_idx, use_cache=False):
        logits, presents = self.run(in_idx, self.held if use_cache else None)
        self.held = presents if use_cache else None
        return logits


class Static(Decoder):
    def setup_caches(self, max_batch_size, max_seq_length):
        shape = LAYERS, 2, max_batch_size, 2, max_seq_length, WIDTH // 2
        self.register_buffer("store", torch.zeros(shape, dtype=self.head.weight.dtype))

    def forward(self, idx, input_pos=None):
        if input_pos is None or not hasattr(self, "store"):
            return self.run(idx)[0]
        logits, presents = self.run(idx, list(self.store[..., : input_pos[0], :]), input_pos)
        self.store[..., : input_pos[-1] + 1, :] = torch.stack([torch.stack(pair) for pair in presents])
        return logits


class Cacheless(Decoder):
    def forward(self, idx, position_ids=None):
        return self.run(idx, None, position_ids)[0]


class Unknown(Decoder):
    def forward(self, idx, mems=None):
        return self.run(idx, mems)


class Broken(Decoder):
    def forward(self, idx, past_kv=None):
        if past_kv:
            raise RuntimeError("sizes do not match")
        return self.run(idx)


class Wrapper(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.inner = Returned(**options)

    def forward(self, batch):
        return self.inner(batch)[0].mean()
