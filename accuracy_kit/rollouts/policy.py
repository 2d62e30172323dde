"""Remember some lines of each of the policy's weights, for the steps that an engine may have them from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from accuracy_kit.capture import dtensors
from accuracy_kit.capture.adapters.base import Piece
from accuracy_kit.rollouts import lines
from accuracy_kit_kernels.digest import Shard

CASTS = (torch.float32, torch.float16, torch.bfloat16)
_LINES = 32
_KEPT_STEPS = 16
_SMALL_SCALE = 0.25
"""Stands for a LoRA's factor where its module does not state one."""


class Weight(NamedTuple):
    """This rank's part of one."""

    counts: tuple[int, ...]
    """Of all its rows and columns."""
    axes: np.ndarray
    places: np.ndarray
    """Of the lines that are followed: 0 for a row and 1 for a column, and which one."""
    sums: np.ndarray
    """By cast and line."""
    has_corner: bool


class Lora(NamedTuple):
    factors: tuple[str, str]
    scale: float | None
    updates: np.ndarray
    """The sums of the product's lines, for each way in which it fits its weight. Empty if the factors are sharded."""
    merged: np.ndarray
    """By cast and line."""


class State(NamedTuple):
    weights: dict[str, Weight]
    loras: dict[str, Lora]
    """By the name of the weight that they add to."""


class History:
    def __init__(self, lag: int) -> None:
        self.states: dict[int, State] = {}
        self._recent = _KEPT_STEPS + lag

    def add(self, step: int, state: State) -> None:
        """Of older steps, the first and the powers of two stay."""
        self.states[step] = state
        first = min(self.states)
        for old in [old for old in self.states if old < step - self._recent and (old - first) & (old - first - 1)]:
            del self.states[old]

    def has_moved(self, name: str, since: int, until: int) -> bool:
        """Whether even an engine in BF16 would show it."""
        states = [
            state for step, state in sorted(self.states.items()) if since <= step <= until and name in state.weights
        ]
        sums = [state.loras[name].merged if name in state.loras else state.weights[name].sums for state in states]
        return bool(sums) and not np.array_equal(sums[0][-1:], sums[-1][-1:])


def _stride(count: int) -> int:
    return max(-(-count // _LINES), 1)


def _followed(local: torch.Tensor) -> tuple[tuple[int, ...], list[torch.Tensor]]:
    sides = lines.sides_of(local)
    return tuple(map(len, sides)), [side[:: _stride(len(side))] for side in sides]


def _in_each_cast(followed: torch.Tensor) -> np.ndarray:
    return np.stack([lines.sums_of(followed.to(dtype).float()) for dtype in CASTS])


def _largest_shard(piece: Any) -> Shard | None:
    if dtensors.is_dtensor(piece):
        shards = dtensors.shards_of(piece) if lines.readable(piece) is not None else []
        return max(shards, key=lambda shard: shard.local.numel(), default=None)
    local = lines.readable(piece.local if isinstance(piece, Shard) else piece)
    return None if local is None else piece if isinstance(piece, Shard) else Shard.whole(local)


def state_of(
    trained: Iterable[Piece], frozen: Iterable[Piece], modules: Mapping[str, nn.Module], ties: Iterable[Sequence[str]]
) -> State:
    """`modules` are by the prefix of their names. An engine may have a copy for each of a tied weight's names."""
    trained = list(trained)
    found = [(name, shard) for name, piece in (*trained, *frozen) if (shard := _largest_shard(piece))]
    shards = dict(sorted(found, key=lambda named: named[1].local.numel()))
    if not shards:
        return State({}, {})
    followed = {name: _followed(shard.local.detach()) for name, shard in shards.items()}
    sums = _in_each_cast(lines.gathered([side for _, sides in followed.values() for side in sides]))
    weights, start = {}, 0
    for name, (counts, sides) in followed.items():
        axes, shard = np.repeat([0, 1], list(map(len, sides))), shards[name]
        places = np.concatenate([np.arange(0, count, _stride(count)) for count in counts])
        is_whole = tuple(shard.local.shape) == tuple(shard.shape)
        has_corner = not any(shard.offset) and (is_whole or max(shard.local.shape) >= lines.WIDTH)
        weights[name] = Weight(counts, axes, places, sums[:, start : start + len(axes)], has_corner)
        start += len(axes)
    for names in ties:
        if tied := next((weights[name] for name in names if name in weights), None):
            weights |= {name: tied for name in names if name not in weights}
    factors = _factors_by_weight(shards, {name for name, _ in trained})
    loras = {name: _lora(name, pair, shards, modules.get(owner)) for name, (owner, pair) in factors.items()}
    return State(weights, loras)


def _factors_by_weight(shards: Mapping[str, Shard], trained: set[str]) -> dict[str, tuple[str, tuple[str, str]]]:
    """A LoRA is two thin matrices that train, in a module with one frozen matrix of their product's shape."""
    below: dict[str, list[str]] = {}
    for name in (name for name, shard in shards.items() if len(shard.shape) == 2):
        words = name.split(".")
        for depth in range(max(len(words) - 3, 0), len(words)):
            below.setdefault("".join(f"{word}." for word in words[:depth]), []).append(name)
    found = {}
    for owner, names in sorted(below.items(), key=lambda item: len(item[0])):
        pair, frozen = [name for name in names if name in trained], [name for name in names if name not in trained]
        if len(pair) == 2 and len(frozen) == 1:
            for first, second in (pair, pair[::-1]):
                (rows, rank), (inner, columns) = shards[first].shape, shards[second].shape
                if rank == inner <= min(rows, columns) and sorted(shards[frozen[0]].shape) == sorted((rows, columns)):
                    found[frozen[0]] = owner, (first, second)
    return found


def _lora(name: str, factors: tuple[str, str], shards: Mapping[str, Shard], owner: nn.Module | None) -> Lora:
    stated = vars(owner).get("scaling") if owner else None
    stated = next(iter(stated.values())) if isinstance(stated, dict) and len(stated) == 1 else stated
    scale = float(stated) if isinstance(stated, int | float) else None
    if any(tuple(shards[own].local.shape) != tuple(shards[own].shape) for own in (name, *factors)):
        return Lora(factors, scale, np.zeros((0, 0)), np.zeros((0, 0)))
    base = shards[name].local.detach()
    left, right = (shards[own].local.detach().to(base.device, torch.float64) for own in factors)
    ways = [
        (one, other) for one, other in ((left, right), (right.T, left.T)) if (len(one), other.shape[1]) == base.shape
    ]
    updates = [
        lines.gathered([lines.sides_of(side)[0] for side in _edges_of_product(one, other)]) for one, other in ways
    ]
    merged = lines.gathered(_followed(base)[1]) + updates[0] * (scale or _SMALL_SCALE)
    return Lora(factors, scale, np.stack([lines.sums_of(update) for update in updates]), _in_each_cast(merged))


def _edges_of_product(left: torch.Tensor, right: torch.Tensor) -> list[torch.Tensor]:
    rows = left[:: _stride(len(left))] @ right[:, : lines.WIDTH]
    return [rows, (left[: lines.WIDTH] @ right[:, :: _stride(right.shape[1])]).T]
