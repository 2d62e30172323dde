"""One rank's share of a record: digest what it is shown, and write it out step by step."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accuracy_kit.capture.tensors import dtype_name
from accuracy_kit.dispatch import unintercepted
from accuracy_kit.errors import RecordError, suggest
from accuracy_kit.records.parts import PartWriter, Piece
from accuracy_kit.records.schema import KINDS
from accuracy_kit_kernels.digest import Shard, Summary, lane_count, summarize

# These come about in the backward pass, which meets the parameters last to first.
_BACKWARD = ("grad", "clipped_grad")


class Journal:
    def __init__(self, run: Path, rank: int, header: dict[str, Any]) -> None:
        self._writer = PartWriter(run, rank, header)
        self._order: dict[str, int] = {}
        self._digested: list[tuple[list[Piece], Summary]] = []
        self._exact: list[tuple[Piece, torch.Tensor]] = []
        self._seen: set[tuple[Any, ...]] = set()

    def set_order(self, names: Sequence[str]) -> None:
        """Rows with these names are listed in this order, before the others of their kind."""
        self._order = {name: place for place, name in enumerate(names)}

    @unintercepted
    def add_shards(self, kind: str, shards: Iterable[tuple[str, Shard]], per_rank: bool = False) -> None:
        by_device = defaultdict(list)
        for name, shard in shards:
            by_device[shard.local.device].append((name, shard))
        for named in by_device.values():
            pieces = [self._piece(kind, name, shard, per_rank) for name, shard in named]
            self._digested.append((pieces, summarize([shard for _, shard in named])))

    @unintercepted
    def add_values(
        self, kind: str, name: str, values: torch.Tensor, per_rank: bool = False, counted: int | None = None
    ) -> None:
        """Keep exact values, not only their digest."""
        piece = self._piece(kind, name, Shard.whole(values), per_rank)
        self._exact.append((piece._replace(counted=counted), values.detach().clone()))

    @unintercepted
    def write(self, step: int) -> None:
        pieces = [
            piece._replace(content=lanes[: lane_count(getattr(torch, piece.dtype))], statistics=statistics)
            for batch, summary in self._digested
            if summary.statistics is not None
            for piece, lanes, statistics in zip(batch, summary.lanes.tolist(), summary.statistics.tolist(), strict=True)
        ]
        for piece, values in self._exact:
            data = values.cpu().numpy().astype(np.dtype(piece.dtype).newbyteorder("<")).tobytes()
            pieces.append(piece._replace(content=data.hex()))
        self._writer.write_step(step, pieces)
        self._digested, self._exact, self._seen = [], [], set()

    def close(self, finished: bool) -> None:
        self._writer.close(finished)

    def _piece(self, kind: str, name: str, shard: Shard, per_rank: bool) -> Piece:
        if kind not in KINDS:
            raise RecordError(f"there is no kind {kind!r}. {suggest(kind, KINDS)}")
        if (kind, name, shard.offset) in self._seen:
            raise RecordError(f"{kind} {name} was recorded twice in one step. Give each tensor a name of its own.")
        self._seen.add((kind, name, shard.offset))
        # An optimizer's state is named after its parameter, as in weight.exp_avg.
        place = self._order.get(name.rpartition(".")[0] if kind == "optimizer" else name)
        order = len(self._order) if place is None else -place if kind in _BACKWARD else place
        dtype, size = dtype_name(shard.local.dtype), list(shard.local.shape)
        return Piece(kind, name, order, per_rank, dtype, list(shard.shape), list(shard.offset), size, [])
