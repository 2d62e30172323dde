"""Find where the rows of one tap may lie in those of the other, by their tokens alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from accuracy_kit.parity.taps import Given


class Grid:
    """The tokens of a tap's calls side by side, as [rows, columns]."""

    def __init__(self, calls: Sequence[Given]) -> None:
        self.ids = np.hstack([np.array(call.ids, np.int64) for call in calls])
        self.is_real = np.hstack([np.array(call.mask or np.ones_like(call.ids), bool) for call in calls])
        self.starts = np.cumsum([0, *(len(call.ids[0]) for call in calls)])
        self.has_mask, self.decodes_on, self.cached = calls[0].mask is not None, len(calls) > 1, calls[0].cached

    def calls_of(self, columns: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, columns, "right") - 1


class _Row(NamedTuple):
    grid: Grid
    number: int
    columns: np.ndarray
    tokens: np.ndarray
    is_stripped: bool
    """Whether it is known to hold no padding."""

    @property
    def cached(self) -> int | None:
        return self.grid.cached[self.number] if self.grid.cached else None

    def may_pad(self, tokens: np.ndarray) -> bool:
        return not len(tokens) or (not self.is_stripped and not np.ptp(tokens))


class Match(NamedTuple):
    """The same tokens in a row of each tap."""

    rows: tuple[int, int]
    columns: tuple[np.ndarray, np.ndarray]
    is_whole: bool
    """Whether it is all of a sample on both sides."""
    is_unseen_before: bool
    """Whether one tap lacks the tokens before it, which filled a cache."""
    is_counted: bool
    """Whether it lies where the length of that cache says, or needs no cache."""
    is_at_end: bool

    @property
    def may_be_chance(self) -> bool:
        return len(self.columns[0]) == 1 and not (self.is_counted or self.is_at_end)


def matches_of(ours: Grid, theirs: Grid) -> list[list[Match]] | None:
    """For each row of the tap that has fewer, where it may lie. None if one lies nowhere."""
    lead = int(len(theirs.ids) < len(ours.ids))
    # Where only one side says what its padding is, the other may have the same.
    for strips in (True, False)[: 1 + (ours.has_mask != theirs.has_mask)]:
        sides = [list(_rows(grid, strips)) for grid in (ours, theirs)]
        found = [
            [match for other in sides[1 - lead] for match in _matches(*((other, row) if lead else (row, other)))]
            for row in sides[lead]
        ]
        if found and all(found):
            return [[it for it in matches if it.is_counted] or matches for matches in found]
    return None


def _rows(grid: Grid, strips: bool) -> Iterator[_Row]:
    for number, (ids, is_real) in enumerate(zip(grid.ids, grid.is_real, strict=True)):
        if is_real.any():
            columns = np.flatnonzero(is_real | (not strips))
            yield _Row(grid, number, columns, ids[columns], strips and grid.has_mask)


def _matches(ours: _Row, theirs: _Row) -> Iterator[Match]:
    is_ours_short = len(ours.tokens) <= len(theirs.tokens)
    short, long = (ours, theirs) if is_ours_short else (theirs, ours)
    length = len(short.tokens)
    if long.cached and short.cached == 0 and length < len(long.tokens):
        return
    for start in _places(short.tokens, long.tokens):
        is_at_start, is_at_end = long.may_pad(long.tokens[:start]), long.may_pad(long.tokens[start + length :])
        is_sample = is_at_start and not short.cached and (is_at_end or short.grid.decodes_on or long.grid.decodes_on)
        # A lone token without a cache is a decode that has lost it.
        is_decode = (start > 0 or bool(long.cached)) and (short.cached != 0 or length == 1)
        if not (is_sample or is_decode):
            continue
        both = short.columns, long.columns[start : start + length]
        is_real = short.grid.is_real[short.number, both[0]] & long.grid.is_real[long.number, both[1]]
        if not is_real.any():
            continue
        one, other = (columns[is_real] for columns in (both if is_ours_short else both[::-1]))
        if short.cached:
            is_counted = short.cached - (long.cached or 0) in (start, both[1][0])
        else:
            is_counted = is_sample and (length > 1 or len(long.tokens) == 1 or short.cached == 0)
        is_whole = is_sample and is_at_end and not long.cached
        is_unseen_before = not is_sample or bool(long.cached)
        yield Match((ours.number, theirs.number), (one, other), is_whole, is_unseen_before, is_counted, is_at_end)


def _places(short: np.ndarray, long: np.ndarray) -> Iterator[int]:
    wanted, text, at = short.tobytes(), long.tobytes(), -1
    while (at := text.find(wanted, at + 1)) >= 0:
        if not at % short.itemsize:
            yield at // short.itemsize
