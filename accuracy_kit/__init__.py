"""Prove that a change left PyTorch training bit-for-bit the same."""

import importlib
from typing import TYPE_CHECKING, Any

from accuracy_kit.errors import AccuracyKitError

if TYPE_CHECKING:
    from accuracy_kit import portable
    from accuracy_kit.capture.adapters.base import Adapter, Shard, UnknownInsides, flat_shards
    from accuracy_kit.capture.bus import Listener
    from accuracy_kit.capture.exact_norm import reproducible_norm
    from accuracy_kit.capture.tensors import digest
    from accuracy_kit.checks import Check, Finding, Step
    from accuracy_kit.observing.recorder import Recorder
    from accuracy_kit.parallel.clipping import clip_grad_norm_
    from accuracy_kit.parity.watcher import tap
    from accuracy_kit.rollouts.handing import rollout

__version__ = "0.2.0"
__all__ = [
    "AccuracyKitError",
    "Adapter",
    "Check",
    "Finding",
    "Listener",
    "Recorder",
    "Shard",
    "Step",
    "UnknownInsides",
    "clip_grad_norm_",
    "digest",
    "flat_shards",
    "portable",
    "reproducible_norm",
    "rollout",
    "tap",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Adapter": "capture.adapters.base",
    "Shard": "capture.adapters.base",
    "UnknownInsides": "capture.adapters.base",
    "flat_shards": "capture.adapters.base",
    "Listener": "capture.bus",
    "Recorder": "observing.recorder",
    "clip_grad_norm_": "parallel.clipping",
    "digest": "capture.tensors",
    "reproducible_norm": "capture.exact_norm",
    "rollout": "rollouts.handing",
    "tap": "parity.watcher",
}


def __getattr__(name: str) -> Any:
    if name in ("Check", "Finding", "Step"):  # the command line loads other packages' checks too
        return getattr(importlib.import_module(f"{__name__}.checks"), name)
    if name != "portable" and name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Under `accuracy-kit run`, importing torch starts the recording, which must not find our modules half imported.
    importlib.import_module("torch")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return module if name == "portable" else getattr(module, name)
