"""GTP: a weight is cut by TP for computing, and again by a second axis, G, for storage."""

import math
from collections.abc import Iterator, Sequence

import torch

from accuracy_kit.parallel.collectives import Mesh
from accuracy_kit_kernels.digest import Shard

_ALIGNMENT = 16


class Weight:
    """Logical tensors of one shape that a rank uses together: one for a dense layer, or one for each local expert.

    Tensors here have a leading dimension for those, the *copies*.
    """

    def __init__(
        self, names: Sequence[str], shape: tuple[int, ...], tp_dim: int | None, over_gtp: bool, mesh: Mesh
    ) -> None:
        self.names, self.shape, self.tp_dim, self.over_gtp, self.mesh = names, shape, tp_dim, over_gtp, mesh
        self.local_shape = tuple(size // mesh.tp.size if dim == tp_dim else size for dim, size in enumerate(shape))
        self.offset = tuple(size * mesh.tp.index if dim == tp_dim else 0 for dim, size in enumerate(self.local_shape))
        self.width = math.prod(self.local_shape[1:])
        self._cuts = mesh.gtp.size if over_gtp else 1
        rows = self.local_shape[0]
        self._stored_rows = rows if self._cuts == 1 else -(-rows // (_ALIGNMENT * self._cuts)) * _ALIGNMENT
        self._first_row = self._stored_rows * mesh.gtp.index if over_gtp else 0
        self.stored_shape = (len(names) * self._stored_rows, self.width)

    def join(self, stored: torch.Tensor) -> torch.Tensor:
        """The TP-local tensors, from a row of stored elements for each G peer."""
        if self._cuts == 1:
            return stored[self.mesh.gtp.index].view(-1, *self.local_shape)
        padded = stored.unflatten(1, (len(self.names), -1)).transpose(0, 1)
        return padded.reshape(len(self.names), -1, *self.local_shape[1:])[:, : self.local_shape[0]]

    def scatter(self, local: torch.Tensor, stored: torch.Tensor) -> None:
        """The reverse of `join`. What is replicated over G goes to every peer."""
        if self._cuts == 1:
            stored.copy_(local.reshape(1, -1))
        else:
            padded = local.new_zeros(len(self.names), self._cuts * self._stored_rows, *self.local_shape[1:])
            padded[:, : self.local_shape[0]] = local
            stored.copy_(padded.view(len(self.names), self._cuts, -1).transpose(0, 1).flatten(1))

    def local_shards(self, local: torch.Tensor) -> Iterator[tuple[str, Shard]]:
        return ((name, Shard(copy, self.shape, self.offset)) for name, copy in zip(self.names, local, strict=True))

    def stored_shards(self, elements: torch.Tensor, rows: range) -> Iterator[tuple[str, Shard]]:
        """The logical boxes within some stored rows, whose elements start `elements`. Padding is left out."""
        real_rows = min(self._stored_rows, self.local_shape[0] - self._first_row)
        for copy, name in enumerate(self.names):
            start = copy * self._stored_rows
            first, last = max(rows.start, start), min(rows.stop, start + real_rows)
            if first < last:
                local = elements[(first - rows.start) * self.width : (last - rows.start) * self.width]
                offset = (self.offset[0] + self._first_row + first - start, *self.offset[1:])
                yield name, Shard(local.view(-1, *self.local_shape[1:]), self.shape, offset)
