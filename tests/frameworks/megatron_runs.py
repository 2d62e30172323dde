"""Train the example on real Megatron-Core, in several layouts and with faults, within one launch of the ranks."""

import contextlib
import dataclasses
import importlib
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist

from accuracy_kit import Recorder, digest
from accuracy_kit.capture import launcher
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit_kernels.sum_squares import root, sum_squares
from program import ROOT

STEPS = 3
LAYER_WISE = "--layer-wise"
OPTIMIZER = "megatron.core.optimizer.optimizer"


def example():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.path.insert(0, str(ROOT / "examples" / "megatron"))
    warnings.simplefilter("ignore")
    return importlib.import_module("train")


def leaves(optimizer):
    return getattr(optimizer, "chained_optimizers", [optimizer])


def never_refreshed(chunks, optimizer):
    for leaf in leaves(optimizer):
        leaf._copy_main_params_to_model_params = lambda: None


def never_gathered(chunks, optimizer):
    """Each rank refreshes its own slice, and keeps the old values of the others'."""
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Group

    nothing = {"start_param_sync": lambda *_, **__: None, "finish_param_sync": lambda *_, **__: None}
    return mock.patch.multiple(Group, **nothing)


def clipping_off(chunks, optimizer):
    return mock.patch(f"{OPTIMIZER}.clip_grad_by_total_norm_fp32")


def replicas_in_norm(chunks, optimizer):
    return mock.patch("megatron.core.tensor_parallel.param_is_not_tensor_parallel_duplicate", return_value=True)


def layer_norm_drifts(chunks, optimizer):
    weight = chunks[0].decoder.layers[0].input_layernorm.weight
    weight.register_hook(lambda gradient: gradient * (1 + dist.get_rank()))


def embeddings_not_reduced(chunks, optimizer):
    module = sys.modules["megatron.core.distributed.finalize_model_grads"]
    return mock.patch.object(module, "_allreduce_word_embedding_grads")


def one_ulp_on_rank_1(chunks, optimizer):
    if dist.get_rank() == 1:
        with torch.no_grad():
            chunks[0].decoder.layers[1].mlp.linear_fc1.weight.main_param.view(torch.int32)[-1, -1] += 1


def unknown_insides(chunks, optimizer):
    chunks[0].sharded_state_dict = dict


def outputs_freed(chunks, optimizer):
    """Megatron-LM always sets it, and then calls autograd's engine directly."""
    chunks[0].config.deallocate_pipeline_outputs = True


def recomputed(chunks, optimizer):
    outputs_freed(chunks, optimizer)
    vars(chunks[0].config).update(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)


def wrapped_moments(chunks, optimizer):
    """As Transformer Engine keeps them in FP8."""
    from torch.testing._internal.two_tensor import TwoTensor

    def wrap(inner, *_):
        for state in inner.state.values():
            state["wrapped"] = TwoTensor(state["exp_avg"].clone(), state["exp_avg_sq"].clone())

    for leaf in leaves(optimizer):
        leaf.optimizer.register_step_post_hook(wrap)


def layer_wise(settings, models):
    from megatron.core.optimizer import get_megatron_optimizer
    from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
    from megatron.core.process_groups_config import ProcessGroupCollection

    links = get_megatron_optimizer(dataclasses.replace(settings, bf16=False), models).chained_optimizers
    optimizer = LayerWiseDistributedOptimizer(list(links), settings, ProcessGroupCollection.use_mpu_process_groups())
    optimizer.allgather_params = optimizer.broadcast_params  # gloo cannot gather uneven sizes
    return optimizer


def norm_of_its_own(chunks, optimizer):
    theirs = optimizer.get_grad_norm
    optimizer.get_grad_norm = lambda: theirs() * 2
    return exact_norm(chunks, optimizer)


def profile(**settings):
    return mock.patch.object(launcher, "profile", return_value=settings)


def exact_norm(chunks, optimizer):
    return profile(accuracy_mode=True, components={"norm": "exact"})


def float_norm(chunks, optimizer):
    return profile(accuracy_mode=True)


@contextlib.contextmanager
def fork_in_name_only(chunks, optimizer):
    name = "megatron.core.optimizer.clip_grads.get_reproducible_grad_norm_bins"
    with profile(accuracy_mode=True), mock.patch(name, create=True):
        yield


@contextlib.contextmanager
def fork(chunks, optimizer):
    def from_bins(gradients, grad_stats_parallel_group=None, **_):
        bins = sum_squares(gradients)
        dist.all_reduce(bins, group=grad_stats_parallel_group)
        return root(bins).item()

    with fork_in_name_only(chunks, optimizer), mock.patch(f"{OPTIMIZER}.get_grad_norm_fp32", from_bins):
        yield


def unknown_in_accuracy_mode(chunks, optimizer):
    unknown_insides(chunks, optimizer)
    return profile(accuracy_mode=True)


def train(arguments, out, change=None, **options):
    """Return all that the training computed, to show that recording changes none of it."""
    script = example()
    settings = script.parse([word for word in arguments if word != LAYER_WISE])
    chunks = script.build_chunks(settings)
    builder = layer_wise if LAYER_WISE in arguments else script.get_megatron_optimizer
    with mock.patch.object(script, "get_megatron_optimizer", builder):
        models, optimizer = script.build_optimizer(chunks, settings)
    with (
        (change and change(chunks, optimizer)) or contextlib.nullcontext(),
        Recorder(models, optimizer, out, **options),
    ):
        results = [script.train_step(models, optimizer, step) for step in range(1, STEPS + 1)]
        for model in models if settings.overlap_param_gather else ():
            model.disable_forward_pre_hook()
        if settings.save and not settings.fsdp:
            script.save(chunks, settings.save)
    mains = [main for leaf in leaves(optimizer) for group in leaf.param_groups for main in group["params"]]
    results.append([digest(getattr(main, "_local_tensor", main)) for main in mains])
    script.parallel_state.destroy_model_parallel()
    return results


def save_initial_weights(folder):
    """Megatron's own resharding then gives every layout the same logical weights."""
    script = example()
    for name, arguments in (("dense", []), ("moe", ["--experts", "4"])):
        script.save(script.build_chunks(script.parse(arguments)), folder / f"{name} weights")
        script.parallel_state.destroy_model_parallel()


def train_all(folder, layouts, special):
    """Each layout runs recorded and unrecorded."""
    if dist.get_world_size() == 1:
        save_initial_weights(folder)

    def arguments(flags):
        return [*flags.split(), "--load", str(folder / f"{'moe' if '--experts' in flags else 'dense'} weights")]

    results = {}
    for name, flags in layouts.items():
        recorded = train([*arguments(flags), "--save", str(folder / f"{name} saved")], folder / name)
        results[name] = (recorded, train(arguments(flags), None))
    for name, (flags, change, *options) in special.items():
        try:
            train(arguments(flags), folder / name, change, **dict(options))
        except AccuracyKitError as error:
            (folder / f"{name} refusal").write_text(str(error))
            example().parallel_state.destroy_model_parallel()
    return results
