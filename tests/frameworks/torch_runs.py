"""Train the example's model alone, under FSDP1 and in pipelines, also with faults, within one launch of the ranks."""

import contextlib
import copy
import gc
import importlib
import itertools
import json
import os
import runpy
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

import accuracy_kit
from accuracy_kit import Recorder, digest
from accuracy_kit.capture import dtensors, launcher
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.launch.protocol import PROFILE_VARIABLE
from program import ROOT

EXAMPLE = ROOT / "examples" / "sharded_or_staged.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
STEPS, MICRO_BATCHES, CLIP, CPU = 3, 4, example.CLIP, example.CPU


def model_with(tied=False, frozen=False, strided=False):
    model = example.Model()
    if tied:
        model.head.weight = model.embedding.weight
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not frozen or name.startswith("layers.3.down"))
    for layer in model.layers.values() if strided else ():
        layer.up.weight = nn.Parameter(layer.up.weight.detach().t().contiguous().t())
    return model


def nudge(tensor, index):
    """By one ULP, on rank 1."""
    if dist.get_rank() == 1:
        tensor.detach().view(-1).view(torch.int32)[index] += 1


@contextlib.contextmanager
def undone(parameters):
    """The gradients end as they were, as when a framework clips copies of them."""
    before = [(item.grad, item.grad.clone()) for item in parameters if item.grad is not None]
    yield
    for gradient, values in before:
        gradient.copy_(values)


def state_of(optimizers):
    held = (item for optimizer in optimizers for group in optimizer.param_groups for item in group["params"])
    return [digest(dtensors.local_or_itself(item)) for item in held]


def alone(out, ddp=False, micro_batches=1, **kind):
    """Clipped by the reproducible norm. Without `ddp`, all ranks do the same."""
    model = model_with(**kind)
    wrapped = nn.parallel.DistributedDataParallel(model) if ddp else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with Recorder(wrapped, optimizer, out):
        for step in range(1, STEPS + 1):
            tokens, targets = example.batch(step, dist.get_rank() * ddp)
            for part, wanted in zip(tokens.chunk(micro_batches), targets.chunk(micro_batches), strict=True):
                (example.loss_of(wrapped(part), wanted) / micro_batches).backward()
            gradients = [item.grad for item in model.parameters() if item.grad is not None]
            nn.utils.clip_grads_with_norm_(model.parameters(), CLIP, accuracy_kit.reproducible_norm(gradients))
            optimizer.step()
            optimizer.zero_grad()
    return state_of([optimizer]), {name: digest(item) for name, item in model.named_parameters()}


def fsdp1(out, fault=None, strategy="FULL_SHARD", orig=False, precision=None, extra=None, norm_type=2, **kind):
    """Return all that the training computed, and the digests of the weights as FSDP itself gathers them."""
    from torch.distributed import fsdp
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    plain = model_with(**kind)
    is_hybrid = "HYBRID" in strategy
    mesh = dist.init_device_mesh("cpu", (2, dist.get_world_size() // 2)) if is_hybrid else None
    if extra == "over tp":
        from torch.distributed.tensor import parallel

        both = dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
        parallel.parallelize_module(
            plain.head, both["tp"], parallel.ColwiseParallel(output_layouts=dist.tensor.Replicate())
        )
        mesh = both["dp"]
    model = fsdp.FullyShardedDataParallel(
        plain,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({example.Block}),
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        mixed_precision=precision and fsdp.MixedPrecision(precision),
        ignored_states=[plain.head.bias] if extra == "ignored" else None,
        forward_prefetch=extra == "prefetch",
        use_orig_params=orig,
        device_id=CPU,
        device_mesh=mesh,
    )
    if extra == "checkpointed":
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, example.Block))
    optimizer = (torch.optim.Adafactor if extra == "adafactor" else torch.optim.AdamW)(model.parameters(), 0.01)
    # The first scale overflows FP16, so that one step is skipped.
    scaler = ShardedGradScaler("cpu", 2.0**26, backoff_factor=2.0**-16, enabled=precision is torch.float16)
    results, parts = [], 2 if extra in ("accumulated", "no_sync") or fault == "zero_grad" else 1
    with Recorder(model, optimizer, out):
        for step in range(1, STEPS + 1):
            tokens, targets = (side.chunk(parts) for side in example.batch(step, dist.get_rank()))
            for index in range(parts):
                with model.no_sync() if extra == "no_sync" and not index else contextlib.nullcontext():
                    loss = example.loss_of(model(tokens[index]), targets[index])
                    if fault == "zero_grad":
                        optimizer.zero_grad()
                    scaler.scale(loss).backward()
                results.append(loss.item())
            if extra == "ignored":
                dist.all_reduce(plain.head.bias.grad)
            if fault != "scaled":
                scaler.unscale_(optimizer)
            if fault == "torch's clipping":
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            elif fault != "no clipping":
                with undone(model.parameters()) if fault == "unclipped" else contextlib.nullcontext():
                    results.append(model.clip_grad_norm_(CLIP, norm_type).item())
            if fault == "evaluated before the update":
                with torch.no_grad():
                    model(tokens[0])
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if fault == "ulp" and step == 2:
                nudge(plain.layers["1"].down.weight if orig else plain.layers["1"]._flat_param, -30)
    results = [str(results), state_of([optimizer])]
    with model.summon_full_params(model):
        named = [(name.replace("_checkpoint_wrapped_module.", ""), item) for name, item in model.named_parameters()]
        return results, {name: digest(item) for name, item in named if extra != "over tp"}


def stage_modules(whole, cut, indices, count):
    if cut == "pruned":
        return [example.pruned(copy.deepcopy(whole), index, count) for index in indices]
    layers, each = list(whole.layers.values()), example.LAYERS // count
    parts = [layers[index * each : (index + 1) * each] for index in range(count)]
    parts[0], parts[-1] = [whole.embedding, *parts[0]], [*parts[-1], whole.head]
    if cut == "numbered":
        return [nn.Sequential(nn.Sequential(*copy.deepcopy(parts[index]))) for index in indices]
    return [nn.Sequential(*parts[index]) for index in indices]


def drop_first_micro_batch(stage):
    """From the gradients, once the second has come as far as the weights."""
    backward, calls = stage.backward_maybe_with_nosync, itertools.count()

    def forgetful(kind, *args, **kwargs):
        if kind != "input" and next(calls) % MICRO_BATCHES == 1:
            stage.submod.zero_grad()
        return backward(kind, *args, **kwargs)

    stage.backward_maybe_with_nosync = forgetful


def pipeline(out, fault=None, schedule="1F1B", cut="pruned", data=None, extra=None, **kind):
    """`data` is how each stage is spread over two ranks."""
    from torch.distributed import pipelining
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    rank, group, whole = mesh["pp"].get_local_rank(), mesh["pp"].get_group(), model_with(**kind)
    kind_of_schedule = pipelining.schedules.get_schedule_class(schedule)
    is_single = schedule in ("1F1B", "GPipe")
    indices = [rank] if is_single else [rank, 3 - rank if "V" in schedule else 2 + rank]
    count = 2 * len(indices)
    if cut == "traced":
        split = {"layers.2": pipelining.SplitPoint.BEGINNING}
        pipe = pipelining.pipeline(whole, (example.batch(0)[0].chunk(MICRO_BATCHES)[0],), split_spec=split)
        stages = [pipe.build_stage(rank, CPU, group)]
        parts = [stages[0].submod]
    else:
        parts = stage_modules(whole, cut, indices, count)
        if data == "fsdp2":
            parts = [fully_shard(part, mesh=mesh["dp"]) for part in parts]
        elif data == "ddp":
            parts = [nn.parallel.DistributedDataParallel(part, process_group=mesh["dp"].get_group()) for part in parts]
        stages = [
            pipelining.PipelineStage(part, index, count, CPU, group=group)
            for part, index in zip(parts, indices, strict=True)
        ]
    steps = kind_of_schedule(stages[0] if is_single else stages, MICRO_BATCHES, loss_fn=example.loss_of)
    rate = 0.01 * (1 + rank * (extra == "own rates"))
    optimizers = [torch.optim.AdamW(part.parameters(), rate) for part in ([whole] if cut == "parts" else parts)]
    held = [item for part in parts for item in part.parameters()]
    if fault == "dropped":
        for stage in stages:
            drop_first_micro_batch(stage)
    results = []
    with Recorder(whole if cut == "parts" else parts, optimizers, out):
        for step in range(1, STEPS + 1):
            tokens, targets = example.batch(step, mesh["dp"].get_local_rank())
            arguments, options = [tokens] * (0 in indices), {"target": targets} if count - 1 in indices else {}
            steps.step(*arguments, **options, losses=(losses := []))
            results += [loss.item() for loss in losses]
            counted = held
            if kind.get("tied"):
                if fault != "untied":
                    dist.all_reduce(whole.embedding.weight.grad, group=group)
                counted = [item for item in held if rank == 0 or item is not whole.embedding.weight]
            norm = nn.utils.get_total_norm([item.grad for item in counted])
            squares = (norm.full_tensor() if dtensors.is_dtensor(norm) else norm) ** 2
            if fault != "norm of one stage":
                dist.all_reduce(squares, group=group)
            if fault != "no clipping":
                with undone(held) if fault == "unclipped" else contextlib.nullcontext():
                    nn.utils.clip_grads_with_norm_(held, CLIP, squares.sqrt())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if fault == "ulp" and step == 2 and rank:
                nudge(parts[0].layers["2"].down.weight, -1)
            if extra == "evaluated":
                steps.eval(*arguments, **options)
    return [results, state_of(optimizers)], {}


@contextlib.contextmanager
def profile(settings):
    """As the launcher passes it on."""
    os.environ[PROFILE_VARIABLE] = json.dumps(settings)
    launcher.profile.cache_clear()
    try:
        yield
    finally:
        del os.environ[PROFILE_VARIABLE]
        launcher.profile.cache_clear()


def train_all(folder, correct, special):
    """A correct training runs twice recorded and once not. Return what each run computed, or why it was refused."""
    warnings.simplefilter("ignore")
    importlib.import_module("torch.distributed.pipelining")
    importlib.import_module("torch._dynamo")
    gc.freeze()  # each recording searches the live objects, and the libraries' are most of them
    results = {}
    for name, (train, options) in correct.items():
        results[name] = [train(out, **options) for out in (folder / name, folder / f"{name} again", None)]
    for name, (train, options) in special.items():
        options = dict(options)
        with profile(options.pop("profile", {})):
            try:
                results[name] = train(folder / name, **options)
            except AccuracyKitError as error:
                results[name] = str(error)
    return results
