"""What a rank writes at each step, and how that expands into pieces.

The training loop pays for every Python operation here, so it writes raw results, and describes the
tensors only when they change. The merge does the rest.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.records.parts import Piece

# These come about in the backward pass, which meets the parameters last to first.
_BACKWARD = ("grad", "clipped_grad")


class Box(NamedTuple):
    name: str
    dtype: str
    lanes: int
    shape: list[int]
    offset: list[int]
    size: list[int]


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


class Expander:
    """For the lines of one part, in their order."""

    def __init__(self) -> None:
        self._layouts: dict[int, list[Box]] = {}
        self._order: dict[str, int] = {}

    def pieces(self, line: dict[str, Any]) -> Iterator[Piece]:
        self._layouts |= {int(key): [Box(*box) for box in boxes] for key, boxes in line["layouts"].items()}
        if "order" in line:
            self._order = {name: place for place, name in enumerate(line["order"])}
        readings = [Reading(*reading) for reading in line["readings"]]
        explicit = {kind for reading in readings if not reading.is_fallback for kind in reading.kinds}
        uses: Counter[tuple[Any, ...]] = Counter()
        for reading in readings:
            for box, *contents in self._contents(reading):
                for kind in (kind for kind in reading.kinds if not (reading.is_fallback and kind in explicit)):
                    # As with micro-batches, a name may come up again within a step.
                    uses[key := (kind, box.name, *box.offset)] += 1
                    name = box.name if uses[key] == 1 else f"{box.name}#{uses[key]}"
                    place = self._place(kind, box.name)
                    yield Piece(
                        kind,
                        name,
                        place,
                        reading.per_rank,
                        box.dtype,
                        box.shape,
                        box.offset,
                        box.size,
                        contents[0],
                        contents[1],
                        reading.counted,
                    )

    def _contents(self, reading: Reading) -> list[tuple[Box, Any, Any]]:
        boxes = self._layouts[reading.layout]
        if len(reading.results) == 1:
            return [(boxes[0], reading.results[0], None)]
        lanes, statistics = (
            np.frombuffer(bytes.fromhex(text), dtype).reshape(len(boxes), -1).tolist()
            for text, dtype in zip(reading.results, ("<i8", "<f8"), strict=True)
        )
        return [(box, row[: box.lanes], numbers) for box, row, numbers in zip(boxes, lanes, statistics, strict=True)]

    def _place(self, kind: str, name: str) -> int:
        # An optimizer's state is named after its parameter, as in weight.exp_avg.
        place = self._order.get(name.rpartition(".")[0] if kind == "optimizer" else name)
        return len(self._order) if place is None else -place if kind in _BACKWARD else place
