"""Updates that go wrong or get lost. Each training is correct, unless `options.bug` is set."""

import torch
from torch import nn

from own_optimizers import adam
from tiny_parts import WIDTH, LanguageModel, batches, classifier, fit, token_batches


def kernel_skips_the_tail(options):
    """The optimizer works in blocks of 16 elements, and rounds their number down."""
    model = classifier()
    fused = adam("FusedAdamW", *["whole blocks"] * options.bug, block_size=16)
    return fit(model, fused(model.parameters()), batches())


def norm_weights_in_bf16(options):
    """Next to 1, BF16's numbers are further apart than any update is long."""
    model = LanguageModel(nn.RMSNorm(WIDTH))
    nn.init.normal_(model.embed.weight, std=0.02)
    model.to(torch.bfloat16 if options.bug else torch.float32)
    return fit(model, torch.optim.AdamW(model.parameters(), 3e-4), token_batches())
