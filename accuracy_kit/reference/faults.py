"""Wrong components, swapped in from outside. The correct code has no branch for any of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from accuracy_kit.parallel.collectives import Group
from accuracy_kit.parallel.combine import Payload, Reduction
from accuracy_kit.parallel.grid import expert_grid
from accuracy_kit.parallel.norm import Held, Norm, NormProvider
from accuracy_kit.profile.settings import Profile
from accuracy_kit.reference.components import Components


def inject(fault: str, right: Components, profile: Profile) -> Components:
    return _FAULTS[fault](right, profile)


def _stale_weights(right: Components, profile: Profile) -> Components:
    return replace(right, refresh=lambda groups: None)


def _unordered_refresh(right: Components, profile: Profile) -> Components:
    return replace(right, refresh=lambda groups: right.refresh(groups[::-1] if dist.get_rank() % 2 else groups))


def _miscounting(right: Components, axes: Callable[[frozenset[str]], frozenset[str]]) -> Components:
    def model_norm(held: Iterable[Held], everyone: Group, device: torch.device, provider: NormProvider) -> Norm:
        wrong = [piece._replace(replicated_over=axes(piece.replicated_over)) for piece in held]
        return right.model_norm(wrong, everyone, device, provider)

    return replace(right, model_norm=model_norm)


def _norm_counts_replicas(right: Components, profile: Profile) -> Components:
    return _miscounting(right, lambda axes: axes - {"gtp"})


def _norm_drops_shards(right: Components, profile: Profile) -> Components:
    """The filter for TP's duplicates drops GTP's shards too."""
    return _miscounting(right, lambda axes: axes | {"gtp"} if "tp" in axes else axes)


def _norm_skips_expert_gtp(right: Components, profile: Profile) -> Components:
    layout = profile.parallel

    def model_norm(held: Iterable[Held], everyone: Group, device: torch.device, provider: NormProvider) -> Norm:
        mine = expert_grid(layout).coordinates(dist.get_rank())["gtp"]
        held = list(held)
        dense = [piece for piece in held if "node" not in piece.coordinates]
        by_peer = [
            right.model_norm(held if peer == mine else dense, everyone, device, provider) for peer in range(layout.egtp)
        ]
        return by_peer[mine]

    return replace(right, model_norm=model_norm)


def _combine_row_by_node(right: Components, profile: Profile) -> Components:
    """Top-k weights are selected by node, and not by rank."""

    def reducer(
        rows: torch.Tensor, weights: torch.Tensor | None, reduction: Reduction, biases: Sequence[torch.Tensor]
    ) -> Payload:
        nodes = reduction.nodes
        slots = torch.arange(nodes.shape[1], device=nodes.device)
        masters = ((nodes[:, :, None] == nodes[:, None, :]) * slots).amax(2)
        return right.combine(rows, weights, reduction._replace(holders=reduction.holders.gather(1, masters)), biases)

    return replace(right, combine=reducer)


def _clip_disabled(right: Components, profile: Profile) -> Components:
    return replace(
        right,
        optimizer=lambda weights, options: right.optimizer(weights, options.model_copy(update={"clip_grad": 0.0})),
    )


_FAULTS = {
    "stale-weights": _stale_weights,
    "unordered-refresh": _unordered_refresh,
    "norm-counts-replicas": _norm_counts_replicas,
    "norm-drops-shards": _norm_drops_shards,
    "norm-skips-expert-gtp": _norm_skips_expert_gtp,
    "combine-row-by-node": _combine_row_by_node,
    "clip-disabled": _clip_disabled,
}
