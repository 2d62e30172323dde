"""The reference model again, in plain single-process torch, sharing no code with the trainer."""

import torch
from torch.nn import functional


def loss_of(weights, batch, settings):
    def linear(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x):
        return functional.rms_norm(x, [settings.hidden], weights[f"{name}.weight"], 1e-6)

    x = weights["embedding.weight"][batch.tokens] + weights["positions.weight"]
    for layer in (f"layers.{index}" for index in range(settings.layers)):
        heads = linear(f"{layer}.attention.qkv", norm(f"{layer}.attention_norm", x)).unflatten(-1, (settings.heads, -1))
        attended = functional.scaled_dot_product_attention(*heads.transpose(1, 2).chunk(3, -1), is_causal=True)
        x = x + linear(f"{layer}.attention.out", attended.transpose(1, 2).flatten(2))
        normed = norm(f"{layer}.expert_norm", x)
        scores = linear(f"{layer}.router", normed).softmax(-1)
        gates = scores * (scores >= scores.topk(settings.top_k).values[..., -1:]) * batch.present[..., None]
        for index in range(settings.experts):
            expert = f"{layer}.experts.{index}"
            x = x + gates[..., index, None] * linear(f"{expert}.down", functional.silu(linear(f"{expert}.up", normed)))
    logits = functional.linear(norm("norm", x), weights.get("head.weight", weights["embedding.weight"]))
    return functional.cross_entropy(logits[batch.scored], batch.targets[batch.scored])


def train(initial, batches, profile):
    """Each step's loss and clipped gradients, and the final weights, in float64."""
    weights, options = ({name: weight.double().requires_grad_() for name, weight in initial.items()}, profile.optimizer)
    optimizer = torch.optim.AdamW(
        weights.values(), betas=(options.beta1, options.beta2), eps=options.eps, weight_decay=options.weight_decay
    )
    steps = []
    for step, batch in enumerate(batches, 1):
        optimizer.param_groups[0]["lr"] = options.lr * min(1, step / (options.warmup_steps + 1))
        optimizer.zero_grad()
        loss = loss_of(weights, batch, profile.model)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), options.clip_grad)
        steps.append((loss.item(), {name: weight.grad for name, weight in weights.items()}))
        optimizer.step()
    return steps, weights
