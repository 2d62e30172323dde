"""The frozen weights' extremes. They tell a mask's infinities from a NaN, which a row counts together."""

from collections import defaultdict

import torch

from accuracy_kit.capture.adapters.base import Piece, parameters_of
from accuracy_kit.capture.bus import Listener
from accuracy_kit.capture.memory import Memory
from accuracy_kit.capture.recording import Recording
from accuracy_kit.capture.tensors import local_floats
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import unintercepted


class FrozenWeights(Listener):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        adapter, memory = recording.adapter, Memory()
        held = [item for optimizer in recording.optimizers for item in parameters_of(optimizer)]
        frozen = [item for item in held if isinstance(item, torch.nn.Parameter) and not item.requires_grad]
        untrained = [
            item
            for item in adapter.untrained(recording.optimizers)
            if not item[0].startswith(adapter.unhanded) or memory.holds(item[1])
        ]
        self._add_extremes([*untrained, *(adapter.pieces("weight", frozen) if frozen else ())])

    @unintercepted
    def _add_extremes(self, frozen: list[Piece]) -> None:
        by_device = defaultdict(list)
        for name, piece in frozen:
            local = local_floats(piece.local if isinstance(piece, Shard) else piece)
            if local is not None and local.numel() and local.element_size() > 1:
                by_device[local.device].append((name, torch.stack(local.detach().aminmax()).float()))
        for named in by_device.values():
            names, extremes = zip(*named, strict=True)
            self.recording.add_evidence("frozen", [names, torch.cat(extremes)])
