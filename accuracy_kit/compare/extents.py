"""Find where two tensors differ: in which samples, positions, heads, rows or columns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MOST_SPANS = 8
_LARGE = 1e-3
"""Of the largest difference. Rounding lies far below a real error."""


class Batch(NamedTuple):
    """The sizes by which a dimension is recognised. They are 0 if unknown."""

    samples: int = 0
    positions: int = 0

    @classmethod
    def of(cls, inputs: Sequence[Sequence[int]]) -> "Batch":
        """From the shapes of a step's inputs."""
        shape = max(inputs, key=math.prod, default=())
        return cls(shape[0] if shape else 0, shape[1] if len(shape) in (2, 3) else 0)


@dataclass(frozen=True)
class Extent:
    """The indices along one dimension at which any element differs, where that is not all of them."""

    dimension: int
    name: str
    size: int
    count: int
    spans: list[tuple[int, int]]
    """The first few runs of indices, each with its first and its last."""
    is_folded: bool = False
    """Whether the dimension holds two, such as samples and positions, of which this is one."""


@dataclass(frozen=True)
class Where:
    shape: list[int]
    extents: list[Extent]
    above: float | None = None
    """Set if differences are everywhere, and `extents` are those of the ones above this size."""


@np.errstate(all="ignore")
def where(ours: np.ndarray, theirs: np.ndarray, batch: Batch) -> Where | None:
    """None unless the shapes agree and some element differs."""
    if ours.shape != theirs.shape:
        return None
    differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    if not differs.any() and ours.dtype.kind == theirs.dtype.kind == "f":
        differs = np.signbit(ours) != np.signbit(theirs)
    if not differs.any():
        return None
    if extents := list(_extents(differs, batch)):
        return Where(list(ours.shape), extents)
    distances = np.where(differs, np.abs(np.subtract(ours, theirs, dtype=np.result_type(ours, theirs, "f4"))), 0)
    bound = float(distances.max(initial=0, where=np.isfinite(distances))) * _LARGE
    extents = list(_extents(~(distances <= bound), batch))
    return Where(list(ours.shape), extents, bound if extents else None)


def _extents(differs: np.ndarray, batch: Batch) -> Iterator[Extent]:
    for dimension, name in enumerate(_names(differs.shape, batch)):
        hit = differs.any(axis=tuple(other for other in range(differs.ndim) if other != dimension))
        views = [(name, np.asarray(hit), False)]
        if dimension == 0 and name != "sample" and (inner := _folded_with_samples(differs.shape, batch)):
            grid = np.reshape(hit, (batch.samples, -1))
            views += [("sample", grid.max(axis=1), True), (inner, grid.max(axis=0), True)]
        for label, along, is_folded in views:
            if along.any() and not along.all():
                edges = np.flatnonzero(np.diff(along, prepend=False, append=False))[: 2 * _MOST_SPANS].reshape(-1, 2)
                spans = [(int(first), int(end) - 1) for first, end in edges]
                yield Extent(dimension, label, len(along), int(along.sum()), spans, is_folded)


def _names(shape: Sequence[int], batch: Batch) -> list[str]:
    names = ["slice"] * len(shape)
    names[-2:] = ["row", "column"] if len(shape) > 1 else ["element"] * len(shape)
    leading = list(range(max(len(shape) - 1, 1) if shape else 0))
    samples = next((place for place in leading[:2] if shape[place] == batch.samples), None)
    if samples is None:
        return names
    names[samples] = "sample"
    others = [place for place in leading if place != samples]
    # With as many heads as positions, the heads come first, as attention takes them.
    if (positions := next((place for place in reversed(others) if shape[place] == batch.positions), None)) is not None:
        names[positions] = "position"
        others.remove(positions)
    if len(shape) == 4:
        names[others[0]] = "channel" if positions is None else "head"
    return names


def _folded_with_samples(shape: Sequence[int], batch: Batch) -> str | None:
    """Linear layers flatten samples and positions, and batched products samples and heads."""
    if batch.samples < 2 or not batch.positions or shape[0] % batch.samples:
        return None
    if len(shape) <= 2:
        return "position" if shape[0] == batch.samples * batch.positions else None
    return "head" if len(shape) == 3 and batch.positions in shape[1:] and shape[1] != batch.samples else None
