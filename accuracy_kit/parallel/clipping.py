"""The reproducible norm and clipping, for users' own models."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from operator import attrgetter

import torch
import torch.distributed as dist

from accuracy_kit.capture import dtensors, patches
from accuracy_kit.errors import CapabilityError
from accuracy_kit.parallel import probe
from accuracy_kit.parallel.norm import clip_coefficient, clips, exact_norm
from accuracy_kit_kernels.dispatch import is_in_memory, unintercepted
from accuracy_kit_kernels.grid import narrow
from accuracy_kit_kernels.sum_squares import DTYPES, root, sum_squares

Groups = tuple[dist.ProcessGroup, ...]


def reproducible_norm(
    tensors: torch.Tensor | Iterable[torch.Tensor], *, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """The 2-norm as a 0-d FP32 tensor, with the same bits for any order, sharding or device.

    A plain tensor counts as whole, as under DDP. With DTensors, all ranks of their meshes must make
    the call. The ranks of `group` hold different tensors, as pipeline stages do, and get the norm of all.
    """
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    if wrong := set(map(attrgetter("dtype"), tensors)).difference(DTYPES):
        raise CapabilityError(
            f"the reproducible norm takes float32, bfloat16 and float16, not {wrong.pop()}. Cast the tensor."
        )
    forms = set(zip(map(type, tensors), map(attrgetter("layout", "device", "is_nested"), tensors), strict=True))
    if len(forms) == 1 and is_in_memory(tensors[0]) and tensors[0].layout == torch.strided:
        return _norm({((), tensors[0].device): tensors}, group)
    buckets: dict[tuple[Groups, torch.device], list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups: Groups = ()
        if dtensors.is_dtensor(tensor):
            if tensor.device_mesh.get_coordinate() is None:
                continue
            tensor = _without_partials(tensor)
            groups = dtensors.sharding_groups(tensor)
        local = _local(tensor)
        buckets[groups, local.device].append(local.coalesce().values() if local.is_sparse else local)
    return _norm(buckets or {((), torch.device("cpu")): []}, group)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    local = dtensors.local_of(tensor) if dtensors.is_dtensor(tensor) else dtensors.awaited(tensor)
    if not is_in_memory(local) or local.layout not in (torch.strided, torch.sparse_coo):
        raise CapabilityError(
            f"this {local.layout} {type(local).__name__} on {local.device} does not hold its elements in plain memory, "
            "so it has no reproducible norm. Pass dense or COO tensors, or DTensors of them."
        )
    return local


@unintercepted
def _norm(
    buckets: dict[tuple[Groups, torch.device], list[torch.Tensor]], group: dist.ProcessGroup | None
) -> torch.Tensor:
    total = None
    for (groups, _), local in buckets.items():
        partial = sum_squares(local)
        for sharding in groups:
            partial = _all_reduce(partial, sharding)
        total = partial if total is None else total + partial.to(total.device)
    assert total is not None
    return root(total if group is None else _all_reduce(total, group))


def _all_reduce(partial: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    # Offloaded gradients are on the CPU, which NCCL cannot read.
    carried = partial.cuda() if partial.is_cpu and dist.get_backend(group) == "nccl" else partial
    dist.all_reduce(carried, group=group)
    return carried.to(partial.device)


def _without_partials(tensor: "dtensors.DTensor") -> "dtensors.DTensor":
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    return tensor.redistribute(placements=[Replicate() if place.is_partial() else place for place in tensor.placements])


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """A drop-in for torch's function, on `reproducible_norm`. Returns the norm before clipping.

    A `max_norm` of 0 turns clipping off. `foreach` is accepted, and changes nothing.
    """
    if float(norm_type) != 2:
        raise CapabilityError(f"norm_type is {norm_type}, and only the 2-norm is reproducible. Pass norm_type=2.")
    if not max_norm >= 0:
        raise CapabilityError(f"max_norm is {max_norm}. Pass a positive threshold, or 0 to turn clipping off.")
    max_norm = float(max_norm) if clips(max_norm) else math.inf
    unique = {
        id(parameter): parameter for parameter in ([parameters] if isinstance(parameters, torch.Tensor) else parameters)
    }
    gradients = [parameter.grad for parameter in unique.values() if parameter.grad is not None]
    norm = reproducible_norm(gradients, group=group)
    if error_if_nonfinite and not math.isfinite(norm.item()):
        raise RuntimeError(
            f"the gradients' norm is non-finite ({norm.item()}), so they cannot be clipped. "
            "Pass error_if_nonfinite=False to scale them by it anyway."
        )
    if patches.is_heard():
        patches.tell("on_clip", list(unique.values()), max_norm, norm, _passes_probe())
    if max_norm < math.inf:
        _scale(list(map(_local, gradients)), clip_coefficient(norm, max_norm))
    return norm


@cache
@unintercepted
def _passes_probe() -> bool:
    """A record claims a reproducible norm only on evidence, even for our own."""
    with torch.device("cpu"):
        return probe.failure_of(exact_norm, torch.device("cpu")) is None


@unintercepted
def _scale(gradients: list[torch.Tensor], coefficient: torch.Tensor) -> None:
    wide = defaultdict(list)
    for gradient in gradients:
        values = gradient._values() if gradient.is_sparse else gradient
        if values.dtype == torch.float32:
            wide[values.device].append(values)
        else:
            # In place, CUDA would first round the coefficient to the gradient's dtype.
            values.copy_(narrow(values.float() * coefficient.to(values.device), values.dtype))
    for device, tensors in wide.items():
        torch._foreach_mul_(tensors, coefficient.to(device))
