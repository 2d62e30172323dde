"""Take a tensor to where a process group's back end can read it."""

import torch
import torch.distributed as dist


def carrying_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Return `device` if the group has a back end for it, and otherwise one that it has a back end for.

    The back end's name does not tell: "nccl", "cuda:nccl" and, on a host with GPUs, "undefined" all lack the CPU.
    """
    kinds = [served.type for served in group._device_types]
    if not kinds or device.type in kinds:
        return device
    return torch.device("cpu") if "cpu" in kinds else group.bound_device_id or torch.device(kinds[0])


def sum_over(integers: torch.Tensor, *groups: dist.ProcessGroup) -> torch.Tensor:
    """Return the sum on the tensor's own device, which is the CPU for offloaded ones. The tensor may be overwritten."""
    for group in groups:
        carried = integers.to(carrying_device(group, integers.device))
        dist.all_reduce(carried, group=group)
        integers = carried.to(integers.device)
    return integers
