"""Healthy trainings of different kinds: `python healthy.py KIND STEPS`. Each prints a hash of all its state."""

import hashlib
import random
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

KIND, STEPS = sys.argv[1], int(sys.argv[2])
torch.manual_seed(seed := int(sys.argv[3]) if sys.argv[3:] else 0)
random.seed(seed)
np.random.seed(seed)
TEXT = torch.tensor(list(open(functional.__file__, "rb").read(40_000))) % 128  # noqa: SIM115


def mlp(*widths):
    layers = [layer for pair in zip(widths, widths[1:], strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def text(count, length):
    return TEXT[torch.randint(len(TEXT) - length, (count, 1)) + torch.arange(length + 1)]


def epochs(loader):
    while True:
        yield from loader


def transformer():
    """Warm-up and decay, BF16, dropout, accumulation and a checkpointed layer."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True)
    parts = nn.ModuleList([nn.Embedding(128, 16), layer, nn.Linear(16, 128)])
    optimizer = torch.optim.AdamW(parts.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min(at / 100, 1 - at / STEPS))
    mask = nn.Transformer.generate_square_subsequent_mask(16)
    for _ in range(STEPS):
        for tokens in text(8, 16).split(4):
            with torch.autocast("cpu", torch.bfloat16):
                logits = parts[2](checkpoint(layer, parts[0](tokens[:, :-1]), mask, use_reentrant=False))
                (functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) / 2).backward()
        nn.utils.clip_grad_norm_(parts.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return parts


def convolutions():
    """Epochs with a short last batch, batch norm, momentum, restarts of the rate, and evaluations."""
    labels = torch.randint(4, (1_027,))
    images = torch.randn(4, 1, 8, 8)[labels] * 0.4 + torch.randn(len(labels), 1, 8, 8)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(144, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.03, 0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 500)
    for step, (x, y) in zip(range(STEPS), epochs(DataLoader(TensorDataset(images, labels), 32, True)), strict=False):
        update(optimizer, functional.cross_entropy(model.train()(x), y, label_smoothing=0.1))
        schedule.step()
        if step % 100 == 0:
            with torch.no_grad():
                model.eval()(images[:64])
    return model


def scaled():
    """FP16 with a scaler that grows until it skips."""
    model, teacher = mlp(8, 32, 1), mlp(8, 16, 1).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cpu", 2.0**24, growth_interval=20)
    for _ in range(STEPS):
        x = torch.randn(32, 8)
        with torch.autocast("cpu", torch.float16):
            loss = functional.mse_loss(model(x).float(), teacher(x).float() + 0.1 * torch.randn(32, 1))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return model


def gan():
    """Two optimizers, spectral norm, and a penalty on a gradient."""
    maker, critic = mlp(4, 32, 2), mlp(2, 32, 1)
    nn.utils.parametrizations.spectral_norm(critic[0])
    making, judging = (torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.99)) for part in (maker, critic))
    for _ in range(STEPS):
        real, fake = (torch.randn(64, 2) * 0.3 + 1).requires_grad_(), maker(torch.randn(64, 4))
        (slope,) = torch.autograd.grad((score := critic(real)).sum(), real, create_graph=True)
        loss = functional.softplus(-score).mean() + functional.softplus(critic(fake.detach())).mean()
        update(judging, loss + 0.1 * slope.square().sum(1).mean())
        update(making, functional.softplus(-critic(fake)).mean())
    return nn.ModuleList([maker, critic])


def policy():
    """A policy gradient, whose loss has either sign, with a rare large reward."""
    model, worth = mlp(6, 32, 4), torch.randn(6, 4)
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
    for _ in range(STEPS):
        states = torch.randn(32, 6)
        choice = torch.distributions.Categorical(logits=model(states))
        actions = choice.sample()
        rewards = (states @ worth).gather(1, actions[:, None])[:, 0] + 5 * (torch.rand(32) < 0.01)
        update(optimizer, -(choice.log_prob(actions) * (rewards - rewards.mean()) + 0.05 * choice.entropy()).mean())
    return model


def recurrent():
    """Time comes first, the state is carried on, and the length changes."""
    parts = nn.ModuleList([nn.Embedding(128, 8), nn.LSTM(8, 16), nn.Linear(16, 128)])
    optimizer, state, at = torch.optim.SGD(parts.parameters(), 1.0), None, 0
    columns = TEXT[:8000].view(4, -1).T
    for _ in range(STEPS):
        length = random.randint(4, 12)
        at, state = (0, None) if at + length >= len(columns) else (at, state)
        hidden, state = parts[1](parts[0](columns[at : at + length]), state)
        loss = functional.cross_entropy(parts[2](hidden).flatten(0, 1), columns[at + 1 : at + length + 1].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parts.parameters(), 0.5)
        optimizer.step()
        at, state = at + length, tuple(item.detach() for item in state)
    return parts


class Quantizer(nn.Module):
    """It keeps all sorts of state, and changes that as it runs."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(8, 16, 4), mlp(4, 16, 8)
        self.register_buffer("codes", torch.randn(16, 4))
        self.calls, self.usage, self.own, self.numbers = 0, [], torch.Generator(), np.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        z = self.encoder(x + 0.01 * torch.randn(x.shape, generator=self.own) * self.numbers.random())
        nearest = torch.cdist(z, self.codes).argmin(1)
        chosen = self.codes[nearest]
        self.usage.append(len(nearest.unique()))
        self.codes.index_add_(0, nearest, 0.01 * (z.detach() - chosen))
        if self.calls % 100 == 1:
            self.codes.data[random.randrange(16)] = z[0].detach()
        pull = min(self.calls / 500, 1) * functional.mse_loss(z, chosen)
        return functional.mse_loss(self.decoder(z + (chosen - z).detach()), x) + pull


def quantizer():
    model, mix = Quantizer(), torch.randn(3, 8)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(STEPS):
        update(optimizer, model(torch.randn(32, 3) @ mix))
    model.register_buffer("rest", torch.tensor([model.calls, *model.usage, model.numbers.random()]))
    return model


def diffusion():
    """Few samples, whose losses depend much on their noise level, and a moving average."""
    model = mlp(3, 32, 32, 2)
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(STEPS):
        angle, level, noise = torch.rand(4, 1) * 6.28, torch.rand(4, 1), torch.randn(4, 2)
        noisy = (1 - level).sqrt() * torch.cat([angle.sin(), angle.cos()], 1) + level.sqrt() * noise
        update(optimizer, (model(torch.cat([noisy, level], 1)) - noise).square().mean())
        average.update_parameters(model)
    return nn.ModuleList([model, average])


def curriculum():
    """Each epoch goes from hard samples to easy ones, and the first layer is unfrozen on the way."""
    x, model = torch.randn(3200, 8), mlp(8, 32, 1)
    y = x[:, :1].sin() + torch.linspace(1, 0.1, len(x))[:, None] * torch.randn(len(x), 1)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for step, (inputs, targets) in zip(range(STEPS), epochs(DataLoader(TensorDataset(x, y), 16)), strict=False):
        model[0].requires_grad_(step >= 300)
        update(optimizer, functional.l1_loss(model(inputs), targets, weight=1 + inputs[:, :1].abs()))
    return model


def separable():
    """A classifier that becomes almost perfect, so that a rare hard sample is most of the loss. Sparse gradients."""
    model, signs = nn.Sequential(nn.EmbeddingBag(50, 8, sparse=True), nn.Linear(8, 2)), torch.randn(50)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.5)
    for _ in range(STEPS):
        tokens = torch.randint(50, (16, 3))
        update(optimizer, functional.cross_entropy(model(tokens), (signs[tokens].sum(1) > 0).long()))
    return model


KINDS = (transformer, convolutions, scaled, gan, policy, recurrent, quantizer, diffusion, curriculum, separable)
state = [*{kind.__name__: kind for kind in KINDS}[KIND]().state_dict().values(), torch.get_rng_state()]
bits = b"".join(item.numpy().tobytes() for item in state) + repr((random.random(), np.random.rand())).encode()
print(f"rank 0 ends with {hashlib.sha256(bits).hexdigest()}")
