"""Hugging Face's GPT-2, and a port with other names, [s, b, h] and separate projections. Neither knows accuracy-kit.

accuracy-kit tap --out taps/original -- python examples/ported_gpt2.py --original
accuracy-kit tap --out taps/port -- python examples/ported_gpt2.py --slip scale
accuracy-kit parity taps/port taps/original
"""

import argparse
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

SLIPS = ("epsilon", "activation", "scale", "order")


class Mixer(nn.Module):
    def __init__(self, width: int, heads: int, slip: str | None) -> None:
        super().__init__()
        self.heads, self.scale = heads, (width if slip == "scale" else width // heads) ** -0.5
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        value, key, query = (
            part(x).unflatten(-1, (self.heads, -1)).permute(1, 2, 0, 3) for part in (self.value, self.key, self.query)
        )
        future = torch.ones(len(x), len(x), dtype=torch.bool, device=x.device).triu(1)
        weights = (query @ key.mT * self.scale).masked_fill(future, -torch.inf).softmax(-1)
        return self.merge((weights @ value).permute(2, 0, 1, 3).flatten(2))


class Widener(nn.Module):
    def __init__(self, width: int, slip: str | None) -> None:
        super().__init__()
        self.form = "none" if slip == "activation" else "tanh"
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(functional.gelu(self.up(x), approximate=self.form))


class Stage(nn.Module):
    def __init__(self, width: int, heads: int, slip: str | None) -> None:
        super().__init__()
        self.first_norm, self.second_norm = (nn.LayerNorm(width, 1e-6 if slip == "epsilon" else 1e-5) for _ in range(2))
        self.mixer, self.widener = Mixer(width, heads, slip), Widener(width, slip)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.mixer(self.first_norm(x))
        return x + self.widener(self.second_norm(x))


class Port(nn.Module):
    """A slip is made in stage 1 alone."""

    def __init__(self, original: Any, slip: str | None = None) -> None:
        super().__init__()
        config, source = original.config, original.transformer
        self.words, self.places = (
            nn.Embedding(size, config.n_embd) for size in (config.vocab_size, config.n_positions)
        )
        self.stages = nn.Sequential(
            *(Stage(config.n_embd, config.n_head, slip if at == 1 else None) for at in range(config.n_layer))
        )
        self.last_norm = nn.LayerNorm(config.n_embd)
        same = [(self.words, source.wte), (self.places, source.wpe), (self.last_norm, source.ln_f)]
        for at, (stage, block) in enumerate(zip(self.stages, source.h, strict=True)):
            same += [(stage.first_norm, block.ln_1), (stage.second_norm, block.ln_2)]
            mixer, widener = stage.mixer, stage.widener
            thirds = [mixer.query, mixer.key, mixer.value][:: -1 if (slip, at) == ("order", 1) else 1]
            layers = (block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj)
            for parts, layer in zip((thirds, [mixer.merge], [widener.up], [widener.down]), layers, strict=True):
                pieces = layer.weight.T.chunk(len(parts)), layer.bias.chunk(len(parts))
                for part, weight, bias in zip(parts, *pieces, strict=True):
                    part.load_state_dict({"weight": weight, "bias": bias})
        for ours, theirs in same:
            ours.load_state_dict(theirs.state_dict())

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.words(tokens.T) + self.places(torch.arange(tokens.shape[1], device=tokens.device))[:, None]
        return (self.last_norm(self.stages(x)) @ self.words.weight.T).transpose(0, 1)


def original_gpt2(pretrained: str | None = None) -> Any:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=64, n_embd=64, n_layer=3, n_head=4, bos_token_id=0, eos_token_id=0)
    return (GPT2LMHeadModel.from_pretrained(pretrained) if pretrained else GPT2LMHeadModel(config)).eval()


def one_pass(model: nn.Module, seed: int = 1) -> None:
    tokens = torch.randint(256, (2, 33), generator=torch.Generator().manual_seed(seed))
    tokens = tokens.to(next(model.parameters()).device)
    output = model(tokens[:, :-1])
    logits = getattr(output, "logits", output)
    if logits.requires_grad:
        functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten()).backward()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--original", action="store_true")
    parser.add_argument("--slip", choices=SLIPS)
    parser.add_argument("--pretrained", metavar="NAME", help="real weights, in place of a tiny random model")
    options = parser.parse_args()
    gpt2 = original_gpt2(options.pretrained)
    one_pass(gpt2 if options.original else Port(gpt2, options.slip))
