"""Run `torchtitan.train` of torchtitan 0.3 without a GPU. It takes that entry point's arguments."""

import runpy
from types import SimpleNamespace

import torch
import torchtitan.tools.utils as utils
from torch.distributed.fsdp import FSDPModule


class Cpu:
    """What torchtitan asks of `torch.cuda`. Calls that only have an effect do nothing."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: None

    def get_device_name(self, device):
        return "cpu"

    def current_device(self):
        return 0

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=1 << 34)

    def memory_stats(self, device):
        return {}


def divide_by_hand(module, factor, original=FSDPModule.set_gradient_divide_factor):
    """gloo has no sum that multiplies first."""
    original(module, factor)
    module.set_force_sum_reduction_for_comms(True)


def main():
    # torchtitan's modules copy these as they are imported.
    utils.device_type, utils.device_module, utils.get_local_device = "cpu", Cpu(), lambda: torch.device("cpu")
    from torchtitan.distributed import utils as distributed
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention

    distributed.set_pg_timeouts = lambda *args, **kwargs: None
    # Flex attention has no backward pass on the CPU.
    llama3.get_attention_config = lambda backend: ScaledDotProductAttention.Config()
    FSDPModule.set_gradient_divide_factor = divide_by_hand
    runpy.run_module("torchtitan.train", run_name="__main__")


if __name__ == "__main__":
    main()
