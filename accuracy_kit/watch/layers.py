"""Which layer moved first in a spike, and how far each layer's update moves its weights."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from accuracy_kit.capture.adapters.base import parameters_of
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import held_in, local_floats
from accuracy_kit.watch.history import MOST_LAYERS
from accuracy_kit.watch.replay.passes import Replay
from accuracy_kit_kernels.dispatch import unintercepted

_MOVED = 3.0
_SAMPLES = 256


def first_apart(traced: Sequence[Replay], sample: int) -> str | None:
    """The first layer where a sample is far from the others: on the way forward, or else on the way back."""
    for direction in ("outputs", "gradients"):
        tables: list[Mapping[str, torch.Tensor]] = [getattr(replay.shares, direction) for replay in traced]
        for name in (name for name in tables[0] if all(name in table for table in tables)):
            sizes = torch.cat([table[name] for table in tables])
            others = torch.cat([sizes[:sample], sizes[sample + 1 :]])
            if len(others) and sizes[sample] > _MOVED * others.median():
                return name
    return None


def first_moved(traced: Sequence[Replay], usual: Mapping[str, float]) -> str | None:
    """The same against the latest recheck, where no sample stands out. Much may have drifted a little since."""
    ratios = [
        (replay.layer_of.get(label, label), size / usual[label])
        for replay in traced
        for label, size in replay.sizes.items()
        if usual.get(label) and math.isfinite(size)
    ]
    limit = max(_MOVED, math.sqrt(max((ratio for _, ratio in ratios), default=0)))
    return next((name for name, ratio in ratios if ratio > limit and name), None)


class Weights:
    """A few elements of each weight that this rank updates."""

    @unintercepted
    def __init__(self, recording: Recording) -> None:
        self._sizes: list[tuple[str, int, float]] = []
        samples = []
        for name, piece in recording.adapter.pieces("weight", parameters_of(*recording.optimizers)):
            local = local_floats(held_in(piece))
            if local is not None and local.numel() and local.element_size() > 1:
                samples.append(local.detach().reshape(-1)[:: local.numel() // _SAMPLES | 1][: 2 * _SAMPLES])
                self._sizes.append((name, len(samples[-1]), local.numel() / len(samples[-1])))
        device = samples[0].device if samples else None
        self._values = torch.cat([item.to(device) for item in samples]).float() if samples else torch.zeros(0)

    @unintercepted
    @np.errstate(all="ignore")
    def moved_since(self, before: "Weights") -> dict[str, float]:
        """By layer, the update's norm over the weights'. Of very many layers, evenly spaced ones are taken."""
        if self._sizes != before._sizes or not self._sizes:
            return {}
        old, new = (side._values.cpu().double().numpy() for side in (before, self))
        names, counts, factors = zip(*self._sizes, strict=True)
        starts = np.cumsum([0, *counts[:-1]])
        squares = np.add.reduceat([(new - old) ** 2, old**2], starts, axis=1) * factors
        sums: dict[str, np.ndarray] = {}
        for name, own in zip(names, squares.T, strict=True):
            layer = name.rpartition(".")[0] or name
            sums[layer] = sums.get(layer, 0) + own
        chosen = list(sums)[:: -(-len(sums) // MOST_LAYERS)]
        return {layer: float(np.sqrt(sums[layer][0] / sums[layer][1])) for layer in chosen}
