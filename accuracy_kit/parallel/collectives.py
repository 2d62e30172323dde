"""Collectives that cannot pair up wrongly, and that add in the order of the ranks.

Before any data moves, all ranks tell each other which collective they are in. Ranks that disagree
get an error, where torch would hang or swap their data. Everything is built on all-to-all, which
takes one round on gloo where its all-reduce takes one for each rank, twice.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import reduce

import numpy as np
import torch
import torch.distributed as dist

from accuracy_kit.capture.groups import carrying_device
from accuracy_kit.errors import CollectiveError
from accuracy_kit.parallel.grid import Grid
from accuracy_kit_kernels.dispatch import unintercepted

_HEADER = np.dtype([("label", "S120"), ("size", "<i8")])


class World:
    """This process's place among all ranks. They must all make the same calls, in the same order."""

    def __init__(
        self,
        on_wait: Callable[[str], None] = lambda label: None,
        timeout: timedelta | None = None,
        backend: str | None = None,
    ) -> None:
        """`on_wait` is told the label of each collective as it starts, and "" as it ends.

        New groups get `timeout`, since they do not inherit the default group's. `backend` carries the data, if the
        default group's is not to.
        """
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.on_wait = on_wait
        self._timeout, self._backend = timeout, backend
        self.on_host = (backend or dist.get_backend()) == "gloo"
        self.control = self._group_of_all("gloo")
        everyone = tuple(range(self.size))
        self._process_groups = {everyone: self.control if self.on_host else self._group_of_all(backend)}
        self.everyone = Group(self, everyone, self._process_groups[everyone])

    def _group_of_all(self, backend: str | None) -> dist.ProcessGroup | None:
        if backend in (None, dist.get_backend()):
            return dist.group.WORLD
        return dist.new_group(timeout=self._timeout, backend=backend)

    def group(self, grid: Grid, *axes: str) -> "Group":
        """This rank's group along the axes."""
        partition = grid.groups(*axes)
        for ranks in partition:
            if len(ranks) > 1 and ranks not in self._process_groups:
                self._process_groups[ranks] = dist.new_group(list(ranks), self._timeout, self._backend)
        mine = next(ranks for ranks in partition if self.rank in ranks)
        return Group(self, mine, self._process_groups.get(mine))

    @unintercepted
    def agree(self, label: str, size: int = 0) -> list[int]:
        """Check that every rank is at `label`, and return the size that each announced."""
        self.on_wait(label)
        sent = np.full(self.size, np.array((label.encode(), size), _HEADER))
        received = np.empty_like(sent)
        target, source = (torch.from_numpy(headers.view(np.uint8)) for headers in (received, sent))
        dist.all_to_all_single(target, source, group=self.control)
        if (received["label"] != sent["label"]).any():
            camps = defaultdict(list)
            for rank, theirs in enumerate(received["label"]):
                camps[theirs.decode(errors="replace")].append(rank)
            places = "; ".join(f"ranks {ranks} are at '{theirs}'" for theirs, ranks in camps.items())
            raise CollectiveError(
                f"the ranks disagree on the order of collectives: {places}. "
                "Walk the groups in the same order on every rank, and never in the order of a set."
            )
        return received["size"].tolist()


class Group:
    def __init__(self, world: World, ranks: tuple[int, ...], process_group: dist.ProcessGroup | None) -> None:
        self.size, self.index = len(ranks), ranks.index(world.rank)
        self._world, self._ranks, self._process_group = world, ranks, process_group

    @unintercepted
    def exchange(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int], label: str) -> torch.Tensor:
        """Send `sent[i]` rows to member i. The result holds `received[i]` rows from each, in order."""
        if self.size == 1:
            return rows
        self._world.agree(label)
        return self._all_to_all(rows, sent, received)

    @unintercepted
    def gather_rows(self, rows: torch.Tensor, label: str) -> list[torch.Tensor]:
        """Every member's rows. Their numbers may differ."""
        if self.size == 1:
            return [rows]
        counts = self._sizes(label, len(rows))
        return list(self._all_to_all(torch.cat([rows] * self.size), [len(rows)] * self.size, counts).split(counts))

    @unintercepted
    def gather(self, tensor: torch.Tensor, label: str) -> torch.Tensor:
        """Every member's tensor, stacked."""
        return self._transpose(tensor.expand(self.size, *tensor.shape), label)

    @unintercepted
    def reduce_scatter(self, parts: torch.Tensor, label: str) -> torch.Tensor:
        """The sum of every member's `parts[self.index]`."""
        return reduce(torch.add, self._transpose(parts, label))

    @unintercepted
    def sum(self, tensor: torch.Tensor, label: str) -> torch.Tensor:
        return tensor if self.size == 1 else reduce(torch.add, self.gather(tensor, label))

    @unintercepted
    def max(self, tensor: torch.Tensor, label: str) -> torch.Tensor:
        return tensor if self.size == 1 else reduce(torch.maximum, self.gather(tensor, label))

    def _transpose(self, parts: torch.Tensor, label: str) -> torch.Tensor:
        if self.size == 1:
            return parts
        sizes = self._sizes(label, parts[0].nbytes)
        if len(set(sizes)) > 1:
            raise CollectiveError(
                f"ranks {list(self._ranks)} came to '{label}' with {sizes} bytes. Give it one shape and dtype on all."
            )
        return self._all_to_all(parts, [1] * self.size, [1] * self.size)

    def _sizes(self, label: str, size: int) -> list[int]:
        sizes = self._world.agree(label, size)
        return [sizes[rank] for rank in self._ranks]

    def _all_to_all(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        assert self._process_group
        source = as_bytes(rows.to("cpu" if self._world.on_host else carrying_device(self._process_group, rows.device)))
        target = source.new_empty(sum(received), source.shape[1])
        dist.all_to_all_single(target, source, list(received), list(sent), group=self._process_group)
        self._world.on_wait("")
        return from_bytes(target, rows).to(rows.device)


class Mesh:
    """The groups of a grid, as one rank sees them."""

    def __init__(self, world: World, grid: Grid) -> None:
        self.coordinates = grid.coordinates(world.rank)
        self.tp = world.group(grid, "tp")
        self.gtp = world.group(grid, "gtp")
        self.inner = world.group(grid, "inner")
        self.outer = world.group(grid, "outer")


class ExpertMesh(Mesh):
    def __init__(self, world: World, grid: Grid) -> None:
        super().__init__(world, grid)
        self.ep = world.group(grid, "local", "node")
        self.within_node = world.group(grid, "local")
        self.across_nodes = world.group(grid, "node")


def as_bytes(rows: torch.Tensor) -> torch.Tensor:
    """A matrix with the bytes of each row."""
    shape = (len(rows), math.prod(rows.shape[1:]) * rows.dtype.itemsize)
    if not rows.numel():
        return rows.new_empty(shape, dtype=torch.uint8)
    return rows.detach().contiguous().as_strided((rows.numel(),), (1,)).view(torch.uint8).view(shape)


def from_bytes(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Rows with the dtype and row shape of `like`."""
    shape = (len(data), *like.shape[1:])
    if not data.numel():
        return data.new_empty(shape, dtype=like.dtype)
    if not data.is_contiguous() or data.storage_offset():
        data = data.clone(memory_format=torch.contiguous_format)
    return data.view(-1).view(like.dtype).view(shape)
