"""Run Megatron-LM's pretrain_gpt.py with the fault that FAULT names, and without a GPU on the CPU."""

import os
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

sys.path.insert(0, os.getcwd())
ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "megatron"))
    import cuda_on_cpu  # noqa: F401

from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer  # noqa: E402
from megatron.core.optimizer import distrib_optimizer, fully_sharded_optimizer, optimizer  # noqa: E402
from megatron.training import initialize, training  # noqa: E402


def nothing(*_, **__):
    pass


def never_refreshed():
    optimizer.Float16OptimizerWithFloat16Params._copy_main_params_to_model_params = nothing
    distrib_optimizer.DistributedOptimizer._copy_main_params_to_model_params = nothing
    fully_sharded_optimizer.sync_model_weights_from_main_weights = nothing
    param_and_grad_buffer.ParamAndGradBuffer.copy_main_weights_to_model_weights = nothing


def clipping_off():
    optimizer.clip_grad_by_total_norm_fp32 = nothing


def wrong_parameter_norm():
    right = training.calc_params_l2_norm
    training.calc_params_l2_norm = lambda *args, **kwargs: right(*args, **kwargs) * 2**0.5


def one_bit():
    """Of one main weight, in the update of step 3."""
    update, steps = optimizer.Float16OptimizerWithFloat16Params._copy_main_params_to_model_params, []
    build, models = training.setup_model_and_optimizer, []

    def set_up(*args, **kwargs):
        parts = build(*args, **kwargs)
        models.extend(parts[0])
        return parts

    def nudge_and_update(leaf):
        steps.append(leaf)
        if len(steps) == 3:
            weight = next(item for name, item in models[0].named_parameters() if "layers.2.mlp.linear_fc2.w" in name)
            weight.main_param.data.view(torch.int32)[3, 5] ^= 1
        update(leaf)

    training.setup_model_and_optimizer = set_up
    optimizer.Float16OptimizerWithFloat16Params._copy_main_params_to_model_params = nudge_and_update


def start_on_the_cpu():
    """Megatron-LM asks more of a GPU than Megatron-Core does."""
    torch.distributed.init_process_group("gloo")
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=9, minor=0)
    training.initialize_megatron = partial(initialize.initialize_megatron, allow_no_cuda=True)
    training.report_memory = training.set_jit_fusion_options = initialize._compile_dependencies = nothing
    sys.argv += ["--distributed-backend", "gloo", "--use-cpu-initialization"]
    # Dropout would share the CPU's generator with the data loader, which only some ranks have and a resume makes anew.
    sys.argv += ["--hidden-dropout", "0"]


if not ON_GPU:
    start_on_the_cpu()
if fault := os.environ.get("FAULT"):
    globals()[fault]()
sys.argv[0] = "pretrain_gpt.py"
runpy.run_path("pretrain_gpt.py", run_name="__main__")
