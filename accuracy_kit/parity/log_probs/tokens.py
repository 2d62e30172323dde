"""Name why two files hold nearly the same tokens: a text that was tokenised again, or the token that ends a row."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.ma import MaskedArray

from accuracy_kit.compare.log_probs import Cause
from accuracy_kit.parity.log_probs.reading import LogProbs

_LONGEST_PIECE, _IN_STEP = 8, 3
_PIECES = sorted(((i, j) for i in range(1, _LONGEST_PIECE + 1) for j in range(1, _LONGEST_PIECE + 1)), key=sum)


class OtherTokens(NamedTuple):
    cause: Cause
    reference: LogProbs
    """In the run's arrangement, with the values up to the first token that differs in each row."""
    unmatched: int


class _Row(NamedTuple):
    columns: np.ndarray
    tokens: list[int]
    values: np.ndarray


def _rows(side: LogProbs) -> list[_Row]:
    if side.tokens is None or side.is_distribution:
        return []
    values, tokens = np.ma.atleast_2d(side.values.squeeze()), np.atleast_2d(side.tokens.squeeze())
    if values.ndim != 2:
        return []
    kept = [np.flatnonzero(row) for row in ~np.ma.getmaskarray(values) & (tokens >= 0)]
    return [_Row(at, tokens[row, at].astype(int).tolist(), values.data[row, at]) for row, at in enumerate(kept)]


def other_tokens(run: LogProbs, reference: LogProbs, names: tuple[str, str]) -> OtherTokens | None:
    ours, theirs = _rows(run), _rows(reference)
    if len(ours) != len(theirs):
        return None
    rows = list(zip(ours, theirs, strict=True))
    if not (cause := _end_token(rows, names) or _retokenised(rows, names)):
        return None
    values, unmatched = np.ma.masked_all((len(rows), run.values.size // len(rows))), 0
    for at, (one, other) in enumerate(rows):
        shared = _shared(one.tokens, other.tokens)
        values[at, one.columns[:shared]] = other.values[:shared]
        unmatched += max(len(one.tokens), len(other.tokens)) - shared
    return OtherTokens(cause, replace(reference, values=values.reshape(run.values.shape), tokens=None), unmatched)


def _shared(one: list[int], other: list[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _end_token(rows: list[tuple[_Row, _Row]], names: tuple[str, str]) -> Cause | None:
    extra: list[tuple[int, set[int]]] = []
    for one, other in rows:
        shared = _shared(one.tokens, other.tokens)
        if shared < min(len(one.tokens), len(other.tokens)):
            return None
        # Zeros are padding.
        for place, row in enumerate((one, other)):
            if tail := {token for token, value in zip(row.tokens[shared:], row.values[shared:], strict=True) if value}:
                extra.append((place, tail))
    found = {(place, token) for place, tail in extra for token in tail}
    if len(found) != 1:
        return None
    place, token = found.pop()
    if len(extra) == 1 and any(token in both[1 - place].tokens[:-1] for both in rows):
        return None
    return Cause(
        "end-token",
        f"{names[place]} ends {len(extra):,} of {len(rows):,} rows with the token {token}, which {names[1 - place]} "
        "lacks or masks. That happens when text is decoded without its end token, or the end token also pads",
    )


def _pieces(one: list[int], other: list[int]) -> list[tuple[list[int], list[int]]] | None:
    """The short stretches in which two rows differ, if they fall into step again after each."""
    found, i, j = [], 0, 0
    while i < len(one) and j < len(other):
        if one[i] == other[j]:
            i, j = i + 1, j + 1
            continue
        for a, b in _PIECES:
            ours, theirs = one[i + a : i + a + _IN_STEP], other[j + b : j + b + _IN_STEP]
            if ours == theirs and i + a <= len(one) and j + b <= len(other):
                found.append((one[i : i + a], other[j : j + b]))
                i, j = i + a, j + b
                break
        else:
            return None
    return found


def _retokenised(rows: list[tuple[_Row, _Row]], names: tuple[str, str]) -> Cause | None:
    """The same text in other pieces. Rows that were sampled apart never fall into step again."""
    found = []
    for at, (one, other) in enumerate(rows):
        pieces = _pieces(one.tokens, other.tokens)
        if pieces is None:
            return None
        found += [(at, *piece) for piece in pieces]
    uneven = [it for it in found if len(it[1]) != len(it[2]) and min(len(it[1]), len(it[2])) <= _IN_STEP]
    if not uneven or 4 * sum(len(it[1]) for it in found) > sum(len(one.tokens) for one, _ in rows):
        return None
    row, ours, theirs = uneven[0]
    return Cause(
        "retokenised",
        f"in {len({it[0] for it in found}):,} of {len(rows):,} rows, a few tokens stand for another number of others, "
        f"and then the rows agree again. In row {row}, {names[0]} has {ours} where {names[1]} has {theirs}. That "
        "happens when sampled text is tokenised again: hand on the ids",
    )


def at_the_end(one: MaskedArray, other: MaskedArray, tokens: np.ndarray, largest: float) -> Cause | None:
    """All are [rows, positions]. `largest` is the gap that rounding can explain in one value."""
    gaps = abs(one - other)
    is_off = (gaps > largest).filled(False)
    is_last = np.cumsum(~np.ma.getmaskarray(gaps)[:, ::-1], 1)[:, ::-1] == 1
    if is_off.sum() < 2 or (is_off & ~is_last).any() or len(ids := np.unique(tokens[is_off])) > 1:
        return None
    return Cause(
        "end-token",
        f"only the token {ids[0]:.0f} differs, where it ends {is_off.sum():,} rows, by {gaps[is_off].mean():.2g} on "
        "average. That happens when one side forces the end token, or appends it to a row that was cut off",
    )
