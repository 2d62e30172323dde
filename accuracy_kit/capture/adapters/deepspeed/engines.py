"""Find the engines of a training, and say which of DeepSpeed's features the adapter cannot follow."""

import gc
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from accuracy_kit.capture.adapters.base import Training

ENGINE_MODULE = "deepspeed.runtime.engine"


def engine_class() -> Any:
    """None if the script has not imported DeepSpeed."""
    return getattr(sys.modules.get(ENGINE_MODULE), "DeepSpeedEngine", None)


def is_initializing() -> bool:
    """Some of DeepSpeed's optimizers take an empty step as they are made, which is no part of the training."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe())) if engine_class() else ()
    return any(
        frame.f_code.co_name == "initialize" and frame.f_globals.get("__name__") == "deepspeed" for frame in frames
    )


def engines_of(training: Training) -> list[Any]:
    """Those that step one of the training's optimizers. An engine that only runs a reference model is none."""
    base = engine_class()
    if base is None:
        return []
    if training.models is None:
        found = _live(base) and _live(base, after_collecting=True)  # an earlier training's must not be taken
    else:
        found = [model for model in training.models.values() if isinstance(model, base)] or _live(base)
    given = {id(layer) for optimizer in training.optimizers for layer in layers_of(optimizer)}
    stepping = [engine for engine in found if not given.isdisjoint(map(id, optimizers_of(engine)))]
    return sorted(stepping, key=lambda engine: _place_in(training, engine))


def _live(base: type, after_collecting: bool = False) -> list[Any]:
    if after_collecting:
        gc.collect()
    return [item for item in gc.get_objects() if issubclass(type(item), base)]


def _place_in(training: Training, engine: Any) -> int:
    own = set(map(id, optimizers_of(engine)))
    return next(place for place, item in enumerate(training.optimizers) if own & set(map(id, layers_of(item))))


def model_in(module: Any) -> Any:
    return module.module if isinstance(module, engine_class()) else module


def layers_of(optimizer: Any) -> list[Any]:
    """Accelerate's wrapper holds DeepSpeed's optimizer, which holds torch's."""
    return [] if optimizer is None else [optimizer, *layers_of(vars(optimizer).get("optimizer"))]


def optimizers_of(engine: Any) -> list[Any]:
    """With ZeRO, torch's Adagrad is made anew, and the one that was given stays behind."""
    return [*layers_of(vars(engine).get("optimizer")), *layers_of(vars(engine).get("basic_optimizer"))]


def torch_optimizer_of(engine: Any) -> Any:
    return layers_of(engine.optimizer)[-1]


def other_optimizers(training: Training, engines: Sequence[Any]) -> list[Any]:
    """Those that none of the engines steps."""
    own = {id(optimizer) for engine in engines for optimizer in optimizers_of(engine)}
    return [optimizer for optimizer in training.optimizers if own.isdisjoint(map(id, layers_of(optimizer)))]


def unknown_features(engine: Any) -> Iterator[str]:
    """Each moves weights or gradients to other places than `storage` looks in, or changes what they mean."""
    optimizer, inner = engine.optimizer, torch_optimizer_of(engine)
    classes = {base.__name__ for base in type(engine).__mro__}
    offloads = [engine.zero_offload_optimizer(), engine.zero_offload_param()]
    features = {
        "a PipelineEngine": "PipelineEngine" in classes,
        "a hybrid engine": "DeepSpeedHybridEngine" in classes,
        "mixture-of-experts layers": engine.has_moe_layers,
        "tensor parallelism": _asked(engine, "autotp_size", 0) > 1 or engine.mp_world_size > 1,
        "sequence parallelism": engine.sequence_parallel_size > 1,
        "data parallelism over only some of the ranks": engine.dp_world_size != dist.get_world_size(),
        "offloading to NVMe": any(offload and offload.device == "nvme" for offload in offloads),
        "partial offloading": bool(offloads[0]) and _asked(engine, "zero_partial_offload", 1) != 1,
        "ZeRO++": _asked(engine, "zero_hpz_partition_size", 1) > 1
        or any(_asked(engine, f"zero_quantized_{part}") for part in ("weights", "nontrainable_weights", "gradients")),
        "DeepCompile": _asked(engine, "is_deepcompile_enabled"),
        "torch_autocast in FP16": vars(engine).get("torch_autocast_z0_gradscaler")
        or vars(optimizer).get("torch_autocast_gradscaler"),
        "a legacy fused step": vars(optimizer).get("fused_adam_legacy") or vars(optimizer).get("fused_lamb_legacy"),
        # Under ZeRO, Muon's update takes the place of the gradient.
        f"the optimizer {type(inner).__name__}": "MuonWithAuxAdam" in type(inner).__name__
        or not isinstance(inner, Optimizer),
    }
    return (feature for feature, is_used in features.items() if is_used)


def _asked(engine: Any, setting: str, default: Any = False) -> Any:
    """A release without the setting does not have the feature."""
    return getattr(engine, setting)() if hasattr(type(engine), setting) else default
