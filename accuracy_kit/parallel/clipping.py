"""Clipping by the reproducible norm, for users' own models."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist

from accuracy_kit.capture import patches
from accuracy_kit.capture.exact_norm import local_values, own_failure, reproducible_norm, require_finite
from accuracy_kit.errors import CapabilityError
from accuracy_kit.parallel.norm import clip_coefficient, clips
from accuracy_kit_kernels.dispatch import unintercepted
from accuracy_kit_kernels.grid import narrow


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
    if error_if_nonfinite:
        require_finite(norm)
    coefficient = clip_coefficient(norm, max_norm)
    if patches.is_heard():
        patches.tell("on_clip", list(unique.values()), max_norm, norm, own_failure() is None, coefficient)
    if max_norm < math.inf:
        _scale(list(map(local_values, gradients)), coefficient)
    return norm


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
