"""A transformer whose parts can be swapped, its data and its loop. Nothing here knows of the kit."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, BATCH, LENGTH, STEPS = 40, 16, 4, 12, 4


def causal(q, k, v, **_):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def lower(length=LENGTH):
    return torch.ones(length, length, dtype=torch.bool).tril()


def under(allowed, q, k, v):
    """Each token may see itself, so that no row of the padding is empty."""
    allowed = allowed | torch.eye(q.shape[-2], dtype=torch.bool)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed[:, None] if allowed.ndim == 3 else allowed)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.qkv, self.out, self.attend = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), attend

    def forward(self, x, **given):
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return self.out(self.attend(q, k, v, **given).transpose(1, 2).flatten(2))


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH), nn.Dropout(0.1))


class Block(nn.Module):
    def __init__(self, attend, mlp):
        super().__init__()
        self.norm, self.attention, self.mlp = nn.LayerNorm(WIDTH), Attention(attend), mlp

    def forward(self, x, **given):
        x = x + self.attention(self.norm(x), **given)
        return x + self.mlp(x)


class Transformer(nn.Module):
    """What is given goes into the second block, but for the `attend_first`."""

    def __init__(self, attend=causal, mlp=None, attend_first=causal, call=lambda block, x, **given: block(x, **given)):
        super().__init__()
        self.embed, self.head, self.call = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY), call
        self.blocks = nn.ModuleList([Block(attend_first, feed_forward()), Block(attend, mlp or feed_forward())])

    def forward(self, input_ids, **given):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = self.call(block, x, **given)
        return self.head(x)


class Applied(nn.Module):
    """A linear layer, and a function of its output."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(WIDTH, WIDTH), function

    def forward(self, x):
        return self.function(self.linear(x))


def tokens(shared=False):
    generator = torch.Generator().manual_seed(1 + (dist.get_rank() if dist.is_initialized() and not shared else 0))
    return (torch.randint(1, VOCABULARY, (BATCH, LENGTH), generator=generator) for _ in range(STEPS))


def features(shared=False):
    generator = torch.Generator().manual_seed(1 + (dist.get_rank() if dist.is_initialized() and not shared else 0))
    for _ in range(STEPS):
        yield torch.randn(6, WIDTH, generator=generator), torch.randint(5, (6,), generator=generator)


def next_token_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def fit(model, loss_of=None, data=None, dtype=None, after_backward=lambda: None, after_step=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for batch in tokens() if data is None else data:
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            loss = loss_of(batch) if loss_of else next_token_loss(model(batch), batch)
        loss.backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def faulty(code, module, *passed):
    """With its switch on the training has this fault, and with it off those experiments pass."""
    return lambda training: vars(training).update(fault=(code, module), passed=passed) or training


def correct(*passed, note=None):
    return lambda training: vars(training).update(fault=None, passed=passed, note=note) or training


def trainings_in(module):
    return {name: item for name, item in vars(module).items() if hasattr(item, "passed")}
