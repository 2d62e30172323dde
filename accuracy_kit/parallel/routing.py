"""Plan how expert rows travel back to their tokens. Integer arithmetic only, the same on every rank.

A row stands for some of a token's top-k slots, and is known by the highest of them, its master slot.
"""

from typing import Literal, NamedTuple

import numpy as np


class Topology(NamedTuple):
    experts_per_rank: int
    ranks: int
    nodes: int
    rank: int


class Move(NamedTuple):
    """Rows go to other ranks. This rank sends `rows[order]`, `sent[i]` of them to member i of the group."""

    group: Literal["within_node", "across_nodes"]
    order: np.ndarray
    sent: list[int]
    received: list[int]


class Reduce(NamedTuple):
    """Rows on this rank merge."""

    tables: tuple[np.ndarray, ...]
    """Those of a `combine.Reduction`."""
    inputs: int
    """How many rows go in."""


class _Rows(NamedTuple):
    """All ranks' rows at one point of the way. For each (token, slot): its row's master slot, and that row's rank."""

    master: np.ndarray
    place: np.ndarray
    mine: np.ndarray
    """This rank's rows in their order, each as token * top_k + master slot."""


class Plan:
    """The stages of a combine. A dispatch runs them backwards."""

    def __init__(
        self, experts: np.ndarray, homes: np.ndarray, topology: Topology, expand: bool, multiple_reduction: bool
    ) -> None:
        """`experts` has the top-k choices of all ranks' tokens, with -1 for none, and `homes` each token's rank."""
        self._rank, self._top_k = topology.rank, experts.shape[1]
        self._per_node = per_node = topology.ranks // topology.nodes
        self._used = experts >= 0
        self._slots = np.broadcast_to(np.arange(self._top_k), experts.shape)
        owner = np.where(self._used, experts // topology.experts_per_rank, -1)
        self._nodes = np.where(self._used, owner // per_node, -1)
        home = np.broadcast_to(homes[:, None], experts.shape)

        mine = np.flatnonzero(owner == self._rank)
        mine = mine[np.argsort(experts.flat[mine], kind="stable")]
        rows = _Rows(np.where(self._used, self._slots, -1), owner, mine)
        self.tokens, self.slots = np.divmod(mine, self._top_k)
        """Of each row that this rank's experts work on. They are sorted by expert, and then by token."""
        self.local_experts = experts.flat[mine] % topology.experts_per_rank

        self.expansion: Reduce | None = None
        """Without `expand`, how this rank itself sums its experts' rows before the combine."""
        self.stages: list[Move | Reduce] = []
        if not expand:
            rows, self.expansion = self._merge(rows, owner)
        elif multiple_reduction:
            rows, stage = self._merge(rows, owner)
            self.stages.append(stage)
        # A row leaves its node from the rank that has the same place in it as the token's home.
        rows = self._move(rows, self._nodes * per_node + home % per_node, "within_node", per_node)
        if multiple_reduction and topology.nodes > 1:
            rows, stage = self._merge(rows, self._nodes)
            self.stages.append(stage)
        rows = self._move(rows, home, "across_nodes", topology.nodes)
        tokens = np.flatnonzero(homes == self._rank)
        self.stages.append(self._reduce(rows, tokens, self._used[tokens]))

    def _merge(self, rows: _Rows, key: np.ndarray) -> tuple[_Rows, Reduce]:
        """One row for each token's slots with the same key."""
        together = (key[:, :, None] == key[:, None, :]) & self._used[:, :, None]
        master = np.where(together, self._slots[:, None, :], -1).max(2)
        mine = np.flatnonzero((master == self._slots) & (rows.place == self._rank))
        tokens, slots = np.divmod(mine, self._top_k)
        return _Rows(master, rows.place, mine), self._reduce(rows, tokens, together[tokens, slots])

    def _reduce(self, rows: _Rows, tokens: np.ndarray, members: np.ndarray) -> Reduce:
        index = np.full(rows.master.shape, -1)  # for each (token, master slot) its place among this rank's rows
        index.flat[rows.mine] = np.arange(len(rows.mine))
        index = index[tokens]
        holders = np.take_along_axis(index, rows.master[tokens].clip(min=0), 1)
        tables = tuple(np.where(members, table, -1) for table in (index, holders, self._nodes[tokens]))
        return Reduce(tables, len(rows.mine))

    def _move(self, rows: _Rows, target: np.ndarray, group: Literal["within_node", "across_nodes"], size: int) -> _Rows:
        if size == 1:
            return rows
        target = np.where(self._used, target, -1)
        member = np.remainder if group == "within_node" else np.floor_divide
        destinations = member(target.flat[rows.mine], self._per_node)
        arriving = np.flatnonzero((rows.master == self._slots) & (target == self._rank))
        senders = member(rows.place.flat[arriving], self._per_node)
        sent, received = (np.bincount(members, minlength=size).tolist() for members in (destinations, senders))
        self.stages.append(Move(group, np.lexsort([rows.mine, destinations]), sent, received))
        return _Rows(rows.master, target, arriving[np.argsort(senders, kind="stable")])
