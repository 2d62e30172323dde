"""Bring two tensors into one arrangement, and measure how far apart they are in it."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_SAMPLE, _ROWS, _PROBES, _CHUNK = 512, 64, 16, 1 << 22
_MOST_AXES, _MOST_COLUMN_PAIRS, _MOST_BLOCKS = 5, 1 << 30, 64
_LEAST_ROWS = 8  # with fewer, some column would be near any other by chance
_MASKED = 1e30  # masks are -inf in one implementation, and the lowest float in another
_LARGE = 5e3
_UNDERFLOW = 1e-30  # where one softmax gives zero, another may give less than this
_ZEROS_OF_A_RELU = 0.05  # a GELU gives a few too, where it saturates, but its slope has no jump there
NEAR = 0.3


class View(NamedTuple):
    axes: tuple[int, ...]
    part: tuple[Any, ...] = ()

    def of(self, values: np.ndarray) -> np.ndarray:
        return values.transpose(self.axes)[self.part] if self.part else values.transpose(self.axes)

    def keeps_order(self, shape: Sequence[int]) -> bool:
        long = [axis for axis in self.axes if shape[axis] > 1]
        return long == sorted(long)


Views = tuple[View, View]
Fit = tuple[float, Views]
"""How far apart two tensors are, by a sample, in these views of them."""


@lru_cache(maxsize=256)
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


def plain_views(ours: Sequence[int], theirs: Sequence[int]) -> Views:
    return whole_views(tuple(ours))[0], whole_views(tuple(theirs))[0]


def nearest_whole_views(
    sampled: Sequence[np.ndarray], shapes: Sequence[Sequence[int]], keeps_axes: bool = False
) -> Fit | None:
    """With `keeps_axes`, axes may be moved and merged, but no element may change its index along one."""
    distances, (ours, theirs) = apart(*sampled), (whole_views(tuple(shape)) for shape in shapes)
    for at in np.argsort(np.round(distances, 6), axis=None, kind="stable").tolist():
        one, other = ours[at // len(theirs)], theirs[at % len(theirs)]
        if not keeps_axes or _are_nested([shapes[0][it] for it in one.axes], [shapes[1][it] for it in other.axes]):
            return float(distances.flat[at]), (one, other)
    return None


def _are_nested(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one shape is the other with some neighbouring axes merged."""
    ours, theirs = (set(itertools.accumulate(shape, operator.mul)) - {1} for shape in (one, other))
    return ours <= theirs or theirs <= ours


def sampled_distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    one, other = (_plain(side.flat[_places(ours.size, _SAMPLE)])[None] for side in (ours, theirs))
    return round(float(apart(one, other)[0, 0]), 6)


def _nearest(tensors: Sequence[np.ndarray], candidates: Iterable[Views]) -> Fit | None:
    fits = ((sampled_distance(one.of(tensors[0]), other.of(tensors[1])), (one, other)) for one, other in candidates)
    return min(fits, key=lambda fit: fit[0], default=None)


def either_within(search: Callable[..., Fit | None], ours: np.ndarray, theirs: np.ndarray, *how: bool) -> Fit | None:
    """`search` takes the smaller tensor first."""
    if ours.size <= theirs.size:
        return search(ours, theirs, *how)
    return (fit := search(theirs, ours, *how)) and (fit[0], fit[1][::-1])


def nearest_parts(narrow: np.ndarray, wide: np.ndarray, by_any_axis: bool, may_overlap: bool) -> Fit | None:
    """Find the narrow tensor as some of the wide one's columns. With `may_overlap`, some of its own will do."""
    candidates = (
        (View(one.axes, own), View(other.axes, part))
        for one, other in itertools.product(*(_column_views(side.shape, by_any_axis) for side in (narrow, wide)))
        for own, part in _columns(one.of(narrow), other.of(wide), may_overlap)
    )
    return best if (best := _nearest((narrow, wide), candidates)) and best[0] < NEAR else None


def nearest_cut(narrow: np.ndarray, wide: np.ndarray) -> Fit | None:
    """A vocabulary may be padded or sharded, and logits may be those of the last position alone."""
    candidates = (
        (one, View(other.axes, part))
        for one, other in itertools.product(*(_column_views(side.shape, False) for side in (narrow, wide)))
        for part in _cuts(one.of(narrow).shape, other.of(wide).shape)
        if _are_nested(one.of(narrow).shape, other.of(wide)[part].shape)
    )
    return _nearest((narrow, wide), candidates)


def same_columns(tensors: Sequence[np.ndarray], widths: Sequence[int], like: Views) -> Fit | None:
    """Take the columns that `like` takes, along whichever axes of those widths fit best."""
    ours, theirs = (
        [View(it.axes, part and (..., part[-1])) for it in whole_views(side.shape) if it.of(side).shape[-1:] == (size,)]
        for side, size, (_, part) in zip(tensors, widths, like, strict=True)
    )
    both = itertools.product(ours, theirs)
    return _nearest(tensors, (it for it in both if it[0].of(tensors[0]).shape == it[1].of(tensors[1]).shape))


def _column_views(shape: tuple[int, ...], by_any_axis: bool) -> list[View]:
    if not 0 < len(shape) <= 4:
        return []
    if by_any_axis:
        return whole_views(shape)
    return [View((*view.axes, len(shape) - 1)) for view in whole_views(shape[:-1])]


def _blocks(width: int, limit: int) -> list[slice]:
    """Where a shard, or one of a few fused projections, may lie."""
    starts = range(0, min(limit - width + 1, _MOST_BLOCKS * width), width)
    return [slice(at, at + width) for at in dict.fromkeys([*starts, *(limit - width - start for start in starts)])]


def _cuts(narrow: tuple[int, ...], wide: tuple[int, ...]) -> list[tuple[Any, ...]]:
    (*ours, width), (*theirs, limit) = narrow, wide
    if width > limit or math.prod(narrow) == math.prod(wide):
        return []
    if math.prod(ours) == math.prod(theirs):
        return [(..., block) for block in _blocks(width, limit)]
    return [(..., -1, slice(width))] if len(theirs) == 2 and math.prod(ours) == theirs[0] else []


def _columns(narrow: np.ndarray, wide: np.ndarray, may_overlap: bool) -> Iterator[tuple[tuple[Any, ...], ...]]:
    """The parts of both that may be the same, with the simplest first."""
    width, limit, rows = narrow.shape[-1], wide.shape[-1], math.prod(narrow.shape[:-1])
    if rows != math.prod(wide.shape[:-1]) or width > limit or not _are_nested(narrow.shape[:-1], wide.shape[:-1]):
        return
    blocks = [((), (..., block)) for block in _blocks(width, limit) if width < limit]
    if rows < _LEAST_ROWS or width * limit > _MOST_COLUMN_PAIRS:
        yield from blocks if narrow.size >= _LEAST_ROWS else ()
        return
    places = _places(rows, _ROWS)
    ours, theirs = (_plain(side[np.unravel_index(places, side.shape[:-1])]).T for side in (narrow, wide))
    probes = np.sort(apart(ours[_places(width, _PROBES * (1 + 3 * may_overlap))], theirs).min(1))
    if probes[0 if may_overlap else len(probes) // 2] > NEAR:
        return
    yield from blocks
    distances = (apart(part, theirs) for part in np.array_split(ours, -(-width // 512)))
    columns, gaps = map(np.concatenate, zip(*((part.argmin(1), part.min(1)) for part in distances), strict=True))
    if may_overlap and (gaps > NEAR).mean() > 0.1:
        own = np.flatnonzero(gaps <= min(NEAR, 8 * np.quantile(gaps, 1 / 32) + 1e-5))
        if len(set(columns[own].tolist())) >= max(0.9 * len(own), width / 32, 2):
            yield (..., own), (..., columns[own])
    elif len(set(columns.tolist())) >= 0.9 * width:
        yield (), (..., columns)


class Distance(NamedTuple):
    error: float
    """The norm of the difference, as a share of the reference's. A NaN on either side makes it infinite."""
    factor: float
    """The multiple of the reference that is nearest."""
    rest: float
    """The error that is left after that factor."""
    tipped: float
    """After a ReLU, the share of the elements that are zero on one side alone."""
    is_exact: bool = False


@np.errstate(all="ignore")
def distance(ours: np.ndarray, theirs: np.ndarray, least_size: float = 0.0) -> Distance:
    """`least_size` is a root mean square below which the reference counts as rounding."""
    sums, is_exact = np.zeros(5), True
    for one, other in _chunks(ours, theirs):
        is_exact &= np.array_equal(one.view(np.int64), other.view(np.int64))
        # Any large value that both sides share, such as a mask of -1e9, would drown the errors of the rest.
        is_masked = (one == other) & (abs(one) >= _LARGE) & np.isfinite(one)
        is_masked |= (one <= -_MASKED) & (other <= -_MASKED)
        one, other = np.where(is_masked, 0, one), np.where(is_masked, 0, other)
        gap = one - other
        has_zero = (one == 0) | (other == 0)
        at_zeros = np.abs(gap[has_zero])
        sums += gap @ gap, gap @ other, other @ other, (at_zeros > _UNDERFLOW).sum(), (at_zeros == 0).sum()
    squares, along, size, tipped, zeros = sums
    if not squares:
        return Distance(0.0, 1.0, 0.0, 0.0, is_exact)
    slope = along / size
    error, rest = np.sqrt(np.array([squares, max(squares - along * slope, 0)]) / max(size, least_size**2 * ours.size))
    error, rest = (math.inf if math.isnan(item) else float(item) for item in (error, rest / abs(1 + slope)))
    is_after_relu = zeros >= _ZEROS_OF_A_RELU * ours.size
    return Distance(error, float(1 + slope), rest, float(tipped / ours.size) if is_after_relu else 0.0)


def is_sound(values: np.ndarray) -> bool:
    """A mask may be -inf, but nothing is NaN or +inf by design."""
    return all((one < math.inf).all() for (one,) in _chunks(values))


@np.errstate(all="ignore")
def root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(sum(float(one @ one) for (one,) in _chunks(values)) / max(values.size, 1))


def _chunks(*tensors: np.ndarray) -> Iterator[list[np.ndarray]]:
    flat = [tensor.reshape(-1) for tensor in tensors]
    for start in range(0, len(flat[0]), _CHUNK):
        yield [side[start : start + _CHUNK].astype(np.float64) for side in flat]
