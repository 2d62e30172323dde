"""SplitMix64, addressed by position, so that any part of its stream can be made anywhere."""

import torch

INCREMENT = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def outputs(seed: int, positions: torch.Tensor) -> torch.Tensor:
    """The generator's outputs at int64 `positions` (from 0), as int64 bit patterns."""
    state = (positions + 1) * signed(INCREMENT) + signed(seed)
    state = _xor_shift(state, 30) * signed(MULTIPLIERS[0])
    state = _xor_shift(state, 27) * signed(MULTIPLIERS[1])
    return _xor_shift(state, 31)


def signed(value: int) -> int:
    """The int64 with the same low 64 bits."""
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def _xor_shift(state: torch.Tensor, bits: int) -> torch.Tensor:
    return state ^ ((state >> bits) & ((1 << (64 - bits)) - 1))
