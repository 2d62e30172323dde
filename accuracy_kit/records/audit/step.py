"""What the audit's checks are given, and what they give."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from accuracy_kit.records.rows import Columns

SAMPLES = 64
"""How many elements of a gradient are followed from autograd to the optimizer."""


class Observation(NamedTuple):
    code: str | None
    """The finding's code. Without one it is a note: what was seen can be intended."""
    message: str
    step: int


class Step(NamedTuple):
    number: int
    columns: Mapping[str, Columns]
    """The rows, by kind."""
    evidence: Sequence[Mapping[str, list[Any]]]
    """What each rank wrote beside its rows, by topic."""

    def on(self, topic: str) -> Iterator[tuple[int, Any]]:
        """The entries on a topic, each with its rank."""
        return ((rank, entry) for rank, own in enumerate(self.evidence) for entry in own.get(topic, ()))

    def digests(self, kind: str) -> dict[str, str]:
        """By name. Where ranks differ, it is the last one's."""
        columns = self.columns.get(kind)
        return dict(zip(columns["name"], columns["digest"], strict=True)) if columns else {}


def floats(text: str) -> np.ndarray:
    """A tensor within evidence is written as FP32 in hex."""
    return np.frombuffer(bytes.fromhex(text), "<f4").astype(np.float64)


def and_more(names: Sequence[str]) -> str:
    return f"{names[0]} (and {len(names) - 1:,} more)" if len(names) > 1 else names[0]


def is_round(number: float, digits: int) -> bool:
    """Whether a person may have chosen it: it has no more than so many significant digits."""
    return math.isclose(number, float(f"{number:.{digits}g}"), rel_tol=2e-4)
