"""Wrong components, swapped in from outside. The correct code has no branch for any of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from accuracy_kit.parallel.combine import Payload, Reducer, Reduction
from accuracy_kit.parallel.grid import expert_grid
from accuracy_kit.parallel.norm import Held, Norm, model_norm
from accuracy_kit.profile.settings import Parallel, Profile
from accuracy_kit.reference.components import Components


def inject(fault: str, right: Components, profile: Profile) -> Components:
    unclipped = profile.optimizer.model_copy(update={"clip_grad": 0.0})
    wrong: dict[str, dict[str, Any]] = {
        "stale-weights": {"refresh": lambda groups: None},
        "unordered-refresh": {"refresh": lambda groups: right.refresh(groups[::-1] if dist.get_rank() % 2 else groups)},
        "norm-counts-replicas": {"model_norm": partial(_miscounted, lambda axes: axes - {"gtp"})},
        # The filter for TP's duplicates drops GTP's shards too.
        "norm-drops-shards": {
            "model_norm": partial(_miscounted, lambda axes: axes | {"gtp"} if "tp" in axes else axes)
        },
        "norm-skips-expert-gtp": {"model_norm": partial(_norm_of_own_experts, profile.parallel)},
        "combine-row-by-node": {"combine": partial(_select_by_node, right.combine)},
        "clip-disabled": {"optimizer": lambda weights, _: right.optimizer(weights, unclipped)},
    }
    return replace(right, **wrong[fault])


def _miscounted(axes: Callable[[frozenset[str]], frozenset[str]], held: Sequence[Held], *rest: Any) -> Norm:
    return model_norm([piece._replace(replicated_over=axes(piece.replicated_over)) for piece in held], *rest)


def _norm_of_own_experts(layout: Parallel, held: Sequence[Held], *rest: Any) -> Norm:
    mine = expert_grid(layout).coordinates(dist.get_rank())["gtp"]
    dense = [piece for piece in held if "node" not in piece.coordinates]
    by_peer = [model_norm(held if peer == mine else dense, *rest) for peer in range(layout.egtp)]
    return by_peer[mine]


def _select_by_node(right: Reducer, rows: torch.Tensor, weights: Any, reduction: Reduction, biases: Any) -> Payload:
    """Top-k weights are selected by node, and not by rank."""
    nodes = reduction.nodes
    slots = torch.arange(nodes.shape[1], device=nodes.device)
    masters = ((nodes[:, :, None] == nodes[:, None, :]) * slots).amax(2)
    return right(rows, weights, reduction._replace(holders=reduction.holders.gather(1, masters)), biases)
