"""What a rank writes at each step, and how the ranks' lines become rows.

The training loop pays for every Python operation here, so it writes raw results, and describes the
tensors only when they change. The merge does the rest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.records import digests
from accuracy_kit.records.rows import LANES, Box, Columns, Join, Numbers, Piece
from accuracy_kit.records.schema import KINDS

# These come about in the backward pass, which meets the parameters last to first.
_BACKWARD = ("grad", "clipped_grad")


class Reading(NamedTuple):
    """Tensors that were read together."""

    layout: int
    """The key of their boxes, which this line or an earlier one gives."""
    kinds: Sequence[str]
    per_rank: bool
    is_fallback: bool
    """Whether to drop it if its step has other readings of the kind."""
    counted: int | None
    results: list[str]
    """In hex: the int64 lanes and FP64 statistics of all boxes, or the exact values of one."""


class _Source(NamedTuple):
    """A reading without its results. While nothing changes, its members are the same objects, and compare at once."""

    rank: int
    boxes: list[Box]
    order: dict[str, int]
    per_rank: bool
    counted: int | None


class Reader:
    """For the lines of all parts, step by step."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[int, int], list[Box]] = {}
        self._orders: dict[int, dict[str, int]] = defaultdict(dict)
        self._joins: dict[str, tuple[tuple[_Source, ...], Join]] = {}

    def columns(self, lines: Sequence[Mapping[str, Any]]) -> list[Columns]:
        """Of one step, by kind. `lines` has one for each rank."""
        by_kind = defaultdict(list)
        for rank, line in enumerate(lines):
            for kind, source, results in self._readings(rank, line):
                by_kind[kind].append((source, results))
        found = []
        for kind in sorted(by_kind, key=KINDS.index):
            sources, results = zip(*by_kind[kind], strict=True)
            if kind not in self._joins or self._joins[kind][0] != sources:
                self._joins[kind] = sources, Join(kind, list(_pieces(kind, sources)))
            found.append(self._joins[kind][1].columns(lines[0]["step"], _numbers(sources, results)))
        return found

    def _readings(self, rank: int, line: Mapping[str, Any]) -> Iterator[tuple[str, _Source, Any]]:
        self._layouts |= {(rank, int(key)): [Box(*box) for box in boxes] for key, boxes in line["layouts"].items()}
        if "order" in line:
            self._orders[rank] = {name: place for place, name in enumerate(line["order"])}
        readings = [Reading(*reading) for reading in line["readings"]]
        explicit = {kind for reading in readings if not reading.is_fallback for kind in reading.kinds}
        for layout, kinds, per_rank, is_fallback, counted, results in readings:
            source = _Source(rank, self._layouts[rank, layout], self._orders[rank], per_rank, counted)
            yield from ((kind, source, results) for kind in kinds if not (is_fallback and kind in explicit))


def _pieces(kind: str, sources: Sequence[_Source]) -> Iterator[Piece]:
    uses: Counter[tuple[Any, ...]] = Counter()
    for rank, boxes, order, per_rank, counted in sources:
        for box in boxes:
            # As with micro-batches, a name may come up again within a step.
            uses[key := (rank, box.name, *box.offset)] += 1
            numbered = box if uses[key] == 1 else box._replace(name=f"{box.name}#{uses[key]}")
            yield Piece(numbered, rank, per_rank, _place(kind, box.name, order), counted)


def _place(kind: str, name: str, order: Mapping[str, int]) -> int:
    # An optimizer's state is named after its parameter, as in weight.exp_avg.
    place = order.get(name.rpartition(".")[0] if kind == "optimizer" else name)
    return len(order) if place is None else -place if kind in _BACKWARD else place


def _numbers(sources: Sequence[_Source], results: Sequence[list[str]]) -> Numbers:
    lanes, statistics, values, count = bytearray(), bytearray(), {}, 0
    for source, texts in zip(sources, results, strict=True):
        if len(texts) == 1:
            values[count] = bytes.fromhex(texts[0])
            texts = [digests.of_bytes(values[count]).ljust(16 * LANES, "0"), "0" * 48]
        lanes += bytes.fromhex(texts[0])
        statistics += bytes.fromhex(texts[1])
        count += len(source.boxes)
    return Numbers(
        np.frombuffer(lanes, "<i8").reshape(count, LANES), np.frombuffer(statistics, "<f8").reshape(count, 3), values
    )
