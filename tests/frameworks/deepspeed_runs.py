"""Train the example on real DeepSpeed, in many set-ups and with faults, within one launch of the ranks."""

import gc
import importlib
import json
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

from accuracy_kit import Recorder, digest
from accuracy_kit.capture import launcher
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.launch.protocol import PROFILE_VARIABLE
from program import ROOT

STEPS = 3
NUDGED = "blocks.1.down.weight"
EXACT = {"accuracy_mode": True, "components": {"norm": "exact"}}


class Case(NamedTuple):
    stage: int
    dtype: str = "float32"
    settings: dict[str, Any] = {}  # noqa: RUF012 - it is only read
    """Laid over the example's, section by section."""
    build: Callable | None = None
    """It changes the model, and may return the optimizer's groups or an optimizer."""
    fault: Callable | None = None
    """It is given the engine, and a monkeypatch that lasts for the case."""
    between: Callable | None = None
    """It is given the engine and the step, between the backward pass and the update."""
    profile: dict[str, Any] = {}  # noqa: RUF012
    options: dict[str, Any] = {}  # noqa: RUF012
    """The Recorder's."""


def example():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["LOCAL_RANK"] = os.environ["RANK"] = str(dist.get_rank())
    os.environ["WORLD_SIZE"] = str(dist.get_world_size())
    sys.path.insert(0, str(ROOT / "examples"))
    warnings.simplefilter("ignore")
    script = importlib.import_module("deepspeed_zero")
    script.connect()
    return script


def two_groups(model):
    parameters = list(model.parameters())
    return [
        {"params": [item for item in parameters if item.ndim > 1]},
        {"params": [item for item in parameters if item.ndim == 1], "lr": 0.02, "weight_decay": 0.0},
    ]


def tied_and_frozen(model):
    model.head.weight = model.embedding.weight
    model.blocks[0].up.requires_grad_(False)
    return two_groups(model)


def with_an_unused_layer(model):
    model.spare = nn.Linear(3, 5)


def momentum(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def cpu_adam(model):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(two_groups(model), 0.01)


def fused_adam(model):
    from deepspeed.ops.adam import FusedAdam

    return FusedAdam(two_groups(model), 0.01)


def clipping_off(engine, patch):
    if engine.zero_optimization():
        patch.setattr(engine.optimizer, "unscale_and_clip_grads", lambda *_: None)
    else:
        patch.setattr(engine, "clip_fp32_gradients", lambda: None)


def never_gathered(engine, patch):
    patch.setattr("deepspeed.runtime.zero.stage_1_and_2.all_gather_dp_groups", lambda **_: None)


def never_refreshed(engine, patch):
    patch.setattr(engine.optimizer, "_reassign_or_swap_out_partitioned_parameters", lambda _: None)


def norm_summed_twice(engine, patch):
    norm = engine.optimizer.scaled_global_norm
    patch.setattr(engine.optimizer, "scaled_global_norm", lambda: norm() * 2**0.5)


def accumulation_overwrites(engine, patch):
    """Each micro-batch takes the place of those before it."""
    partition = engine.optimizer.partition_grads

    def as_the_first(*arguments):
        engine.optimizer._offload_boundary_param_ids.clear()
        return partition(*arguments)

    patch.setattr(engine.optimizer, "partition_grads", as_the_first)


def one_ulp_on_rank_1(engine, patch):
    step = engine.step

    def nudging():
        step()
        if engine.global_steps == 2 and dist.get_rank() == 1:
            weight = engine.module.get_parameter(NUDGED)
            held = getattr(weight, "ds_tensor", weight).detach()
            held.view(-1).view(torch.int32)[-1] += 1

    patch.setattr(engine, "step", nudging)


def overflow_in_step_2(engine, patch):
    weight = engine.module.head.weight
    weight.register_hook(lambda gradient: gradient * torch.inf if engine.global_steps == 1 else gradient)


def another_optimizer_class(engine, patch):
    engine.optimizer.__class__ = type("ForkedOptimizer", (type(engine.optimizer),), {})


def unknown_with_one_ulp(engine, patch):
    another_optimizer_class(engine, patch)
    one_ulp_on_rank_1(engine, patch)


def clip_by_hand(engine, step):
    nn.utils.clip_grad_norm_(engine.parameters(), 0.2)


def step_another_optimizer(engine, step):
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()


def moving_average(engine, patch):
    """Of this rank's partitions, as a script keeps one under ZeRO 3."""
    step, averages = engine.step, {}

    def averaging():
        step()
        for name, weight in engine.module.named_parameters():
            averages[name] = (averages.get(name, weight.ds_tensor * 0.99) + weight.ds_tensor) / 2

    patch.setattr(engine, "step", averaging)


def _whole(engine):
    """The digests of the weights and moments, as DeepSpeed's own collectives gather them."""
    from deepspeed import utils, zero

    found = {}
    if engine.zero_optimization_stage() in (1, 2):  # it links the moments when only the first group has any
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    for name, parameter in engine.module.named_parameters():
        with zero.GatheredParameters([parameter]):
            found["compute", name] = found["weight", name] = digest(parameter)
        if engine.zero_optimization() and parameter.requires_grad:
            found["weight", name] = digest(utils.safe_get_full_fp32_param(parameter))
            for key in {"exp_avg", "momentum_buffer"} & {*next(iter(engine.optimizer.state.values()))}:
                found["optimizer", f"{name}.{key}"] = digest(utils.safe_get_full_optimizer_state(parameter, key))
    if not engine.zero_optimization():
        names = {parameter: name for name, parameter in engine.module.named_parameters()}
        found |= {("weight", names[parameter]): digest(main) for parameter, main in _main_copies(engine.optimizer)}
    return found


def _main_copies(optimizer):
    """Without ZeRO, each weight in half precision with its FP32 copy, which may be a piece of a flat one."""
    for index, group in enumerate(getattr(optimizer, "fp16_groups", [])):
        if hasattr(optimizer, "fp32_groups_flat"):
            mains = optimizer.fp32_groups_flat[index].split([parameter.numel() for parameter in group])
        else:
            mains = optimizer.fp32_groups[index]
        yield from ((parameter, main.view(parameter.shape)) for parameter, main in zip(group, mains, strict=True))


def _gradients(engine):
    from deepspeed import utils

    trained = ((name, item) for name, item in engine.module.named_parameters() if item.requires_grad)
    return {name: grad.clone() for name, item in trained if (grad := utils.safe_get_full_grad(item)) is not None}


def _count_of_collectives():
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def _engine(script, case):
    torch.manual_seed(0)
    model = script.Model()
    built = case.build and case.build(model)
    settings = script.settings_for(case.stage, case.dtype)
    for key, value in case.settings.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    given = {"model_parameters": built or model.parameters()}
    if isinstance(built, torch.optim.Optimizer):
        given = {"optimizer": built}
        settings["zero_allow_untested_optimizer"] = True
        del settings["optimizer"]
    return script.deepspeed.initialize(model=model, config=settings, **given)[0]


def train(script, case, out=None, save=None):
    """Return all that the training computed. Without `out`, also the last gradients, which takes collectives."""
    engine, result = _engine(script, case), {"losses": [], "norms": []}
    count = engine.gradient_accumulation_steps()
    with pytest.MonkeyPatch.context() as patch:
        if case.fault:
            case.fault(engine, patch)
        patch.setenv(PROFILE_VARIABLE, json.dumps(case.profile))
        launcher.profile.cache_clear()
        start = _count_of_collectives()
        with Recorder(engine, engine.optimizer, out, **case.options):
            for micro_step in range(1, STEPS * count + 1):
                loss = script.loss_of(engine, micro_step, dist.get_rank())
                result["losses"].append(engine.backward(loss).item())
                if case.between:
                    case.between(engine, micro_step)
                if not out and micro_step == STEPS * count:
                    before = _count_of_collectives()
                    result["gradients"] = _gradients(engine)
                    start += _count_of_collectives() - before
                engine.step()
                if not micro_step % count:
                    result["norms"].append(float(engine.get_global_grad_norm() or 0))
    result["collectives"] = _count_of_collectives() - start
    if save:
        engine.save_checkpoint(save, client_state={"cursor": 7})
    result["state"] = _whole(engine)
    engine.destroy()
    return result


def consolidated(root):
    """The digests of what DeepSpeed's own converter makes of a checkpoint."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return {name: digest(tensor) for name, tensor in get_fp32_state_dict_from_zero_checkpoint(str(root)).items()}


def train_alone(script, out):
    """The same model with no DeepSpeed."""
    torch.manual_seed(0)
    model = script.Model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with Recorder(model, optimizer, out):
        script.loss_of(model, 1, dist.get_rank()).backward()
        optimizer.step()


def train_all(folder, correct, special, repeated=()):
    """Each correct case runs recorded and unrecorded."""
    script, results = example(), {}
    gc.freeze()  # the recorder searches all objects, and most are of the imports
    train_alone(script, folder / "alone")
    for name, case in correct.items():
        recorded = train(script, case, folder / name, folder / f"{name} saved")
        results[name] = (recorded, train(script, case, save=folder / f"{name} saved again"))
        if name in repeated and case.stage:
            recorded["converted"] = consolidated(folder / f"{name} saved")
        if name in repeated:
            train(script, case, folder / f"{name} again")
    for name, case in special.items():
        try:
            train(script, case, folder / name)
        except AccuracyKitError as error:
            (folder / f"{name} refusal").write_text(str(error))
    return results
