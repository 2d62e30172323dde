"""Find the engines of a training, and say which of DeepSpeed's features the adapter cannot follow."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from accuracy_kit.capture.adapters.base import Training
from accuracy_kit.capture.modules import live_instances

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
    given = [model for model in (training.models or {}).values() if isinstance(model, base)]
    found = given or live_instances(base, after_collecting=False)
    if found and training.models is None:
        found = live_instances(base)
    stepped = {engine: [_steps(engine, optimizer) for optimizer in training.optimizers] for engine in found}
    return sorted((engine for engine in found if any(stepped[engine])), key=lambda engine: stepped[engine].index(True))


def model_in(module: Any) -> Any:
    return module.module if isinstance(module, engine_class()) else module


def layers_of(optimizer: Any) -> list[Any]:
    """Accelerate's wrapper holds DeepSpeed's optimizer, which holds torch's."""
    return [] if optimizer is None else [optimizer, *layers_of(vars(optimizer).get("optimizer"))]


def _steps(engine: Any, optimizer: Any) -> bool:
    """With ZeRO, torch's Adagrad is made anew, and the one that was given stays behind."""
    own = {id(layer) for key in ("optimizer", "basic_optimizer") for layer in layers_of(vars(engine).get(key))}
    return not own.isdisjoint(map(id, layers_of(optimizer)))


def torch_optimizer_of(engine: Any) -> Any:
    return layers_of(engine.optimizer)[-1]


def other_optimizers(training: Training, engines: Sequence[Any]) -> list[Any]:
    """Those that none of the engines steps."""
    return [optimizer for optimizer in training.optimizers if not any(_steps(engine, optimizer) for engine in engines)]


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
