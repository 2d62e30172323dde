"""Steps that are correct, and that between them run most of the operators that trainings use."""

import torch
import torch.nn.functional as F
from torch import nn


class Applied(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def tokens(x, classes):
    return torch.randint(classes, x.shape[:-1], device=x.device)


def attention(x, project):
    q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in project(x).chunk(3, -1))
    mask = torch.zeros(x.shape[1], x.shape[1], dtype=q.dtype, device=x.device)
    mask[:, :3], mask[1] = torch.finfo(q.dtype).min, torch.finfo(q.dtype).min
    grouped = F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)
    return grouped + F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)


def language(x, embed, norm, head):
    ids = tokens(x, 50)
    logits = head(F.dropout(norm(embed(ids) + x), 0.1))
    labels = ids.masked_fill(ids < 5, -100).flatten()
    return F.cross_entropy(logits.flatten(0, 1), labels) + F.cross_entropy(logits.mT, ids, label_smoothing=0.1)


def experts(x, gate):
    x = x.flatten(0, 1)
    weights, chosen = gate(x).round().softmax(-1).topk(2, sorted=False)
    order = chosen.flatten().argsort() // 2
    picked = x[order] * (weights + gate(x).softmax(-1).gather(1, chosen)).flatten()[:, None].to(x.dtype)
    counts = F.one_hot(chosen, 8).sum((0, 1)).cumsum(0)
    return torch.zeros_like(x).index_add(0, order, picked).scatter(1, chosen * 0, picked[: len(x), :2]) / counts.max()


def activations(x, linear):
    x = linear(x) * 4
    plain = F.gelu, F.silu, F.mish, F.elu, F.softplus, F.hardswish, F.logsigmoid, F.leaky_relu, F.relu6, torch.erf
    more = F.gelu(x, approximate="tanh"), x.clamp(-0.3, 0.7), x.abs().add(0.1).log(), x.pow(3), x.sin(), x % 0.7
    return torch.stack([*(function(x) for function in plain), *more, x.tanh().lerp(x.sigmoid(), 0.3)])


def reductions(x, linear):
    x = linear(x)
    rows = x.var(-1), x.logsumexp(-1), x.norm(dim=-1), x.max(-1).values, x.cumsum(-1).mean(-1), x.median(-1).values
    losses = F.mse_loss(x, x.flip(0)) + F.smooth_l1_loss(x, x.roll(1)) + F.binary_cross_entropy_with_logits(x, x * 0)
    turned = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return sum(rows) + losses + (turned * turned.conj().roll(1)).real.sum(-1) + F.normalize(x, dim=-1).amax(-1)


def vision(x, *layers):
    x = nn.Sequential(*layers)(x[:, None])
    return F.interpolate(x, scale_factor=1.5, mode="bilinear").mean() + F.interpolate(x, scale_factor=2).square().mean()


def recurrent(x, lstm, gru):
    with torch.autocast("cpu", enabled=False):  # not every processor has oneDNN's LSTM in BF16
        x = lstm(x[:, :4])[0]
    return gru(x)[0]


def models(width):
    def linear(outputs=width):
        return nn.Linear(width, outputs)

    convolutions = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8)
    rest = nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 4, 2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(3)
    return {
        "attention": Applied(attention, linear(3 * width)),
        "language": Applied(language, nn.Embedding(50, width, 0), nn.RMSNorm(width), linear(50)),
        "encoder": nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True),
        "experts": Applied(experts, linear(8)),
        "activations": Applied(activations, linear()),
        "reductions": Applied(reductions, linear()),
        "vision": Applied(vision, *convolutions, *rest),
        "recurrent": Applied(
            recurrent,
            nn.LSTM(width, 8, bidirectional=True, batch_first=True),
            nn.GRU(16, 8),
        ),
    }


def sgd(weights):
    weights = list(weights)
    # On the CPU, the fused kernel of torch 2.13 really leaves half-precision weights as they are.
    is_fused = weights[0].is_cuda or weights[0].dtype == torch.float32
    return torch.optim.SGD(weights, 0.1, 0.9, weight_decay=0.1, nesterov=True, fused=is_fused)


OPTIMIZERS = {
    "attention": lambda weights: torch.optim.AdamW(weights, fused=True, amsgrad=True),
    "language": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "encoder": sgd,
    "experts": lambda weights: torch.optim.Adam(weights, weight_decay=0.1),
    "activations": lambda weights: torch.optim.RMSprop(weights, foreach=True, centered=True),
    "reductions": lambda weights: torch.optim.Adagrad(weights),
    "vision": lambda weights: torch.optim.SGD(weights, 0.1, 0.9, foreach=True),
    "recurrent": lambda weights: torch.optim.Adam(weights, fused=True, weight_decay=0.1),
}


def step_of(name, precision, device="cpu", shape=(3, 17, 32)):
    torch.manual_seed(0)
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    model, x = models(shape[-1])[name].to(device, dtype), torch.randn(shape).to(device, dtype)
    optimizer = OPTIMIZERS[name](model.parameters())

    def step():
        with torch.autocast(device, torch.bfloat16, precision == "autocast"):
            output = model(x)
        (output.float() * torch.rand_like(output.float())).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        return list(model.state_dict().values())

    return step
