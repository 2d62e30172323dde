"""One rank's share of a record: digest what it is shown, and write it out step by step."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from accuracy_kit.capture.tensors import dtype_name
from accuracy_kit.dispatch import unintercepted
from accuracy_kit.errors import RecordError, suggest
from accuracy_kit.records.parts import PartWriter, Piece
from accuracy_kit.records.schema import KINDS
from accuracy_kit_kernels.digest import Shard, lane_count, summarize

# These come about in the backward pass, which meets the parameters last to first.
_BACKWARD = ("grad", "clipped_grad")


class _Entry(NamedTuple):
    """Tensors that were read together. It holds no reference to them, so they can be freed."""

    kinds: Sequence[str]
    per_rank: bool
    boxes: list[tuple[str, torch.dtype, tuple[int, ...], tuple[int, ...], torch.Size]]
    results: list[torch.Tensor]
    """Lanes and statistics, or exact values alone. On the host, though perhaps still on their way."""
    counted: int | None = None
    is_fallback: bool = False


class Journal:
    """A GPU is never waited for: results are copied behind its work, and a thread writes them when they arrive."""

    def __init__(self, run: Path, rank: int, header: dict[str, Any]) -> None:
        self._writer = PartWriter(run, rank, header)
        self._order: dict[str, int] = {}
        self._entries: list[_Entry] = []
        self._settled = 0
        self._streams: set[torch.cuda.Stream] = set()
        self._thread = ThreadPoolExecutor(1, "accuracy-kit-journal")
        self._writing: Future[None] | None = None

    def set_order(self, names: Sequence[str]) -> None:
        """Rows with these names are listed in this order, before the others of their kind."""
        self._order = {name: place for place, name in enumerate(names)}

    @unintercepted
    def add_shards(self, kinds: Sequence[str], shards: Iterable[tuple[str, Shard]], per_rank: bool = False) -> None:
        """One read gives a row of each of the kinds."""
        _check(kinds)
        by_device = defaultdict(list)
        for named in shards:
            by_device[named[1].local.device].append(named)
        for alike in by_device.values():
            lanes, statistics = summarize([shard for _, shard in alike])
            assert statistics is not None
            boxes = [(name, local.dtype, shape, offset, local.shape) for name, (local, shape, offset) in alike]
            self._entries.append(_Entry(kinds, per_rank, boxes, [self._fetch(lanes), self._fetch(statistics)]))

    @unintercepted
    def add_values(
        self,
        kind: str,
        name: str,
        values: torch.Tensor,
        per_rank: bool = False,
        counted: int | None = None,
        is_fallback: bool = False,
    ) -> None:
        """Keep exact values, not only their digest. A fallback is dropped if its step has other rows of the kind."""
        _check([kind])
        box = (name, values.dtype, tuple(values.shape), (0,) * values.ndim, values.shape)
        self._entries.append(
            _Entry([kind], per_rank, [box], [self._fetch(values.detach().clone())], counted, is_fallback)
        )

    def settle(self) -> None:
        """What has been added so far belongs to the open step. What follows may belong to the next."""
        self._settled = len(self._entries)

    def write(self, step: int, facts: dict[str, Any], in_background: bool = True) -> None:
        """Write the settled entries."""
        entries, self._entries, self._settled = self._entries[: self._settled], self._entries[self._settled :], 0
        events = [stream.record_event(torch.cuda.Event(blocking=True)) for stream in self._streams]
        self._wait()
        if events and in_background:
            self._writing = self._thread.submit(self._write, step, entries, events, facts)
        else:
            self._write(step, entries, events, facts)

    def discard_unsettled(self) -> None:
        del self._entries[self._settled :]

    def close(self, finished: bool) -> None:
        self._wait()
        self._thread.shutdown()
        self._writer.close(finished)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cuda:
            return tensor.cpu()
        self._streams.add(torch.cuda.current_stream(tensor.device))
        return tensor.to("cpu", non_blocking=True)

    @unintercepted
    def _write(self, step: int, entries: list[_Entry], events: list[torch.cuda.Event], facts: dict[str, Any]) -> None:
        for event in events:
            event.synchronize()
        explicit = {kind for entry in entries if not entry.is_fallback for kind in entry.kinds}
        uses: Counter[tuple[Any, ...]] = Counter()
        pieces = []
        for entry in (entry for entry in entries if not (entry.is_fallback and entry.kinds[0] in explicit)):
            for (name, dtype, shape, offset, size), (content, statistics) in zip(
                entry.boxes, _contents(entry), strict=True
            ):
                for kind in entry.kinds:
                    uses[kind, name, offset] += 1
                    # As with micro-batches, a name may come up again within a step.
                    unique = name if (use := uses[kind, name, offset]) == 1 else f"{name}#{use}"
                    box = (dtype_name(dtype), list(shape), list(offset), list(size))
                    pieces.append(
                        Piece(
                            kind,
                            unique,
                            self._place(kind, name),
                            entry.per_rank,
                            *box,
                            content,
                            statistics,
                            entry.counted,
                        )
                    )
        self._writer.write_step(step, pieces, facts)

    def _place(self, kind: str, name: str) -> int:
        # An optimizer's state is named after its parameter, as in weight.exp_avg.
        place = self._order.get(name.rpartition(".")[0] if kind == "optimizer" else name)
        return len(self._order) if place is None else -place if kind in _BACKWARD else place


def _contents(entry: _Entry) -> Iterator[tuple[list[int] | str, list[float] | None]]:
    if len(entry.results) == 1:
        values = entry.results[0].numpy()
        yield values.astype(np.dtype(values.dtype).newbyteorder("<")).tobytes().hex(), None
    else:
        for box, lanes, statistics in zip(entry.boxes, *(result.tolist() for result in entry.results), strict=True):
            yield lanes[: lane_count(box[1])], statistics


def _check(kinds: Sequence[str]) -> None:
    for kind in kinds:
        if kind not in KINDS:
            raise RecordError(f"there is no kind {kind!r}. {suggest(kind, KINDS)}")
