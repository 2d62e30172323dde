"""The expert layer: send each token to its experts, run them, and bring the weighted results home."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from accuracy_kit.parallel.collectives import ExpertMesh, Mesh
from accuracy_kit.parallel.combine import Reducer, Route, plan_routes
from accuracy_kit.parallel.grid import share
from accuracy_kit.parallel.moves import all_rows, own_rows, put, take
from accuracy_kit.parallel.routing import Plan
from accuracy_kit.profile.settings import Combine
from accuracy_kit.reference.layers import Linear
from accuracy_kit_kernels.dispatch import unintercepted


class Placement(NamedTuple):
    dense: Mesh
    expert: ExpertMesh
    combine: Combine
    reducer: Reducer


class Experts(nn.Module):
    """`parallelize` sets the name and the placement."""

    name: str
    placement: Placement

    def __init__(self, count: int, features: int, hidden: int) -> None:
        super().__init__()
        self.count = count
        self.up = Linear(features, hidden, parallel="column", bias=True)
        self.down = Linear(hidden, features, parallel="row", bias=True)

    def forward(self, x: torch.Tensor, scores: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        dense, mesh, mode, reducer = self.placement
        # TP peers hold the same tokens. They divide whole sequences, the unit of the gradients, so some may get none.
        mine = share(len(x), dense.tp.size, dense.tp.index)
        tokens = own_rows(x, mine, dense.tp, f"tokens of {self.name}").flatten(0, 1)
        weights = own_rows(scores, mine, dense.tp, f"scores of {self.name}").flatten(0, 1)
        choices = choices[mine.start : mine.stop].flatten(0, 1)

        plan = plan_routes(choices, mesh, self.count, mode.expand, mode.multiple_reduction, self.name)
        routes = [Route(plan.stages, mesh, reducer, x.device, self.name)]
        if plan.expansion:
            routes.append(Route([plan.expansion], mesh, reducer, x.device, self.name))
        for route in routes:
            tokens, weights = route.dispatch(tokens, weights)
        slots = torch.from_numpy(np.arange(len(plan.slots)) * weights.shape[1] + plan.slots).to(x.device)
        own_scores = take(weights.flatten(), slots)
        results = (self._run(tokens, plan, x.shape[1]).float() * own_scores[:, None]).to(x.dtype)
        for route in reversed(routes):
            results = route.combine(results)
        return all_rows(results.view(len(mine), *x.shape[1:]), mine, dense.tp, f"results of {self.name}")

    def _run(self, rows: torch.Tensor, plan: Plan, sequence_length: int) -> torch.Tensor:
        """Expert TP peers each hold a part of the same experts, so all work on the rows of all."""
        peers = self.placement.expert.tp
        seats, shape, mine = self._seat(plan, sequence_length, rows.device)
        count = shape[0] * shape[1] * shape[2]
        seated = put(all_rows(rows, mine, peers, f"rows of {self.name}"), seats, count)
        hidden = nn.functional.silu(self.up(seated.unflatten(0, shape)))
        # An empty seat would hold the bias, and how many there are depends on the other sequences.
        results = self.down(hidden.masked_fill(_empty_seats(seats, count).view(*shape, 1), 0.0))
        return own_rows(take(results.flatten(0, 2), seats), mine, peers, f"outputs of {self.name}")

    @unintercepted
    def _seat(
        self, plan: Plan, sequence_length: int, device: torch.device
    ) -> tuple[torch.Tensor, tuple[int, int, int], range]:
        """Give each row a seat in (experts, sequences, capacity), and say which of the rows are this rank's."""
        mesh = self.placement.expert
        labels = np.stack([plan.local_experts, plan.tokens // sequence_length * mesh.tp.size + mesh.tp.index], 1)
        by_peer = mesh.tp.gather_rows(torch.from_numpy(labels).to(device), f"labels of {self.name}")
        experts, sequences = torch.cat(by_peer).cpu().numpy().T
        present, sequences = np.unique(sequences, return_inverse=True)
        units = experts * len(present) + sequences
        # The rows of one expert and sequence arrive together.
        positions = np.arange(len(units))
        places = positions - np.maximum.accumulate(np.where(np.diff(units, prepend=-1), positions, 0))
        shape = (self.count // mesh.ep.size, len(present), int(places.max(initial=0)) + 1)
        start = sum(len(peer) for peer in by_peer[: mesh.tp.index])
        return (torch.from_numpy(units * shape[2] + places).to(device), shape, range(start, start + len(labels)))


@unintercepted
def _empty_seats(seats: torch.Tensor, count: int) -> torch.Tensor:
    return torch.ones(count, dtype=torch.bool, device=seats.device).index_fill_(0, seats, False)
