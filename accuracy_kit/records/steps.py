"""What the merge shows to the checks: more than a record's rows keep. Its metadata keeps what they make of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from accuracy_kit.records.rows import Columns, Numbers, Piece
from accuracy_kit.records.schema import Metadata, Scan

OBSERVED = "observed"
"""The topic of what an adapter says in its own words: a code or None, and a sentence."""


class Step(NamedTuple):
    number: int
    columns: Mapping[str, Columns]
    """The rows, by kind."""
    lines: Sequence[Mapping[str, Any]]
    """What each rank wrote."""
    pieces_of: Callable[[str], tuple[Sequence[Piece], Numbers]]
    """What the rows of a kind were made of, until the next step is read."""

    def on(self, topic: str) -> Iterator[tuple[int, Any]]:
        """The evidence on a topic, each entry with its rank."""
        for rank, line in enumerate(self.lines):
            yield from ((rank, entry) for entry in line.get("evidence", {}).get(topic, ()))

    def digests(self, kind: str) -> dict[str, str]:
        """By name. Where ranks differ, it is the last one's."""
        columns = self.columns.get(kind)
        return dict(zip(columns["name"], columns["digest"], strict=True)) if columns else {}

    @staticmethod
    def floats(tensor: str) -> np.ndarray:
        """The elements of a tensor within evidence, which is written as FP32 in hex."""
        return np.frombuffer(bytes.fromhex(tensor), "<f4").astype(np.float64)


class Merged(NamedTuple):
    """A run after its last step."""

    metadata: Metadata
    scan: Scan
    checkpoint: pa.Table
    """The record's rows of that kind."""
    has_copy: bool
    """Whether the script was seen to keep something like the weights, such as a moving average."""


class Judge(Protocol):
    def add(self, step: Step) -> None: ...

    def concluded(self, run: Merged) -> Metadata: ...
