"""Put the reproducible norm into Megatron's clipping, or find out by trial whether a fork has one of its own."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit.capture import dtensors, exact_norm, norm_probe, patches
from accuracy_kit.capture.adapters.base import parameters_of, without_collectives
from accuracy_kit.capture.adapters.megatron.storage import is_a, leaves_of
from accuracy_kit_kernels.sum_squares import root

_FORK_FUNCTION = "get_reproducible_grad_norm_bins"


def exact_norm_of(optimizer: Any, device: torch.device) -> float:
    """Over the gradients and process groups that Megatron itself counts. The sum is rounded once, at its end."""
    sums = [
        exact_norm.sum_of_squares(
            _counted_gradients(leaf), leaf.get_grad_stats_parallel_group() or dist.group.WORLD, device
        )
        for leaf in _links_of(optimizer)
    ]
    return root(torch.stack(sums).sum(0)).item()


def _links_of(optimizer: Any) -> list[Any]:
    """A stub has no gradients, but joins the other ranks' collective."""
    links = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if links is None else [leaf for link in links for leaf in _links_of(link)]


def _getter_of(leaf: Any) -> str:
    return "get_grads_for_grad_norm" if hasattr(leaf, "get_grads_for_grad_norm") else "get_main_grads_for_grad_norm"


def _counted_gradients(leaf: Any) -> list[torch.Tensor]:
    if not is_a(leaf, "FullyShardedOptimizer"):
        return getattr(leaf, _getter_of(leaf))()
    # Version 2 of Megatron-FSDP sums over all ranks, so one replica of each shard must count.
    gradients: list[Any] = [item.grad for item in parameters_of(leaf) if item.grad is not None]
    return [dtensors.local_of(gradient) for gradient in gradients if _is_first_replica(gradient)]


def _is_first_replica(tensor: Any) -> bool:
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(index for placement, index in places if placement.is_replicate())


def has_one_norm(optimizer: Any) -> bool:
    """Multi-token prediction and the sparse-attention indexer can be clipped by norms of their own."""
    is_apart = any(getattr(parameter, "grad_norm_group", None) for parameter in parameters_of(optimizer))
    return not is_apart and getattr(optimizer.config, "dsa_indexer_clip_grad", None) is None


def why_not_reproducible(optimizer: Any, device: torch.device) -> str | None:
    """A fork's function proves nothing by its name, and may be switched off. So the optimizer's own norm is tried."""
    if not hasattr(sys.modules.get("megatron.core.optimizer.clip_grads"), _FORK_FUNCTION):
        return "it is a float norm"

    def provider(tensors: Sequence[torch.Tensor], all_reduce: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        first, *others = leaves_of(optimizer)
        with without_collectives(), ExitStack() as undo:
            undo.enter_context(
                patches.wrapped(dist, "all_reduce", lambda _, own, *__, **___: own.copy_(all_reduce(own)))
            )
            undo.enter_context(patches.wrapped(first, _getter_of(first), lambda *_, **__: list(tensors)))
            for leaf in others:
                undo.enter_context(patches.wrapped(leaf, _getter_of(leaf), lambda *_, **__: []))
            return torch.tensor(float(optimizer.get_grad_norm()), dtype=torch.float32)

    failure = norm_probe.failure_of(provider, device)
    return failure and f"it has {_FORK_FUNCTION}, but {failure}"
