"""Dispatch tokens to their experts and combine the results, across real ranks. Each is the other's backward.

With `expand` a row travels for each token and expert, and the sum is rounded once, whatever the topology. Without it,
each rank first sums its own rows and rounds them. With `multiple_reduction`, each rank and then each node does.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from accuracy_kit.parallel.collectives import ExpertMesh, as_bytes, from_bytes
from accuracy_kit.parallel.moves import Paired
from accuracy_kit.parallel.routing import Move, Plan, Reduce, Topology
from accuracy_kit_kernels import combine as kernel
from accuracy_kit_kernels.dispatch import unintercepted

Payload = tuple[torch.Tensor, torch.Tensor | None]
"""Rows, and the FP32 top-k weights that ride along with them, if any."""


class Reduction(NamedTuple):
    """int64 tensors with a line for each result and a column for each top-k slot, with -1 for none."""

    sources: torch.Tensor
    """The rows to add, from left to right."""
    holders: torch.Tensor
    """The row that carries each slot's weight."""
    nodes: torch.Tensor
    """The node of each slot's expert."""


Reducer = Callable[[torch.Tensor, torch.Tensor | None, Reduction, Sequence[torch.Tensor]], Payload]
"""One reduction on one rank: from rows, weights and biases to the summed rows, and the selected weights if any."""


def reduce_rows(
    rows: torch.Tensor, weights: torch.Tensor | None, reduction: Reduction, biases: Sequence[torch.Tensor]
) -> Payload:
    selected = None if weights is None else kernel.select_weights(weights, reduction.holders)
    return kernel.combine(rows, reduction.sources, biases), selected


class Route:
    """The way between some tokens and their experts, in either direction."""

    def __init__(
        self, stages: Sequence[Move | Reduce], mesh: ExpertMesh, reducer: Reducer, device: torch.device, label: str
    ) -> None:
        self._mesh, self._reducer, self._label = mesh, reducer, label
        self._stages = [(stage, _on_device(stage, device)) for stage in stages]

    def dispatch(self, tokens: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows for this rank, each with a copy of its token's top-k weights."""
        return Paired.apply(self._outward, self._homeward, tokens, weights)

    def combine(self, rows: torch.Tensor, biases: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        def back(gradient: torch.Tensor, copies: int = len(biases)) -> tuple[torch.Tensor, ...]:
            return self._outward(gradient, None)[0], *[gradient] * copies

        return Paired.apply(lambda x, *added: self._homeward(x, None, *added)[0], back, rows, *biases)

    def _outward(self, rows: torch.Tensor, weights: torch.Tensor | None) -> Payload:
        for stage, tables in reversed(self._stages):
            if isinstance(stage, Move):
                rows, weights = self._exchange(stage, rows, weights, is_outward=True)
                rows, weights = rows[tables.inverse], None if weights is None else weights[tables.inverse]
            else:
                rows = kernel.spread(rows, tables.sources, stage.inputs)
                weights = None if weights is None else kernel.spread(weights, tables.sources, stage.inputs)
        return rows, weights

    def _homeward(self, rows: torch.Tensor, weights: torch.Tensor | None, *biases: torch.Tensor) -> Payload:
        for stage, tables in self._stages:
            if isinstance(stage, Move):
                rows, weights = rows[tables.order], None if weights is None else weights[tables.order]
                rows, weights = self._exchange(stage, rows, weights, is_outward=False)
            else:
                last = stage is self._stages[-1][0]
                rows, weights = self._reducer(rows, weights, tables, biases if last else ())
        return rows, weights

    def _exchange(self, stage: Move, rows: torch.Tensor, weights: torch.Tensor | None, is_outward: bool) -> Payload:
        sent, received = (stage.received, stage.sent) if is_outward else (stage.sent, stage.received)
        label = f"{'dispatch' if is_outward else 'combine'} of {self._label}, {stage.group}"
        group = getattr(self._mesh, stage.group)
        if weights is None:
            return group.exchange(rows, sent, received, label), None
        packed = group.exchange(torch.cat([as_bytes(rows), as_bytes(weights)], 1), sent, received, label)
        row_bytes, weight_bytes = packed.tensor_split([rows.shape[1] * rows.dtype.itemsize], 1)
        return from_bytes(row_bytes, rows), from_bytes(weight_bytes, weights)


class _Permutation(NamedTuple):
    order: torch.Tensor
    inverse: torch.Tensor


def _on_device(stage: Move | Reduce, device: torch.device) -> Any:
    def moved(*tables: np.ndarray) -> list[torch.Tensor]:
        return [torch.from_numpy(table).to(device) for table in tables]

    if isinstance(stage, Move):
        return _Permutation(*moved(stage.order, np.argsort(stage.order)))
    return Reduction(*moved(*stage.tables))


@unintercepted
def plan_routes(
    choices: torch.Tensor, mesh: ExpertMesh, experts: int, expand: bool, multiple_reduction: bool, label: str
) -> Plan:
    """Share each rank's top-k `choices` of experts, from which all work out the same plan."""
    by_rank = mesh.ep.gather_rows(choices, f"routes of {label}")
    homes = np.repeat(np.arange(mesh.ep.size), [len(rows) for rows in by_rank])
    topology = Topology(experts // mesh.ep.size, mesh.ep.size, mesh.across_nodes.size, mesh.ep.index)
    return Plan(torch.cat(by_rank).cpu().numpy(), homes, topology, expand, multiple_reduction)
