"""Put the reproducible norm into Megatron's clipping, or find out by trial whether a fork has one of its own."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit import patching
from accuracy_kit.capture import dtensors, exact_norm, launcher, norm_probe
from accuracy_kit.capture.adapters.base import parameters_of, without_collectives
from accuracy_kit.capture.adapters.megatron.storage import is_a, leaves_of, links_of
from accuracy_kit_kernels.sum_squares import root

_FLOAT_NORM = "get_grad_norm_fp32"
_GETTER = "get_grads_for_grad_norm"
_FORK_FUNCTION = "get_reproducible_grad_norm_bins"


class ExactNorm:
    """Megatron's own code chooses the gradients and the process groups, and only its sums are replaced."""

    def __init__(self, optimizer: Any, device: torch.device, wrap: Callable[..., None]) -> None:
        self._optimizer, self._device = optimizer, device
        self._sums: list[torch.Tensor] = []
        self.latest: float | None = None
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.") and _FLOAT_NORM in vars(module):
                wrap(module, _FLOAT_NORM, self._of_gradients)
        for link in links_of(self._optimizer):
            if is_a(link, "FullyShardedOptimizer"):
                wrap(link, "get_grad_norm", lambda _, link=link: self._of_shards(link))
        wrap(self._optimizer, "get_grad_norm", self._of_all)

    def _of_gradients(
        self, original: Callable[..., Any], gradients: Any, norm_type: float = 2, grad_stats_parallel_group: Any = None
    ) -> Any:
        if float(norm_type) != 2:
            return original(gradients, norm_type, grad_stats_parallel_group)
        gradients = [gradients] if isinstance(gradients, torch.Tensor) else list(gradients)
        group = grad_stats_parallel_group or dist.group.WORLD
        self._sums.append(exact_norm.sum_of_squares(gradients, group, self._device))
        self.latest = root(self._sums[-1]).item()
        return self.latest

    def _of_shards(self, link: Any) -> Any:
        """Version 2 of Megatron-FSDP sums over all ranks, so one replica of each shard must count."""
        gradients: list[Any] = [item.grad for item in parameters_of(link) if item.grad is not None]
        counted = [dtensors.local_of(gradient) for gradient in gradients if _is_first_replica(gradient)]
        return self._of_gradients(float, counted, 2, link.get_grad_stats_parallel_group())

    def _of_all(self, original: Callable[[], Any]) -> float:
        """A chain joins its links' norms in floats. Their exact sums are joined instead, and rounded once."""
        self._sums = []
        theirs = float(original())
        ours = root(torch.stack(self._sums).sum(0)).item() if self._sums else None
        if ours is None or (math.isfinite(ours) and not math.isclose(ours, theirs, rel_tol=1e-5)):
            launcher.refuse_norm(
                f"Megatron's {type(self._optimizer).__name__} takes its norm in a way of its own, so "
                'components.norm = "exact" cannot stand in for it. Unset that, and accuracy_mode.'
            )
        self.latest = ours
        return ours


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
        with without_collectives(), ExitStack() as undo:
            undo.enter_context(
                patching.wrapped(dist, "all_reduce", lambda _, own, *__, **___: own.copy_(all_reduce(own)))
            )
            for place, leaf in enumerate(leaves_of(optimizer)):
                own = () if place else tensors
                getter = _GETTER if hasattr(leaf, _GETTER) else "get_main_grads_for_grad_norm"
                undo.enter_context(patching.wrapped(leaf, getter, lambda *_, own=own, **__: list(own)))
            return torch.tensor(float(optimizer.get_grad_norm()), dtype=torch.float32)

    failure = norm_probe.failure_of(provider, device)
    return failure and f"it has {_FORK_FUNCTION}, but {failure}"
