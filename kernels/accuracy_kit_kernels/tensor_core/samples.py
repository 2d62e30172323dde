"""Factors whose products show every rule of the arithmetic."""

import math

import torch

KINDS = ("normal", "wide", "sparse", "positive", "cancelling", "tiny", "subnormal", "huge", "special")
_RANGES = {torch.bfloat16: (-133, 127), torch.float16: (-24, 15)}


def factors(
    kind: str, rows: int, depth: int, columns: int, dtype: torch.dtype, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """On the generator's device. Every CPU makes the same ones."""
    left, right = (_factor(kind, count, depth, dtype, generator) for count in (rows, columns))
    if kind == "cancelling":  # what is left is made of nothing but the cuts
        half = depth // 2
        left[:, half : 2 * half], right[:, half : 2 * half] = -left[:, :half], right[:, :half]
    if kind == "subnormal":
        right = _factor("wide", columns, depth, dtype, generator)
    return left, right.T


def _factor(kind: str, count: int, depth: int, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    def integers(low: int, high: int, width: int) -> torch.Tensor:
        return torch.randint(low, high, (count, width), generator=generator, device=generator.device)

    def uniform(low: float = 0, high: float = 1, width: int = depth) -> torch.Tensor:
        return integers(0, 1 << 20, width).double() * ((high - low) / 2**20) + low

    def powers(low: int, high: int, width: int = depth) -> torch.Tensor:
        return (integers(low, high, width) + 1023 << 52).view(torch.float64)

    least, most = _RANGES[dtype]
    values = uniform(-2, 2)
    if kind in ("wide", "cancelling"):
        values *= powers(-6, 6)
    elif kind == "sparse":
        values *= uniform() < 0.2
    elif kind == "positive":
        values = uniform(1.9, 2)
    elif kind == "tiny":
        values *= powers(least // 2 - 16, least // 2 + 8, 1) * powers(-3, 3)
    elif kind == "subnormal":
        values *= powers(least - 2, least + 12)
    elif kind == "huge":
        values *= powers(most // 2 - 4, most // 2 + 2, 1)
    elif kind == "special":
        for special, share in ((0.0, 0.3), (-0.0, 0.3), (math.inf, 0.002), (-math.inf, 0.002), (math.nan, 0.0005)):
            values.masked_fill_(uniform() < share, special)
        values[::7] = -0.0
    return values.float().to(dtype)


def differing(one: torch.Tensor, other: torch.Tensor) -> int:
    """How many elements have other bits. All NaNs count as one."""
    is_same = ((one == other) & (one.signbit() == other.signbit())) | (one.isnan() & other.isnan())
    return int((~is_same).sum())
