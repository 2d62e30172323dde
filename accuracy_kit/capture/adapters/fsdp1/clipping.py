"""Follow `FullyShardedDataParallel.clip_grad_norm_`, or put the reproducible norm in its place."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from accuracy_kit.capture import exact_norm, launcher, patches
from accuracy_kit.capture.adapters.base import Events
from accuracy_kit_kernels.dispatch import unintercepted
from accuracy_kit_kernels.sum_squares import root


def clip(
    events: Events, original: Callable[..., torch.Tensor], model: Any, max_norm: float, norm_type: float = 2.0
) -> torch.Tensor:
    # FSDP refuses a unit that is not the root, and hands a model without shards to torch's own function.
    if not model.check_is_root() or not any(handle.uses_sharded_strategy for handle in model._all_handles):
        return original(model, max_norm, norm_type)
    threshold, is_2_norm, parameters = float(max_norm), float(norm_type) == 2, list(model.parameters())
    if launcher.wants_exact_norm() and is_2_norm:
        norm = exact_norm.substitute.offer(_exact_norm_of(model, parameters))
        torch.nn.utils.clip_grads_with_norm_(parameters, threshold, norm)
        return norm
    if launcher.demands_reproducible_norm() and threshold < math.inf:
        remedy = 'Set components.norm = "exact"' if is_2_norm else "Pass norm_type=2"
        launcher.refuse_norm(
            f"FSDP's clip_grad_norm_ clips to {threshold:g} with a float norm, and the profile demands a "
            f"reproducible one. {remedy}, or unset accuracy_mode and components.norm."
        )
    # One call takes the norm and scales the gradients, so they are shown before it and the norm after it.
    events.on_clip(parameters, math.inf, None, is_reproducible=False)
    with patches.clipping():
        norm = original(model, max_norm, norm_type)
    alike = _as_on_all_ranks(norm, model, parameters)
    if is_2_norm:
        events.on_clip(parameters, threshold, alike, is_reproducible=False)
    else:
        events.norm(alike, threshold, is_reproducible=False)
    return norm


def _as_on_all_ranks(norm: torch.Tensor, model: Any, parameters: list[torch.Tensor]) -> torch.Tensor:
    """FSDP rounds the norm to the dtype of a rank's gradients, unless the rank has none."""
    if all(parameter.grad is None for parameter in parameters):
        dtypes = [
            handle._fwd_bwd_param_dtype if handle._keep_low_precision_grads else handle.flat_param.dtype
            for handle in model._all_handles
            if handle.flat_param.requires_grad
        ]
        norm = norm.to(functools.reduce(torch.promote_types, dtypes)) if dtypes else norm
    return norm.float()


def _exact_norm_of(model: Any, parameters: list[torch.Tensor]) -> torch.Tensor:
    """Over the gradients and the process group that FSDP itself counts."""
    flats = [handle.flat_param for handle in model._all_handles if handle.uses_sharded_strategy]
    sharded = {id(item) for flat in flats for item in flat._params or [flat]}
    parts, wholes = list[torch.Tensor](), list[torch.Tensor]()
    for parameter in parameters:
        if parameter.grad is not None:
            (parts if id(parameter) in sharded else wholes).append(parameter.grad)
    device = model.compute_device
    total = exact_norm.sum_of_squares(parts, model.process_group, device).to(device)
    return unintercepted(root)(total + exact_norm.sum_of_squares(wholes, None, device).to(device))
