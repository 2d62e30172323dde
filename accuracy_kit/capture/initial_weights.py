"""What the checks need to know of the initial weights, beyond their rows."""

from collections import defaultdict

import torch

from accuracy_kit.capture import modules
from accuracy_kit.capture.adapters.base import Adapter, Piece, parameters_of
from accuracy_kit.capture.journal import Journal
from accuracy_kit.capture.memory import Memory
from accuracy_kit.capture.tensors import local_floats
from accuracy_kit_kernels.digest import Shard
from accuracy_kit_kernels.dispatch import unintercepted


def describe(journal: Journal, adapter: Adapter, optimizers: list[torch.optim.Optimizer]) -> None:
    tables = [
        f"{prefix}weight"
        for prefix, module in modules.modules_of(adapter.models)
        if "Embedding" in type(module).__name__ and hasattr(module, "weight")
    ]
    journal.add_evidence("tables", tables)
    held = [item for optimizer in optimizers for item in parameters_of(optimizer)]
    frozen = [item for item in held if isinstance(item, torch.nn.Parameter) and not item.requires_grad]
    memory = Memory()
    untrained = [
        item
        for item in adapter.untrained(optimizers)
        if not item[0].startswith(adapter.unhanded) or memory.holds(item[1])
    ]
    _add_extremes(journal, [*untrained, *(adapter.pieces("weight", frozen) if frozen else ())])


@unintercepted
def _add_extremes(journal: Journal, frozen: list[Piece]) -> None:
    """They tell a mask's infinities from a NaN, which a row counts together."""
    by_device = defaultdict(list)
    for name, piece in frozen:
        local = local_floats(piece.local if isinstance(piece, Shard) else piece)
        if local is not None and local.numel() and local.element_size() > 1:
            by_device[local.device].append((name, torch.stack(local.detach().aminmax()).float()))
    for named in by_device.values():
        names, extremes = zip(*named, strict=True)
        journal.add_evidence("frozen", [names, torch.cat(extremes)])
