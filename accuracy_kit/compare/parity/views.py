"""Bring two tensors into one arrangement, and measure how far apart they are in it."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_SAMPLE, _ROWS, _PROBES, _CHUNK = 512, 64, 16, 1 << 22
_MOST_AXES, _MOST_COLUMN_PAIRS = 5, 1 << 30
_LEAST_ROWS = 8  # with fewer, some column would be near any other by chance
_MASKED = 1e30  # masks are -inf in one implementation, and the lowest float in another
_UNDERFLOW = 1e-30  # where one softmax gives zero, another may give less than this
_ZEROS_OF_A_RELU = 0.05  # a GELU gives a few too, where it saturates, but its slope has no jump there
NEAR = 0.3


class View(NamedTuple):
    axes: tuple[int, ...]
    part: tuple[Any, ...] = ()

    def of(self, values: np.ndarray) -> np.ndarray:
        return values.transpose(self.axes)[self.part] if self.part else values.transpose(self.axes)


Views = tuple[View, View]


def whole_views(shape: tuple[int, ...]) -> list[View]:
    """The tensor as it is, and then with each other order of its axes."""
    flat, long = ([axis for axis, size in enumerate(shape) if (size > 1) == wanted] for wanted in (False, True))
    orders = itertools.permutations(long) if len(long) <= _MOST_AXES else [tuple(long)]
    return [View((*flat, *order)) for order in orders]


def _plain(values: np.ndarray) -> np.ndarray:
    wide = values.astype(np.float64)
    return np.where(np.abs(wide) < _MASKED, wide, 0)


@lru_cache(maxsize=256)
def _places(size: int, count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(size, min(size, count), replace=False))


def samples(values: np.ndarray) -> np.ndarray:
    """One row for each whole view, from the same flat positions in all tensors of this size."""
    places = _places(values.size, _SAMPLE)
    return np.stack([_plain(view.of(values).flat[places]) for view in whole_views(values.shape)])


def apart(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The distance from each of our rows to each of theirs, as a share of the larger one's norm."""
    one, other = (ours * ours).sum(1)[:, None], (theirs * theirs).sum(1)
    return np.sqrt(np.maximum(one + other - 2 * ours @ theirs.T, 0) / np.maximum(np.maximum(one, other), 1e-300))


def nearest_whole_views(ours: np.ndarray, theirs: np.ndarray) -> Views:
    distances = apart(samples(ours), samples(theirs))
    one, other = np.unravel_index(np.round(distances, 6).argmin(), distances.shape)
    return whole_views(ours.shape)[one], whole_views(theirs.shape)[other]


def nearest_parts(narrow: np.ndarray, wide: np.ndarray, by_any_axis: bool, is_cut: bool) -> tuple[float, Views] | None:
    """Find the narrow tensor within the wide one: as some of its columns, or with `is_cut` as its start."""
    found = []
    for one, other in itertools.product(*(_column_views(side.shape, by_any_axis) for side in (narrow, wide))):
        ours, theirs = one.of(narrow), other.of(wide)
        if part := _cut(ours, theirs) if is_cut else _columns(ours, theirs):
            ours, theirs = (_plain(side.flat[_places(ours.size, _SAMPLE)])[None] for side in (ours, theirs[part]))
            found.append((float(apart(ours, theirs)[0, 0]), (one, View(other.axes, part))))
    best = min(found, key=lambda item: item[0], default=None)
    return best if best and best[0] < NEAR else None


def same_columns(narrow: np.ndarray, wide: np.ndarray, width: int, columns: np.ndarray | slice) -> Views | None:
    """Take the columns along whichever axis of `width` elements fits best."""
    found = []
    for one, other in itertools.product(whole_views(narrow.shape), whole_views(wide.shape)):
        view = View(other.axes, (..., columns))
        if other.of(wide).shape[-1:] == (width,) and (ours := one.of(narrow)).shape == (theirs := view.of(wide)).shape:
            found.append((distance(ours, theirs).error, (one, view)))
    return min(found, key=lambda item: item[0])[1] if found else None


def _column_views(shape: tuple[int, ...], by_any_axis: bool) -> list[View]:
    if not 1 < len(shape) <= 4:
        return []
    if by_any_axis:
        return whole_views(shape)
    return [View((*view.axes, len(shape) - 1)) for view in whole_views(shape[:-1])]


def _cut(narrow: np.ndarray, wide: np.ndarray) -> tuple[Any, ...] | None:
    """A vocabulary may be padded or sharded, and logits may be those of the last position alone."""
    (*ours, width), (*theirs, limit) = narrow.shape, wide.shape
    if width > limit or narrow.size == wide.size:
        return None
    if math.prod(ours) == math.prod(theirs):
        return ..., slice(width)
    is_last = len(theirs) == 2 and math.prod(ours) == theirs[0]
    return (..., -1, slice(width)) if is_last else None


def _columns(narrow: np.ndarray, wide: np.ndarray) -> tuple[Any, ...] | None:
    width, rows = narrow.shape[-1], math.prod(narrow.shape[:-1])
    if rows < _LEAST_ROWS or rows != math.prod(wide.shape[:-1]):
        return None
    if not width <= wide.shape[-1] <= _MOST_COLUMN_PAIRS // width:
        return None
    places = _places(rows, _ROWS)
    ours, theirs = (_plain(side[np.unravel_index(places, side.shape[:-1])]).T for side in (narrow, wide))
    if np.median(apart(ours[_places(width, _PROBES)], theirs).min(1)) > NEAR:
        return None
    parts = np.array_split(ours, -(-width // 512))
    columns = np.concatenate([apart(part, theirs).argmin(1) for part in parts])
    return (..., columns) if len(set(columns.tolist())) >= 0.9 * width else None


class Distance(NamedTuple):
    error: float
    """The norm of the difference, as a share of the reference's. A NaN on either side makes it infinite."""
    factor: float
    """The multiple of the reference that is nearest."""
    rest: float
    """The error that is left after that factor."""
    tipped: float
    """After a ReLU, the share of the elements that are zero on one side alone."""


@np.errstate(all="ignore")
def distance(ours: np.ndarray, theirs: np.ndarray, least_size: float = 0.0) -> Distance:
    """`least_size` is a root mean square below which the reference counts as rounding."""
    sums = np.zeros(5)
    for one, other in _chunks(ours, theirs):
        is_masked = (np.abs(one) >= _MASKED) & (np.abs(other) >= _MASKED) & (one * other > 0)
        one, other = np.where(is_masked, 0, one), np.where(is_masked, 0, other)
        gap = one - other
        has_zero = (one == 0) | (other == 0)
        at_zeros = np.abs(gap[has_zero])
        sums += gap @ gap, gap @ other, other @ other, (at_zeros > _UNDERFLOW).sum(), (at_zeros == 0).sum()
    squares, along, size, tipped, zeros = sums
    if not squares:
        return Distance(0.0, 1.0, 0.0, 0.0)
    slope = along / size
    error, rest = np.sqrt(np.array([squares, max(squares - along * slope, 0)]) / max(size, least_size**2 * ours.size))
    error, rest = (math.inf if math.isnan(item) else float(item) for item in (error, rest / abs(1 + slope)))
    is_after_relu = zeros >= _ZEROS_OF_A_RELU * ours.size
    return Distance(error, float(1 + slope), rest, float(tipped / ours.size) if is_after_relu else 0.0)


def root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(sum(float(one @ one) for (one,) in _chunks(values)) / max(values.size, 1))


def _chunks(*tensors: np.ndarray) -> Iterator[list[np.ndarray]]:
    flat = [tensor.reshape(-1) for tensor in tensors]
    for start in range(0, len(flat[0]), _CHUNK):
        yield [side[start : start + _CHUNK].astype(np.float64) for side in flat]
